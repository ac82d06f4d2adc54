//go:build card

package mlx5

import (
	"flag"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/guest"
)

var (
	deviceFlag = flag.String("device", "", "the port to test, such as mlx5_0:1 (default: the first that is active)")
	perfFlag   = flag.String("uct_perf", "", "a uct_perf to run, in place of building one")
	quickFlag  = flag.Bool("quick", false, "run uct_perf for a few iterations only")
)

// TestCard is for the owner of a ConnectX: see docs/connectx.md.
func TestCard(t *testing.T) {
	domain := must(transport.Open(*deviceFlag))(t)
	device := domain.Device()
	require.NoError(t, domain.Close())
	t.Logf("%s: %s", device.Name, device.Description)

	program, checked, timed := *perfFlag, 10_000, "1s"
	if program == "" {
		program = filepath.Join(t.TempDir(), "uct_perf")
		guest.Start(t, "go", "build", "-buildvcs=false", "-o", program, "github.com/gouct/gouct/cmd/uct_perf").Succeed()
	}
	if *quickFlag {
		checked, timed = 10, "10ms"
	}
	for name, device := range map[string]string{"Default": device.Name, "KernelQueues": device.Name + "/verbs"} {
		t.Run(name, func(t *testing.T) { testDevice(t, subject(device), device, program, checked) })
	}
	t.Run("Timings", func(t *testing.T) {
		table, _ := perf(t, transport, program, device.Name, "-f", "--duration", timed)
		t.Log("\n" + table)
	})
}
