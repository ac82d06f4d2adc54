//go:build guest

// Package model checks mlx5sim against C programs that know nothing of it:
// Linux's mlx5 drivers, rdma-core's examples and tests, perftest and UCX.
package model

import (
	"bufio"
	"encoding/json"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/guest"
)

// device is a model as the guest sees it.
type device struct {
	index int
	name  string
	gid   string // the index to use, if the link needs one
}

var (
	infiniBand = device{index: 0, name: "mlx5_0"}
	roce       = device{index: 1, name: "mlx5_1", gid: "3"}
)

func TestCProgramsRunOnTheModel(t *testing.T) {
	machine := guest.Machine{Timeout: 14 * time.Minute, Host: buildCheckedUCP}.WithUCX(t).WithModels(
		guest.Model{Serve: serveCommand("ib")},
		guest.Model{Serve: serveCommand("roce"), Config: mlx5sim.Config{RoCE: true}},
	)
	machine.Run(t, func(t *testing.T) {
		for _, link := range []struct {
			name string
			device
		}{{"InfiniBand", infiniBand}, {"RoCE", roce}} {
			t.Run(link.name, func(t *testing.T) {
				t.Run("Verbs", link.testVerbsExamples)
				t.Run("Perftest", link.testPerftest)
				t.Run("UCX", link.testUCX)
				t.Run("UCXWithValuesChecked", link.testCheckedUCP)
			})
		}
		t.Run("ConnectionManager", testConnectionManager)
		t.Run("NothingHasFailedSoFar", testLogsAreClean)
		// These make mistakes on purpose.
		t.Run("Pyverbs", func(t *testing.T) {
			t.Run("InfiniBand", infiniBand.testPyverbs)
			t.Run("RoCE", roce.testPyverbs)
		})
		t.Run("RawPacketQueuesAreRefused", testRawPacketQueues)
		t.Run("Unload", testUnload)
	})
}

// serveCommand runs cmd/mlx5sim, which fails if it sees a violation.
func serveCommand(link string) func(t *testing.T, socket, log string) {
	return func(t *testing.T, socket, log string) {
		program := filepath.Join(t.TempDir(), "mlx5sim")
		out, err := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s", "-o", program, "../../cmd/mlx5sim").CombinedOutput()
		require.NoError(t, err, "%s", out)

		cmd := exec.Command(program, "--socket", socket, "--link", link, "--log", log)
		cmd.Stderr, cmd.SysProcAttr = t.Output(), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		pipe, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		output := bufio.NewReader(pipe)
		t.Cleanup(func() {
			_ = cmd.Process.Signal(syscall.SIGTERM) // in case the guest never came
			var stats mlx5sim.Stats
			assert.NoError(t, json.NewDecoder(output).Decode(&stats))
			assert.NoError(t, cmd.Wait())
			t.Logf("%s: %+v", link, stats)
		})
		_, err = output.ReadString('\n')
		require.NoError(t, err, "the model did not start")
	}
}
