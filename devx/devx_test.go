package devx_test

import (
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/devxtest"
	"github.com/gouct/gouct/ucs"
)

// newAdapter fails the test if it ends with objects or violations.
func newAdapter(t *testing.T, cfg mlx5sim.Config) *mlx5sim.Adapter {
	fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{})
	adapter := must(fabric.NewAdapter(cfg))
	t.Cleanup(func() {
		require.NoError(t, fabric.Violations())
		require.Zero(t, adapter.Objects())
	})
	return adapter
}

func open(a *mlx5sim.Adapter) *devx.Device { return must(devx.Open(must(a.Open()))) }

func TestOnTheModel(t *testing.T) {
	for name, cfg := range map[string]mlx5sim.Config{
		"InfiniBand":  {},
		"RoCE":        {RoCE: true, MTU: 1024},
		"NearTheWrap": {CQCounter: 1<<24 - 3, WQCounter: 1<<16 - 1, BigEndianAtomics: true},
		"RelaxedKeys": {RelaxedKeysOnly: true},
		"Spartan":     {NoBlueFlame: true, NoMaskedAtomics: true, NoDeviceMemory: true, NoTagMatching: true, NoODP: true, NoECE: true},
	} {
		t.Run(name, func(t *testing.T) {
			devxtest.Run(t, func(t *testing.T) *devx.Device { return open(newAdapter(t, cfg)) })
		})
	}
}

func TestCapabilitiesComeFromTheDevice(t *testing.T) {
	caps := func(cfg mlx5sim.Config) devx.Caps { return devxtest.NewRig(t, open(newAdapter(t, cfg))).Caps() }
	full := caps(mlx5sim.Config{})
	require.Equal(t, devx.AtomicCaps{Plain: true, Masked32: true, Masked64: true}, full.Atomics)
	require.Equal(t, 256, full.BlueFlameSize)
	require.Positive(t, full.DeviceMemory)
	require.Positive(t, full.MaxTags)

	want := full
	want.Atomics = devx.AtomicCaps{Plain: true, BigEndian64: true}
	want.DC.Atomics = want.Atomics
	want.BlueFlameSize, want.DeviceMemory, want.MaxTags, want.Rendezvous, want.MultiPacket = 0, 0, 0, false, false
	require.Equal(t, want, caps(mlx5sim.Config{BigEndianAtomics: true, NoBlueFlame: true, NoMaskedAtomics: true, NoDeviceMemory: true, NoTagMatching: true}))
}

// refusals are the ways in which a step can fail.
var refusals = []mlx5sim.Failure{{Errno: syscall.EPERM}, {Errno: syscall.EOPNOTSUPP}, {Status: 0x0f, Syndrome: 0x5eed5}}

func requireCause(t *testing.T, err error, cause mlx5sim.Failure) (step string) {
	t.Helper()
	var e *devx.Error
	require.ErrorAs(t, err, &e)
	require.ErrorContains(t, err, e.Step)
	if cause.Errno != 0 {
		require.ErrorIs(t, err, cause.Errno)
	} else if e.Step == strings.ToUpper(e.Step) { // the kernel hides the status of its own commands
		require.Equal(t, devx.Status(cause.Status), e.Status)
		require.Equal(t, cause.Syndrome, e.Syndrome)
		require.ErrorContains(t, err, "device out of resources (status 0xf, syndrome 0x5eed5)")
	}
	return e.Step
}

// eachStep fails the first call that try makes, then the second, until try gets
// through untouched. It returns the steps that the errors named.
func eachStep(t *testing.T, a *mlx5sim.Adapter, try func() error) map[string]bool {
	steps := map[string]bool{}
	for _, cause := range refusals {
		for ; ; cause.After++ {
			before, happened := a.Objects(), a.Fail(cause)
			err := try()
			if !happened() {
				require.NoError(t, err)
				break
			}
			if err != nil { // a few steps are optional
				steps[requireCause(t, err, cause)] = true
				require.Equal(t, before, a.Objects(), "after %v", err)
			}
		}
	}
	return steps
}

func TestAFailedConstructorLeavesNothing(t *testing.T) {
	testenv.CheckLeaks(t)
	a := newAdapter(t, mlx5sim.Config{RoCE: true})
	r := devxtest.NewRig(t, open(a))
	cfg := r.Config
	xrq := must(r.PD.CreateXRQ(devx.SRQConfig{Entries: 4}, 4, cfg.RecvCQ))
	for last, try := range map[string]func() error{
		"CREATE_CQ":              func() error { return errOf(r.CreateCQ(devx.CQConfig{Entries: 4, UAR: cfg.UAR})) },
		"CREATE_RMP":             func() error { return errOf(r.PD.CreateRMP(devx.SRQConfig{Entries: 4})) },
		"CREATE_XRQ":             func() error { return errOf(r.PD.CreateXRQ(devx.SRQConfig{Entries: 4}, 4, cfg.RecvCQ)) },
		"RST2INIT_QP":            func() error { return errOf(r.PD.CreateRC(cfg)) },
		"INIT2RTR_QP":            func() error { return errOf(r.PD.CreateUD(cfg, 1)) },
		"RTR2RTS_QP":             func() error { return errOf(r.PD.CreateCommandQP(xrq, cfg.Local, cfg.UAR, 4, 0)) },
		"register memory":        func() error { return errOf(r.PD.Register(make([]byte, 10), 0)) },
		"allocate device memory": func() error { return errOf(r.PD.AllocDeviceMemory(64)) },
		"open event channel":     func() error { return errOf(r.OpenEvents()) },
	} {
		require.Contains(t, eachStep(t, a, try), last)
	}
}

func errOf[T any](_ T, err error) error { return err }

func TestEveryRefusedStepFallsBackOrIsNamed(t *testing.T) {
	testenv.CheckLeaks(t)
	a, standIn := newAdapter(t, mlx5sim.Config{}), newAdapter(t, mlx5sim.Config{})
	drivers := func(wantDEVX bool) (devx.Driver, error) {
		if wantDEVX {
			return a.Open()
		}
		return standIn.Open()
	}
	forced := eachStep(t, a, func() error {
		d, err := devx.OpenInMode(devx.ForceDEVX, drivers)
		if err != nil {
			return err
		}
		require.NoError(t, d.Fallback())
		require.Equal(t, mlx5sim.Objects{Contexts: 1}, a.Objects())
		return d.Close()
	})
	for _, step := range []string{
		"QUERY_HCA_CAP", "allocate PD", "allocate UAR", "open event channel", "query EQ number", "register UMEM",
		"CREATE_CQ", "subscribe to events", "CREATE_RMP", "CREATE_QP", "RST2INIT_QP", "INIT2RTR_QP", "RTR2RTS_QP",
	} {
		require.Contains(t, forced, step)
	}
	require.Equal(t, forced, eachStep(t, a, func() error {
		d := must(devx.OpenInMode(devx.Auto, drivers))
		require.Equal(t, d.Fallback() != nil, standIn.Objects().Contexts == 1)
		require.NoError(t, d.Close())
		return d.Fallback()
	}))
}

func TestARefusedBlueFlamePageBecomesNonCached(t *testing.T) {
	a := newAdapter(t, mlx5sim.Config{})
	r := devxtest.NewRig(t, open(a))
	require.Equal(t, 256, r.Config.UAR.BlueFlameSize)
	a.Fail(mlx5sim.Failure{Call: "ALLOC_UAR", Errno: syscall.EOPNOTSUPP})
	require.Zero(t, must(r.AllocUAR(devx.BlueFlame)).BlueFlameSize)
}

func TestAFailedTransitionStaysOnOneQP(t *testing.T) {
	a := newAdapter(t, mlx5sim.Config{})
	r := devxtest.NewRig(t, open(a))
	x, y, unlucky := must(r.PD.CreateRC(r.Config)), must(r.PD.CreateRC(r.Config)), must(r.PD.CreateRC(r.Config))
	r.Connect(x, y)
	a.Fail(mlx5sim.Failure{Call: "RTR2RTS_QP"})
	path := must(r.Config.Local.PathTo(r.Config.Local.Address))
	require.ErrorContains(t, unlucky.Connect(devx.Peer{QPN: 99, Path: path}), "RTR2RTS_QP")
	require.Equal(t, devx.StateReady, must(x.Query()).State)

	require.NoError(t, unlucky.Reset())
	r.Connect(unlucky, must(r.PD.CreateRC(r.Config)))
}

func TestBadRequestsNeverReachTheDevice(t *testing.T) {
	a := newAdapter(t, mlx5sim.Config{})
	r, other := devxtest.NewRig(t, open(a)), devxtest.NewRig(t, open(a))
	uar, caps, qp := r.Config.UAR, r.Caps(), must(r.PD.CreateRC(r.Config))
	createRC := func(change func(*devx.QPConfig)) error {
		cfg := r.Config
		change(&cfg)
		return errOf(r.PD.CreateRC(cfg))
	}
	connect := func(change func(*devx.Peer)) error {
		peer := devx.Peer{Path: must(r.Config.Local.PathTo(r.Config.Local.Address))}
		change(&peer)
		return qp.Connect(peer)
	}
	before := a.Objects()
	for want, err := range map[string]error{
		"no port 2":           errOf(r.Port(2)),
		"UAR kind 9":          errOf(r.AllocUAR(9)),
		"0 bytes":             errOf(r.PD.Register(nil, 0)),
		"access flags":        errOf(r.PD.Register(make([]byte, 1), 1<<9)),
		"of device memory":    errOf(r.PD.AllocDeviceMemory(caps.DeviceMemory + 1)),
		"-1 CQ entries":       errOf(r.CreateCQ(devx.CQConfig{Entries: -1, UAR: uar})),
		"of 96 bytes":         errOf(r.CreateCQ(devx.CQConfig{Entries: 1, EntrySize: 96, UAR: uar})),
		"needs a UAR":         errOf(r.CreateCQ(devx.CQConfig{Entries: 1})),
		"shared receive":      errOf(r.PD.CreateRMP(devx.SRQConfig{Entries: caps.MaxSRQEntries + 1})),
		"99 buffers":          errOf(r.PD.CreateRMP(devx.SRQConfig{Entries: 1, Buffers: 99})),
		"only an XRQ":         errOf(r.PD.CreateRMP(devx.SRQConfig{Entries: 1, Buffers: 8, PacketSize: 4096})),
		"8 or 16":             errOf(r.PD.CreateXRQ(devx.SRQConfig{Entries: 1, Buffers: 4, PacketSize: 4096}, 1, r.Config.RecvCQ)),
		"PacketSize":          errOf(r.PD.CreateXRQ(devx.SRQConfig{Entries: 1, Buffers: 8, PacketSize: 1500}, 1, r.Config.RecvCQ)),
		"tags":                errOf(r.PD.CreateXRQ(devx.SRQConfig{Entries: 1}, caps.MaxTags+1, r.Config.RecvCQ)),
		"needs an XRQ":        errOf(r.PD.CreateCommandQP(r.Config.SRQ, r.Config.Local, uar, 1, 0)),
		"Q_Key":               errOf(r.PD.CreateUD(r.Config, 1<<31)),
		"needs Local":         errOf(r.PD.CreateRC(devx.QPConfig{})),
		"another device":      createRC(func(c *devx.QPConfig) { c.SendCQ = other.Config.SendCQ }),
		"0 send blocks":       createRC(func(c *devx.QPConfig) { c.SendBlocks = 0 }),
		"not both":            createRC(func(c *devx.QPConfig) { c.RecvEntries = 1 }),
		"user index":          createRC(func(c *devx.QPConfig) { c.UserIndex = 1 << 24 }),
		"needs ScatterRecv":   createRC(func(c *devx.QPConfig) { c.ScatterSend = true }),
		"more than 24 bits":   connect(func(p *devx.Peer) { p.RecvPSN = 1 << 24 }),
		"read depth 255":      connect(func(p *devx.Peer) { p.Path.ReadDepth = 255 }),
		"path out of range":   connect(func(p *devx.Peer) { p.Path.Retries = 8 }),
		"leaves from port 0,": connect(func(p *devx.Peer) { p.Path = devx.Path{} }),
	} {
		require.ErrorIs(t, err, ucs.ErrInvalid, want)
		require.ErrorContains(t, err, want)
	}
	require.Equal(t, before, a.Objects())
	require.Equal(t, devx.StateInit, must(qp.Query()).State)
}

func TestClosingADeviceInUse(t *testing.T) {
	testenv.CheckLeaks(t)
	r := devxtest.NewRig(t, open(newAdapter(t, mlx5sim.Config{})))
	var users, started sync.WaitGroup
	for range 4 {
		started.Add(1)
		users.Go(func() {
			begun := sync.OnceFunc(started.Done)
			defer begun()
			for {
				qp, err := r.PD.CreateRC(r.Config)
				if err != nil {
					assert.ErrorIs(t, err, ucs.ErrClosed)
					return
				}
				assert.NoError(t, qp.Close())
				begun()
			}
		})
	}
	started.Wait()
	require.NoError(t, r.Close())
	users.Wait()
}
