//go:build guest

package verbs

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/guest"
)

var commandTests = []func(*testing.T){testPerfVerifiesEveryTestBetweenProcesses, testInfoListsThePorts}

// perfBatch has every test and layout of uct_perf but swap, which verbs lacks.
func perfBatch() (lines []string) {
	add := func(tests string, variants ...string) {
		for test := range strings.FieldsSeq(tests) {
			for _, variant := range variants {
				lines = append(lines, fmt.Sprintf("%s/%d -t %[1]s %[3]s", test, len(lines), variant))
			}
		}
	}
	add("am_lat am_bw", "-D short -s 120", "-D shortiov -s 3,17,9 -i 40", "-D bcopy -s 8192", "-D zcopy -s 5000")
	add("put_lat put_bw", "-D short -s 124", "-D bcopy -s 8192", "-D zcopy -s 70001")
	add("get get_bw", "-D bcopy -s 8192", "-D zcopy -s 70001", "-D zcopy -s 431,80 -i 1024 --go-memory")
	add("add_lat add_mr fadd cswap", "-s 8")
	return lines
}

func testPerfVerifiesEveryTestBetweenProcesses(t *testing.T) {
	batch := filepath.Join(t.TempDir(), "tests")
	require.NoError(t, os.WriteFile(batch, []byte(strings.Join(perfBatch(), "\n")), 0o600))
	verifyWithPerf(t, "rc_verbs", devices[0]+":1", batch)
}

// verifyWithPerf runs each test of a batch file between two processes.
func verifyWithPerf(t *testing.T, transport, device, batch string) {
	server := guest.Start(t, "uct_perf", "--server", "--listen", "127.0.0.1")
	awaitOutput(t, ":13337", "ss", "-ltn")
	out := guest.Start(t, "uct_perf", "127.0.0.1", "-x", transport, "-d", device, "--verify", "--json", "-n", "20", "-w", "0", "-b", batch).Succeed()
	tests := strings.Count(string(must(os.ReadFile(batch))(t)), " -t ")
	require.NotZero(t, tests)
	assert.Equal(t, tests, strings.Count(out, `"verified":true`), out)
	server.Succeed()
}

func testInfoListsThePorts(t *testing.T) {
	out := guest.Start(t, "uct_info").Succeed()
	assert.Contains(t, out, "rc_verbs")
	assert.Contains(t, out, devices[0]+":1")
	assert.Contains(t, out, openNode(t, devices[0], rcVerbs.Path).port.String(), "the choice of GID")
}
