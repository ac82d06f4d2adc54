//go:build guest

package model

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/guest"
)

// buildCheckedUCP puts the program where the guest finds it, in /mnt.
func buildCheckedUCP(t *testing.T, dir string) {
	if _, err := exec.LookPath("gcc"); err != nil {
		testenv.Missing(t, "gcc")
	}
	prefix, err := filepath.Abs(os.Getenv("GOUCT_UCX"))
	require.NoError(t, err)
	out, err := exec.Command("gcc", "-O2", "-Wall", "-Wextra", "-Werror", "-isystem", prefix+"/include", "testdata/checked_ucp.c",
		"-L"+prefix+"/lib", "-Wl,-rpath,"+prefix+"/lib", "-lucp", "-lucs", "-o", filepath.Join(dir, "checked_ucp")).CombinedOutput()
	require.NoError(t, err, "%s", out)
}

const (
	everything = "am tag rma atomic"

	// On RoCE, UCX connects the queue pair for list operations from GID 0, whichever
	// it was told to use. Left to itself it offloads only long tags, and reads the
	// data of a rendezvous that the device has matched.
	tagOffload = " UCX_IB_GID_INDEX=0 UCX_RC_MLX5_TM_ENABLE=y UCX_DC_MLX5_TM_ENABLE=y UCX_TM_THRESH=1 UCX_RNDV_THRESH=30000" +
		" UCX_PROTOS=^tag/rndv/offload_sw"
	matchedAndFetched = `DESTROY_XRQ.* matched=[1-9]\d* rendezvous=[1-9]\d*`
)

// testCheckedUCP has UCX do all that our driver does, and compares the values.
// UCX could do most of it in software, so the model must show that it did the work.
func (d device) testCheckedUCP(t *testing.T) {
	for _, run := range []struct{ name, env, checks, inLog string }{
		{"RC", "UCX_TLS=rc_x UCX_RC_MLX5_ECE=auto", everything, `INIT2RTR_QP.* ece=0x30000002`},
		{"DC", "UCX_TLS=dc_x UCX_DC_MLX5_ECE=auto", everything, `INIT2RTR_QP.* ece=0x30000002`},
		{"UD", "UCX_TLS=ud_x", "am tag", ""},
		{"RCTags", "UCX_TLS=rc_x UCX_RC_MLX5_TM_MP_SRQ_ENABLE=n" + tagOffload, "tag", matchedAndFetched + " split=0"},
		{"RCMultiPacketTags", "UCX_TLS=rc_x UCX_RC_MLX5_TM_MP_SRQ_ENABLE=y" + tagOffload, "am tag", matchedAndFetched + " split=[1-9]"},
		{"DCMultiPacketTags", "UCX_TLS=dc_x UCX_DC_MLX5_TM_MP_SRQ_ENABLE=y" + tagOffload, "am tag", matchedAndFetched + " split=[1-9]"},
		{"RCOnDemand", "UCX_TLS=rc_x UCX_REG_NONBLOCK_MEM_TYPES=host", everything, "PAGE_FAULT_RESUME"},
		{"DCImplicitOnDemand", "UCX_TLS=dc_x UCX_GVA_ENABLE=y UCX_GVA_MLOCK=n UCX_GVA_PREFETCH=n", everything, "PAGE_FAULT_RESUME"},
	} {
		t.Run(run.name, func(t *testing.T) {
			before := d.counters(t)
			log := d.logOf(t, func() {
				output := guest.Shell(t, fmt.Sprintf("UCX_NET_DEVICES=%s:1 UCX_ATOMIC_MODE=device UCX_WARN_UNUSED_ENV_VARS=n %s timeout 120 /mnt/checked_ucp %s",
					d.name, run.env, run.checks))
				assert.Len(t, matches(`: [1-9]\d* checks passed`, output), len(strings.Fields(run.checks)), output)
				assert.NotRegexp(t, `UCX +(WARN|ERROR)`, output)
			})
			assert.NotEmpty(t, matches(run.inLog, log), "the model's log lacks %q", run.inLog)
			if run.checks != everything {
				return
			}
			for name, now := range d.counters(t) {
				assert.GreaterOrEqual(t, now-before[name], leastCounts[name], name)
			}
		})
	}
}

// leastCounts is how far the port's counters must rise when all checks run.
var leastCounts = map[string]int{
	"hw_counters/rx_write_requests": 34, "hw_counters/rx_read_requests": 34, "hw_counters/rx_atomic_requests": 22,
	"counters/port_xmit_data": 1 << 19, "counters/port_rcv_data": 1 << 19, // in units of 4 bytes
}

func (d device) counters(t *testing.T) map[string]int {
	values := map[string]int{}
	for name := range leastCounts {
		text, err := os.ReadFile(filepath.Join("/sys/class/infiniband", d.name, "ports/1", name))
		require.NoError(t, err)
		values[name], err = strconv.Atoi(strings.TrimSpace(string(text)))
		require.NoError(t, err)
	}
	return values
}
