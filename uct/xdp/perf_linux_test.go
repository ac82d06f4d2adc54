package xdp

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestPerfVerifiesEveryTest(t *testing.T) {
	t.Parallel()
	a, b := cable(t, "")
	const batch = "../internal/udproto/testdata/perf.batch"
	tests, err := os.ReadFile(batch)
	require.NoError(t, err)
	perf := filepath.Join(t.TempDir(), "uct_perf")
	out, err := exec.Command("go", "build", "-o", perf, "../../cmd/uct_perf").CombinedOutput()
	require.NoError(t, err, "%s", out)

	server := exec.CommandContext(t.Context(), perf, "--server")
	require.NoError(t, b.Do(server.Start))
	b.Shell(t, "for i in $(seq 3000); do ss -ltn | grep -q :13337 && exit; sleep 0.01; done; exit 1")
	results := a.Shell(t, "%s 10.0.0.2 -x ud_xdp -d eth0 --verify --json -n 50 -w 0 -b %s", perf, batch)
	assert.Equal(t, strings.Count(string(tests), " -t "), strings.Count(results, `"verified":true`), results)
	assert.NoError(t, server.Wait())
}
