//go:build guest

package model

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/guest"
)

type outcome struct{ Status, Detail string }

const (
	pyverbsDir = "/tmp/pyverbs"
	// Linux offers raw packet queue pairs on every Ethernet port, whatever the device
	// says, so their tests skip only for an ordinary user.
	asUser = "setpriv --reuid=65534 --regid=65534 --clear-groups"
)

// runPyverbs runs rdma-core's tests, which Debian ships compressed, as documents.
func (d device) runPyverbs(t *testing.T, wrapper, flags string) (outcomes map[string]outcome) {
	guest.Shell(t, fmt.Sprintf(`if [[ ! -d %[1]s ]]; then
			mkdir %[1]s && cp -r /usr/share/doc/rdma-core/tests testdata/pyverbs_outcomes.py %[1]s
			gunzip %[1]s/tests/*.gz && chmod -R a+rwX %[1]s
			echo 8 >/proc/sys/vm/nr_hugepages
		fi
		cd %[1]s && rm -f outcomes.json
		HOME=%[1]s NO_COLOR=1 %s python3 pyverbs_outcomes.py --dev %s%s %s`, pyverbsDir, wrapper, d.name, d.withGID("--gid"), flags))
	text, err := os.ReadFile(pyverbsDir + "/outcomes.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &outcomes))
	return outcomes
}

// leastPassed keeps a feature from vanishing unnoticed, since its tests would
// then skip. It holds patterns of test names. A few tests ask for features at random.
var leastPassed = map[string]int{
	".": 160, `\.DCTest\.`: 4, "odp": 19, `\.MWTest\.`: 7, "bind_mw": 1, `\.Mlx5MkeyTest\.`: 7,
	`\.AtomicTest\.`: 9, `\.TimeStampTest\.`: 2, "test_resize_cq": 1,
}

// failsOnAnyDevice reports whether a test has failed for a reason outside the model.
// For a tag-matching queue, libmlx5's create_cmd_qp connects a queue pair to itself by
// LID alone. On RoCE, Linux's rdma_check_ah_attr refuses that before it asks the device.
func (d device) failsOnAnyDevice(name string, o outcome) bool {
	return d == roce && strings.Contains(name, ".TMTest.") && strings.Contains(o.Detail, "Failed to create SRQ")
}

func (d device) testPyverbs(t *testing.T) {
	outcomes, counts := d.runPyverbs(t, asUser, ""), map[string]int{}
	for name, o := range outcomes {
		counts[o.Status]++
		if o.Status == "failed" && !d.failsOnAnyDevice(name, o) {
			t.Errorf("%s\n%s", name, o.Detail)
		}
	}
	t.Log(counts)
	expected := maps.Clone(leastPassed)
	if d == roce { // where the connection manager has addresses
		expected["rdmacm"] = 10
	} else {
		expected[`\.TMTest\.`] = 4
	}
	for pattern, least := range expected {
		wanted, passed := regexp.MustCompile(pattern), 0
		for name, o := range outcomes {
			if o.Status == "passed" && wanted.MatchString(name) {
				passed++
			}
		}
		assert.GreaterOrEqual(t, passed, least, "passed tests that match %q", pattern)
	}
}

// testRawPacketQueues checks that root gets an error, and not a queue on which
// no frame ever arrives.
func testRawPacketQueues(t *testing.T) {
	log := roce.logOf(t, func() {
		outcomes := roce.runPyverbs(t, "", "-k test_eth_spec_flow_traffic")
		assert.Contains(t, outcomes["tests.test_flow.FlowTest.test_eth_spec_flow_traffic"].Detail, "Failed to create QP")
	})
	assert.Contains(t, log, "the model has no raw packet queues")
}
