package guest

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
)

// Model describes a software ConnectX. The guest sees the one at index i of
// [Machine.WithModels] as mlx5_i. On RoCE its interface is sim<i>, with an RDMA
// MTU of 4096, at 10.1.i.1 and fd01:i::1.
type Model struct {
	mlx5sim.Config
	Faults mlx5sim.Faults
	// Check, if set, runs on the host after the guest has stopped.
	Check func(t *testing.T, stats mlx5sim.Stats)
	// Serve, if set, starts something else to listen at socket and write log, in
	// place of a model in the test's own process.
	Serve func(t *testing.T, socket, log string)
}

// A model's files, in the folder that the host and the guest share.
func modelFile(dir string, index int, suffix string) string {
	return filepath.Join(dir, fmt.Sprintf("mlx5_%d.%s", index, suffix))
}

// prof_sel=0 spares the thousands of commands that fill the kernel's key cache.
const loadMLX5 = `
modprobe mlx5_core prof_sel=0
modprobe -a mlx5_ib ib_uverbs rdma_ucm
`

// The kernel adds GIDs in the background: two for each of three addresses.
const raiseRoCE = `
ip link set "$(ls /sys/class/infiniband/mlx5_%[1]d/device/net)" name sim%[1]d
echo 0 >/proc/sys/net/ipv6/conf/sim%[1]d/accept_dad
ip -batch - <<'IP'
link set sim%[1]d mtu 4200 up
address add 10.1.%[1]d.1/24 dev sim%[1]d
address add fd01:%[1]d::1/64 dev sim%[1]d
IP
until grep -q '[1-9a-f]' /sys/class/infiniband/mlx5_%[1]d/ports/1/gids/5; do sleep 0.05; done
`

// WithModels returns the machine with models attached, on one fabric, and their
// drivers loaded. The test fails if a model sees a violation.
func (m Machine) WithModels(models ...Model) Machine {
	setup, host := loadMLX5, m.Host
	m.QEMUArgs = slices.Clip(m.QEMUArgs)
	for i, model := range models {
		if model.RoCE {
			setup += fmt.Sprintf(raiseRoCE, i)
		}
		// By default QEMU gives the device up for good if one answer takes 5 s.
		m.QEMUArgs = append(m.QEMUArgs, "-device",
			fmt.Sprintf(`{"driver":"vfio-user-pci","x-msg-timeout":600000,"socket":{"type":"unix","path":%q}}`, modelFile("/mnt", i, "sock")))
	}
	m.Setup = setup + m.Setup
	m.Host = func(t *testing.T, dir string) {
		fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{})
		t.Cleanup(func() { assert.NoError(t, fabric.Violations()) })
		for i, model := range models {
			log := modelFile(dir, i, "log")
			t.Cleanup(func() { explainFailure(t, log) })
			if model.Serve != nil {
				model.Serve(t, modelFile(dir, i, "sock"), log)
			} else {
				model.serve(t, fabric, dir, i)
			}
		}
		if host != nil {
			host(t, dir)
		}
	}
	return m
}

func (m Model) serve(t *testing.T, fabric *mlx5sim.Fabric, dir string, index int) {
	log, err := os.Create(modelFile(dir, index, "log"))
	require.NoError(t, err)
	m.Log = log
	function, err := fabric.NewPCIFunction(m.Config)
	require.NoError(t, err)
	function.SetFaults(m.Faults)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: modelFile(dir, index, "sock")})
	require.NoError(t, err)

	var running sync.WaitGroup
	running.Go(func() {
		if conn, err := listener.AcceptUnix(); err == nil {
			assert.NoError(t, function.Serve(conn))
			assert.NoError(t, conn.Close())
		}
	})
	running.Go(func() { relayFailures(t, function, modelFile(dir, index, "fail")) })
	t.Cleanup(func() {
		assert.NoError(t, listener.Close())
		running.Wait()
		assert.NoError(t, log.Close())
		if m.Check != nil && !t.Failed() {
			m.Check(t, function.Stats())
		}
	})
}

const pollEvery = 20 * time.Millisecond

// FailModel, in the guest, is [mlx5sim.Adapter.Fail] on the model mlx5_<index>.
// The failure must be the firmware's, with no Errno.
func FailModel(t *testing.T, index int, failure mlx5sim.Failure) {
	require.Zero(t, failure.Errno, "only the kernel can return an errno")
	request := modelFile("/mnt", index, "fail")
	text, err := json.Marshal(failure)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(request, text, 0o666))
	for err == nil {
		time.Sleep(pollEvery)
		_, err = os.Stat(request)
	}
}

// relayFailures carries out what FailModel asks for, and removes the request.
func relayFailures(t *testing.T, function *mlx5sim.PCIFunction, request string) {
	for ; t.Context().Err() == nil; time.Sleep(pollEvery) {
		var failure mlx5sim.Failure
		if text, err := os.ReadFile(request); err == nil && json.Unmarshal(text, &failure) == nil {
			function.Fail(failure)
			assert.NoError(t, os.Remove(request))
		}
	}
}

// ModelLog returns, in the guest, the log so far of the model mlx5_<index>: a
// line for each firmware command, failed request and violation.
func ModelLog(t *testing.T, index int) string {
	log, err := os.ReadFile(modelFile("/mnt", index, "log"))
	require.NoError(t, err)
	return string(log)
}

// explainFailure shows the last commands and requests that a model refused.
func explainFailure(t *testing.T, path string) {
	const most = 20
	log, _ := os.ReadFile(path) // which the test may have failed before making
	lines := slices.DeleteFunc(slices.Collect(bytes.Lines(log)), func(line []byte) bool {
		return !bytes.Contains(line, []byte("syndrome")) || bytes.HasPrefix(line, []byte("QUERY_HCA_CAP")) // a probe
	})
	lines = slices.CompactFunc(lines, bytes.Equal)
	if t.Failed() && len(lines) > 0 {
		t.Logf("%s:\n%s", filepath.Base(path), bytes.Join(lines[max(0, len(lines)-most):], nil))
	}
}
