package mlx5sim_test

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/mlx5sim"
)

// tap lets a test change the commands that package devx sends.
type tap struct {
	devx.Driver
	edit func(op uint32, in []byte)
	// The last ones made.
	pd, qp, xrq           devx.Handle
	xrqNumber, offeredECE uint32
}

func (d *tap) edited(in []byte) []byte {
	in = slices.Clone(in)
	if d.edit != nil {
		d.edit(mlx5ifc.MboxIn(in).Opcode().Get(), in)
	}
	return in
}

func (d *tap) Create(in, out []byte) (devx.Handle, error) {
	h, err := d.Driver.Create(d.edited(in), out)
	switch mlx5ifc.MboxIn(in).Opcode().Get() {
	case mlx5ifc.OpCreateQP:
		d.qp, d.offeredECE = h, mlx5ifc.CreateQPOut(out).ECE().Get()
	case mlx5ifc.OpCreateXRQ:
		d.xrq, d.xrqNumber = h, mlx5ifc.MboxOut(out).Number().Get()
	}
	return h, err
}

func (d *tap) AllocPD() (h devx.Handle, number uint32, err error) {
	d.pd, number, err = d.Driver.AllocPD()
	return d.pd, number, err
}

func (d *tap) Modify(h devx.Handle, in, out []byte) error {
	return d.Driver.Modify(h, d.edited(in), out)
}

// editQPC changes the QP context of one command.
func (d *tap) editQPC(command uint32, edit func(mlx5ifc.QPC)) {
	d.edit = func(op uint32, in []byte) {
		if op == command {
			edit(mlx5ifc.CreateQPIn(in).QPC()) // which lies at one offset in all of them
		}
	}
}

// tryEverything makes one of each queue, and connects the queue pair.
func (n *node) tryEverything() error {
	if _, err := n.dev.CreateCQ(devx.CQConfig{Entries: 8, UAR: n.uar}); err != nil {
		return err
	}
	if _, err := n.pd.CreateRMP(devx.SRQConfig{Entries: 8}); err != nil {
		return err
	}
	if _, err := n.pd.CreateXRQ(devx.SRQConfig{Entries: 8}, 3, n.rx.CQ); err != nil {
		return err
	}
	qp, err := n.pd.CreateRC(n.qpConfig())
	if err != nil {
		return err
	}
	return qp.Connect(devx.Peer{QPN: qp.Number(), Path: must(n.local.PathTo(n.local.Address))})
}

func TestFirmwareRefusesBadContexts(t *testing.T) {
	type qpc = mlx5ifc.QPC
	cases := []struct {
		reason string
		op     uint32
		edit   func(qpc)
	}{
		{"no PD 0x999", mlx5ifc.OpCreateQP, func(c qpc) { c.PD().Set(0x999) }},
		{"no CQ 0x999", mlx5ifc.OpCreateQP, func(c qpc) { c.CQNSnd().Set(0x999) }},
		{"no UAR 0x999", mlx5ifc.OpCreateQP, func(c qpc) { c.UARPage().Set(0x999) }},
		{"no shared queue 0x999", mlx5ifc.OpCreateQP, func(c qpc) { c.SRQNRMPNXRQN().Set(0x999) }},
		{"a queue of 8192 bytes", mlx5ifc.OpCreateQP, func(c qpc) { c.LogSQSize().Set(7) }},
		{"misaligned or out of range", mlx5ifc.OpCreateQP, func(c qpc) { c.DBRAddr().Set(1 << 30) }},
		{"transport 12 is not available", mlx5ifc.OpCreateQP, func(c qpc) { c.ST().Set(mlx5ifc.QPTypeRegUMR) }},
		{"no port 2", mlx5ifc.OpRST2InitQP, func(c qpc) { c.PrimaryAddressPath().VhcaPortNum().Set(2) }},
		{"no counter set 0x9", mlx5ifc.OpRST2InitQP, func(c qpc) { c.CounterSetID().Set(9) }},
		{"MTU code 5 on a port of 1024", mlx5ifc.OpInit2RTRQP, func(c qpc) { c.MTU().Set(5) }},
		{"GID 9 is not in use", mlx5ifc.OpInit2RTRQP, func(c qpc) { c.PrimaryAddressPath().SrcAddrIndex().Set(9) }},
		{"UDP source port 0", mlx5ifc.OpInit2RTRQP, func(c qpc) { c.PrimaryAddressPath().UDPSport().Set(0) }},
		{"2^5 reads at once", mlx5ifc.OpRTR2RTSQP, func(c qpc) { c.LogSRAMax().Set(5) }},
	}
	for _, c := range cases {
		t.Run(c.reason, func(t *testing.T) {
			var log bytes.Buffer
			n := newNode(t, newFabric(), mlx5sim.Config{RoCE: true, MTU: 1024, Log: &log})
			n.tap.editQPC(c.op, c.edit)
			var refused *devx.Error
			require.ErrorAs(t, n.tryEverything(), &refused)
			assert.Equal(t, mlx5ifc.OpNames[c.op], refused.Step)
			assert.NotZero(t, refused.Syndrome)
			assert.Contains(t, log.String(), c.reason)
		})
	}
}

func TestFirmwareChecksOwnersUsersAndStates(t *testing.T) {
	n := newNode(t, newFabric(), mlx5sim.Config{})
	e := n.newRC()
	e.connectTo(e, 1, nil)
	assert.ErrorContains(t, e.qp.Connect(devx.Peer{Path: must(n.local.PathTo(n.local.Address))}), "is in state 3")
	assert.ErrorContains(t, n.tx.Close(), "1 objects depend on CQ")

	stranger := must(n.Open())
	defer func() { require.NoError(t, stranger.Close()) }()
	_, theirs, err := stranger.AllocPD()
	require.NoError(t, err)
	n.tap.editQPC(mlx5ifc.OpCreateQP, func(c mlx5ifc.QPC) { c.PD().Set(theirs) })
	assert.ErrorContains(t, n.tryEverything(), "belongs to context")

	in := make(mlx5ifc.MboxIn, 16)
	in.Opcode().Set(mlx5ifc.OpAllocUAR)
	_, err = stranger.Create(in, make([]byte, 16))
	assert.ErrorIs(t, err, syscall.EINVAL, "only the kernel may make a UAR")
}

func TestFeaturesCanBeTakenOut(t *testing.T) {
	a, b := pair(t, mlx5sim.Config{NoBlueFlame: true, NoMaskedAtomics: true, NoDeviceMemory: true, NoTagMatching: true})
	caps := a.dev.Caps()
	assert.Equal(t, devx.AtomicCaps{Plain: true}, caps.Atomics)
	assert.Zero(t, caps.BlueFlameSize+caps.DeviceMemory+caps.MaxTags)
	assert.Equal(t, localOperation, a.do(opMaskedFAdd, remote(b.memory, 0), operands(4, 1, 0), pointer(a.memory, 0, 4)).syndrome())

	_, err := must(a.fabric.NewAdapter(mlx5sim.Config{NoDEVX: true})).Open()
	assert.ErrorContains(t, err, "DEVX is turned off")
	_, err = a.fabric.NewAdapter(mlx5sim.Config{MTU: 1500})
	assert.ErrorContains(t, err, "MTU 1500")
}

func TestUnreliableConnectionDropsWhatItCannotDeliver(t *testing.T) {
	n := newNode(t, newFabric(), mlx5sim.Config{})
	n.tap.editQPC(mlx5ifc.OpCreateQP, func(c mlx5ifc.QPC) { c.ST().Set(mlx5ifc.QPTypeUC) })
	a, b := n.newRC(), n.newRC()
	connect(a, b, nil)
	assert.Equal(t, kindRequest, a.do(opSend, inline([]byte{1})).kind(), "nothing is posted")
	assert.Equal(t, kindRequest, a.do(opWrite, remote(n.memory, -1), inline([]byte{1})).kind(), "out of range")
	n.srq.post(pointer(n.memory, 0, 1))
	a.do(opSend, inline([]byte{2}))
	assert.EqualValues(t, 2, n.memory.Bytes[0])
	assert.Equal(t, localOperation, a.do(opRead, remote(n.memory, 0), pointer(n.memory, 8, 1)).syndrome())
}

// setMigration changes the state of migration, and loads a path if lid is not 0.
func (e *endpoint) setMigration(state uint32, lid uint16) {
	in := make(mlx5ifc.Init2RTRQPIn, mlx5ifc.Init2RTRQPInSize)
	mlx5ifc.MboxIn(in).Opcode().Set(mlx5ifc.OpRTS2RTSQP)
	mlx5ifc.MboxIn(in).Number().Set(e.qp.Number())
	in.OptParamMask().Set(mlx5ifc.QPOptPMState | min(uint32(lid), 1)*mlx5ifc.QPOptAltAddrPath)
	in.QPC().PMState().Set(state)
	in.QPC().SecondaryAddressPath().RLID().Set(uint32(lid))
	in.QPC().SecondaryAddressPath().VhcaPortNum().Set(1)
	require.NoError(e.t, e.tap.Modify(e.tap.qp, in, make([]byte, 16)))
}

func TestPathMigration(t *testing.T) {
	for name, primary := range map[string]uint16{"on request": 0, "when the path fails": 99} {
		t.Run(name, func(t *testing.T) {
			f := newFabric()
			a, b := newNode(t, f, mlx5sim.Config{}).newRC(), newNode(t, f, mlx5sim.Config{}).newRC()
			connect(a, b, func(p *devx.Path) { p.DLID = cmp.Or(primary, p.DLID) })
			a.setMigration(mlx5ifc.MigrationRearm, b.local.Address.LID)
			b.setMigration(mlx5ifc.MigrationRearm, a.local.Address.LID)
			if primary == 0 {
				a.setMigration(mlx5ifc.MigrationMigrated, 0)
			}
			require.Equal(t, kindRequest, a.do(opWrite, remote(b.memory, 0), inline([]byte{7})).kind())
			assert.EqualValues(t, 7, b.memory.Bytes[0])
			assert.Equal(t, []uint64{1, 1}, []uint64{a.Stats().Migrations, b.Stats().Migrations})
		})
	}
}

func addSeeds(f *testing.F) {
	for seed := range uint64(200) {
		f.Add(seed)
	}
}

// FuzzCommands corrupts commands. Each is refused or accepted, and all can be
// destroyed.
func FuzzCommands(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, seed uint64) {
		random := rand.New(rand.NewPCG(seed, 0))
		n := newNode(t, newFabric(), mlx5sim.Config{RoCE: seed%2 == 0})
		n.tap.edit = func(_ uint32, in []byte) {
			for range random.IntN(6) {
				in[4+random.IntN(len(in)-4)] ^= byte(random.Uint32())
			}
		}
		var refused *devx.Error
		if err := n.tryEverything(); err != nil {
			require.ErrorAs(t, err, &refused)
		}
		n.fabric.Settle()
		require.NoError(t, n.tap.Close()) // since devx may have been misled about what depends on what
		_ = n.dev.Close()
	})
}

// FuzzSendEntries corrupts entries. None reaches memory outside its keys.
func FuzzSendEntries(f *testing.F) {
	addSeeds(f)
	f.Fuzz(func(t *testing.T, seed uint64) {
		random := rand.New(rand.NewPCG(seed, 0))
		m := newMatcher(t)
		m.mayViolate = true
		guarded := make([]byte, 3*256)
		window, local := must(m.pd.Register(guarded[256:512], allAccess)), pointer(m.sender.memory, 0, 8)
		copy(m.sender.memory.Bytes, pattern(1000))
		m.append(1, exact, 0, 100)
		ops := []func() uint16{
			func() uint16 {
				return m.sender.post(opWrite, signaled, remote(window, 200), inline(pattern(20)), local)
			},
			func() uint16 { return m.sender.post(opRead, signaled, remote(window, 8), local) },
			func() uint16 {
				return m.sender.post(opMaskedFAdd|wide, 0, remote(window, 248), operands(8, 1, 0), local)
			},
			func() uint16 { return m.sender.post(opSend, 0, inline(m.rendezvousHeader(1, 50))) },
			func() uint16 { return m.sender.post(opSendImm, 0, inline(header(eager, 1)), local) },
		}
		for range 10 {
			m.sender.block(ops[random.IntN(len(ops))]())[random.IntN(64)] ^= 1 << random.IntN(8)
			m.fabric.Settle()
		}
		assert.Equal(t, make([]byte, 512), slices.Concat(guarded[:256], guarded[512:]))
	})
}

func TestECEAgreesOnWhatBothHave(t *testing.T) {
	for _, c := range []struct {
		cfg                    mlx5sim.Config
		asked, offered, agreed uint32
	}{
		{mlx5sim.Config{}, 0xffffffff, 0x30000002, 0x30000002},
		{mlx5sim.Config{ECE: 0x30000006}, 0x20000003, 0x30000006, 0x20000002},
		{mlx5sim.Config{}, 0, 0, 0},
		{mlx5sim.Config{NoECE: true}, 0xffffffff, 0, 0},
	} {
		n := newNode(t, newFabric(), c.cfg)
		n.tap.edit = func(op uint32, in []byte) {
			if op == mlx5ifc.OpCreateQP || op == mlx5ifc.OpInit2RTRQP {
				mlx5ifc.CreateQPIn(in).ECE().Set(c.asked)
			}
		}
		e := n.newRC()
		assert.Equal(t, c.offered, n.tap.offeredECE)
		e.connectTo(e, 0, nil)
		out := make(mlx5ifc.QueryQPOut, mlx5ifc.QueryQPOutSize)
		require.NoError(t, n.tap.Query(n.tap.qp, command(mlx5ifc.OpQueryQP, 16, e.qp.Number()), out))
		assert.Equal(t, c.agreed, out.ECE().Get())
	}
}
