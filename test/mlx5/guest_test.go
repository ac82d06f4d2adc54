//go:build guest

package mlx5

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/devxtest"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

// models are mlx5_0 to mlx5_3.
var models = []struct {
	name string
	mlx5sim.Config
}{
	{"InfiniBand", mlx5sim.Config{}},
	{"RoCE", mlx5sim.Config{RoCE: true}},
	{"InfiniBandWithoutDEVX", mlx5sim.Config{NoDEVX: true}},
	{"RoCEWithoutDEVX", mlx5sim.Config{RoCE: true, NoDEVX: true}},
}

const usualMemlock = 8 << 20

func TestThroughTheKernel(t *testing.T) {
	var attached []guest.Model
	for _, m := range models {
		attached = append(attached, guest.Model{Config: m.Config})
	}
	machine := guest.Machine{Commands: []string{"./cmd/uct_perf", "./cmd/uct_info", "./internal/mlx5/mlx5ifc/gen"}}
	machine.WithModels(attached...).Run(t, func(t *testing.T) {
		t.Run("LayoutsMatchKernelBTF", func(t *testing.T) { guest.Shell(t, "gen -check /src/internal/mlx5/mlx5ifc") })
		t.Run("InfoSaysWhoMakesTheQueues", testInfo)
		t.Run("RefusedStepsFallBack", testRefusedSteps)
		t.Run("AThousandQPsFitTheUsualLimit", testThousandQPs)
		t.Run("QPsCountInThePortsCounters", testCounterSet)
		for i, m := range models {
			device := fmt.Sprintf("mlx5_%d:1", i)
			t.Run(m.name, func(t *testing.T) {
				s := subject(device)
				if i > 0 { // starting processes is most of the cost
					s.Process = nil
				}
				run := func(t *testing.T) { testDevice(t, s, device, "uct_perf", 10) }
				// Each link layer, and each way to make queues, meets both kinds of user.
				if m.RoCE == m.NoDEVX {
					guest.AsUser(t, usualMemlock, run)
				} else {
					run(t)
				}
			})
		}
		t.Run("TenThousandDCEndpointsFitTheUsualLimit", testTenThousandEndpoints)
		t.Run("RemovedDeviceWakesSleepers", testRemoval) // last: it takes two models away
	})
}

func testRemoval(t *testing.T) {
	testenv.CheckLeaks(t)
	for _, card := range []string{"mlx5_0", "mlx5_2"} {
		r := devxtest.NewRig(t, must(devx.OpenKernel(card, devx.Auto))(t))
		qp, events := must(r.PD.CreateRC(r.Config))(t), must(r.OpenEvents())(t)
		must(r.PD.Register(make([]byte, 1), 0))(t)
		woken := make(chan error, 1)
		go func() { _, err := events.Wait(t.Context()); woken <- err }()
		udFailure := sleepOnUD(t, card)
		guest.Shell(t, "basename $(realpath /sys/class/infiniband/"+card+"/device) >/sys/bus/pci/drivers/mlx5_core/unbind")
		require.ErrorIs(t, <-woken, ucs.ErrDevice)
		require.ErrorIs(t, <-udFailure, ucs.ErrDevice)
		_, _, err := events.Poll()
		require.ErrorIs(t, err, ucs.ErrDevice)
		require.ErrorIs(t, qp.Fail(), syscall.EIO)
	}
}

func testInfo(t *testing.T) {
	info := guest.Shell(t, "uct_info")
	assert.Regexp(t, `(?s)mlx5_0:1[^\n]*(\n[^\n]*)?; DEVX`, info)
	assert.Regexp(t, `(?s)mlx5_2:1[^\n]*(\n[^\n]*)?kernel-created queues, because: devx: open DEVX context: .*invalid argument`, info)
	_, err := transport.Open("mlx5_2:1/devx")
	assert.ErrorIs(t, err, syscall.EINVAL)
}

func testRefusedSteps(t *testing.T) {
	const syndrome = 0x5eed
	for command, step := range map[string]string{
		"CREATE_UCTX": "open DEVX context", "QUERY_HCA_CAP": "QUERY_HCA_CAP", "ALLOC_UAR": "allocate UAR", "CREATE_UMEM": "register UMEM",
		"CREATE_CQ": "CREATE_CQ", "CREATE_RMP": "CREATE_RMP", "CREATE_QP": "CREATE_QP", "INIT2RTR_QP": "INIT2RTR_QP",
	} {
		t.Run(command, func(t *testing.T) {
			testenv.CheckLeaks(t)
			guest.FailModel(t, 0, mlx5sim.Failure{Call: command, Syndrome: syndrome})
			_, err := devx.OpenKernel("mlx5_0", devx.ForceDEVX)
			var refusal *devx.Error
			require.ErrorAs(t, err, &refusal)
			require.Equal(t, step, refusal.Step)
			if step == command { // of its own commands, the kernel tells only an errno
				require.Equal(t, uint32(syndrome), refusal.Syndrome)
				require.ErrorIs(t, err, syscall.EREMOTEIO)
			}

			guest.FailModel(t, 0, mlx5sim.Failure{Call: command, Syndrome: syndrome})
			s := subject("mlx5_0:1")
			s.Process = nil
			p := ucttest.NewPair(t, s) // one end falls back, and the other does not
			require.Contains(t, p.Domain.Device().Description, "because: "+err.Error())
			p.Works(p.Endpoint)
		})
		require.Regexp(t, `VmPin:\s+0 kB`, string(must(os.ReadFile("/proc/self/status"))(t)))
	}
}

func testThousandQPs(t *testing.T) {
	guest.AsUser(t, usualMemlock, func(t *testing.T) {
		r := devxtest.NewRig(t, must(devx.OpenKernel("mlx5_0", devx.ForceDEVX))(t))
		for range 1000 {
			must(r.PD.CreateRC(r.Config))(t)
		}
		r.Config.SendBlocks = 1 << 15
		must(r.PD.CreateRC(r.Config))(t)
		r.Config.SRQ, r.Config.RecvEntries = nil, 1<<15
		_, err := r.PD.CreateRC(r.Config)
		require.ErrorContains(t, err, "locked-memory limit is 8192 KiB")
	})
}

func testTenThousandEndpoints(t *testing.T) {
	guest.AsUser(t, usualMemlock, func(t *testing.T) {
		domain, worker := must(dc.Open("mlx5_0:1"))(t), must(uct.NewWorker())(t)
		iface := must(domain.OpenInterface(worker, uct.InterfaceConfig{Keepalive: -1}))(t)
		received := 0
		require.NoError(t, iface.SetHandler(0, func(uct.Message) { received++ }))
		for i := range 5000 {
			a := must(iface.NewEndpoint(uct.EndpointConfig{}))(t)
			b := must(iface.Connect(a.Address(), uct.EndpointConfig{}))(t)
			require.NoError(t, a.Connect(b.Address()))
			if i%50 == 0 {
				require.NoError(t, errors.Join(a.AmShort(0, 0, nil), b.AmShort(0, 0, nil)))
			}
		}
		require.NoError(t, worker.ProgressUntil(t.Context(), func() bool { return received == 200 }))
		t.Log(regexp.MustCompile(`VmPin:.*`).FindString(string(must(os.ReadFile("/proc/self/status"))(t))))
		require.NoError(t, errors.Join(worker.Close(), domain.Close()))
	})
}

func testCounterSet(t *testing.T) {
	r := devxtest.NewRig(t, must(devx.OpenKernel("mlx5_0", devx.ForceDEVX))(t))
	require.NotZero(t, must(must(r.PD.CreateRC(r.Config))(t).Query())(t).CounterSet)
}
