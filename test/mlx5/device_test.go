//go:build guest || card

// Package mlx5 tests devx and the mlx5 transports through Linux's mlx5 driver: in a guest on
// the model (tag guest), or on a card of this machine (tag card).
package mlx5

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/test/devxtest"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/ucttest"
)

// transport has the default sizes, and gives up on a peer within a third of a second.
var transport = mlx5.Transport{Hardware: mlx5.Hardware{Path: devx.PathOptions{AckTimeout: 30 * time.Millisecond}}}

func TestMain(m *testing.M) {
	ucttest.ServePeer(func(arg string) (*uct.Domain, error) {
		if device, ok := strings.CutPrefix(arg, dcPrefix); ok {
			return dc.Open(device)
		}
		return transport.Open(arg)
	})
	m.Run()
}

func must[T any](v T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		require.NoError(t, err)
		return v
	}
}

// testObjects uses the first port of the device's card.
func testObjects(t *testing.T, device string) {
	card, mode := device[:strings.IndexAny(device+":", ":/")], devx.Auto
	if strings.HasSuffix(device, "/verbs") {
		mode = devx.ForceVerbs
	}
	devxtest.Run(t, func(t *testing.T) *devx.Device { return must(devx.OpenKernel(card, mode))(t) })
}

// subject has its peer in another process.
func subject(device string) ucttest.Subject {
	return ucttest.Subject{
		Open:    func(ucttest.Side) (*uct.Domain, error) { return transport.Open(device) },
		Process: &ucttest.Process{Arg: device},
		Slow:    guest.Inside(),
	}
}

var perfTests = []string{
	"am_lat -D short", "am_lat -D bcopy -s 900", "am_lat -D zcopy -s 5000", "am_bw -D short -s 61", "am_bw -D short -s 1500",
	"put_lat -D short", "put_bw -D bcopy -s 900", "put_bw -D zcopy -s 70001", "put_bw -D zcopy -s 431,80 -i 1024 --go-memory",
	"get -D bcopy", "get_bw -D zcopy -s 70001", "add_lat", "add_mr", "fadd", "cswap",
}

// maskedPerfTests need atomics that only DEVX can discover.
var maskedPerfTests = []string{"swap", "fadd -s 4", "cswap -s 4", "swap -s 4"}

// perf runs uct_perf's tests between two processes, and returns the client's
// output and the number of tests.
func perf(t *testing.T, transport uct.Transport, program, device string, flags ...string) (output string, count int) {
	domain, worker := must(transport.Open(device))(t), must(uct.NewWorker())(t)
	attr := must(domain.OpenInterface(worker, uct.InterfaceConfig{}))(t).Attributes()
	require.NoError(t, worker.Close())
	require.NoError(t, domain.Close())
	var batch strings.Builder
	for _, test := range slices.Concat(perfTests, maskedPerfTests) {
		if attr.Atomic32 == 0 && slices.Contains(maskedPerfTests, test) || strings.HasSuffix(test, "short -s 1500") && attr.Am.MaxShort < 1500 {
			continue
		}
		count++
		fmt.Fprintf(&batch, "%s -t %s\n", strings.ReplaceAll(test, " ", "_"), test)
	}
	file := filepath.Join(t.TempDir(), "tests")
	require.NoError(t, os.WriteFile(file, []byte(batch.String()), 0o600))
	return runPerf(t, program, append(flags, "-x", transport.Name(), "-d", device, "-b", file)...), count
}

// runPerf runs a server, and returns the output of a client with the flags.
func runPerf(t *testing.T, program string, flags ...string) string {
	server := exec.CommandContext(t.Context(), program, "--listen", "127.0.0.1", "-p", "0")
	server.Stderr = t.Output()
	banners := bufio.NewReader(must(server.StdoutPipe())(t))
	require.NoError(t, server.Start())
	var address string
	for found := false; !found; {
		_, address, found = strings.Cut(must(banners.ReadString('\n'))(t), "Waiting for connection on ")
	}
	client := guest.Start(t, program, append(flags, strings.TrimSuffix(address, "...\n"))...)
	must(io.Copy(io.Discard, banners))(t)
	output := client.Succeed()
	require.NoError(t, server.Wait())
	return output
}

func testVerifiedPerf(t *testing.T, transport uct.Transport, program, device string, iterations int) {
	output, count := perf(t, transport, program, device, "--verify", "--json", "-w", "0", "-n", fmt.Sprint(iterations))
	for line := range strings.Lines(output) {
		var result struct {
			Verified   bool
			Iterations int
		}
		require.NoError(t, json.Unmarshal([]byte(line), &result), line)
		require.True(t, result.Verified, line)
		require.Equal(t, iterations, result.Iterations)
		count--
	}
	require.Zero(t, count, output)
}

// testDevice checks a device, named as rc_mlx5 does. All traffic goes from its
// port to itself.
func testDevice(t *testing.T, s ucttest.Subject, device, uctPerf string, iterations int) {
	t.Run("Objects", func(t *testing.T) { testObjects(t, device) })
	t.Run("Conformance", func(t *testing.T) { ucttest.Run(t, s) })
	t.Run("VerifiedPerf", func(t *testing.T) { testVerifiedPerf(t, transport, uctPerf, device, iterations) })
	t.Run("MultiPacket", func(t *testing.T) { testMultiPacket(t, device) })
	t.Run("dc_mlx5", func(t *testing.T) { testDC(t, device, uctPerf, iterations) })
	t.Run("ud_mlx5", func(t *testing.T) { testUD(t, device, uctPerf) })
}
