//go:build guest

package verbs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucs"
)

// kernelObjects counts what the kernel holds, on every device.
func kernelObjects(t *testing.T) string { return guest.Shell(t, "rdma resource show") }

func testDiscovery(t *testing.T) {
	n := openNode(t, "", ibv.PortOptions{})
	assert.Equal(t, "port 1, GID 1: 10.0.0.1, RoCE v2 on v0, pkey 0xffff, MTU 4096", n.port.String())
	attr, info := n.dev.Attr(), guest.Shell(t, "ibv_devinfo -v -d rxe0")
	for name, value := range map[string]int{
		"max_qp": attr.MaxQP, "max_qp_wr": attr.MaxWR, "max_sge": attr.MaxSGE, "max_cq": attr.MaxCQ, "max_mr": attr.MaxMR, "max_ah": attr.MaxAH,
		"max_srq_sge": attr.MaxSRQSGE, "max_qp_rd_atom": attr.MaxReadDepth, "phys_port_cnt": attr.Ports, "num_comp_vectors": attr.CompVectors,
	} {
		assert.Regexp(t, fmt.Sprintf(`\t%s:\s+%d\n`, name, value), info)
	}
	_, err := ibv.Open("mlx5_9")
	assert.ErrorIs(t, err, ibv.ErrNoDevice)
	assert.ErrorContains(t, err, "rxe0 rxe1")
	_, err = n.dev.Port(2, ibv.PortOptions{})
	assert.ErrorContains(t, err, "no port 2")
	_, err = n.dev.OpenXRCD(nil)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	_, err = n.pd.RegisterDMABuf(0, 0, 4096, ibv.LocalWrite)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	_, err = n.pd.Register(make([]byte, 1), ibv.OnDemand)
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	_, err = n.pd.RegisterImplicit(0)
	assert.ErrorContains(t, err, "rxe device or kernel has no implicit on-demand paging")
}

// The devices made here sort before the good ones.
func testBrokenDevicesAreExplained(t *testing.T) {
	t.Cleanup(func() {
		guest.Shell(t, "for d in down nodeless; do rdma link del $d; done; ip link del w0; ip netns del away")
	})
	guest.Shell(t, `ip link add w0 type veth peer name w1
		rdma link add down type rxe netdev w0
		rdma link add nodeless type rxe netdev w1
		rm /dev/infiniband/$(basename $(dirname $(grep -l nodeless /sys/class/infiniband_verbs/*/ibdev)))
		ip netns add away`)
	devices := must(ibv.Devices())(t)
	require.Len(t, devices, 4)
	assert.ErrorIs(t, devices[1].Err, fs.ErrNotExist)
	assert.Equal(t, "rxe0", openNode(t, "", ibv.PortOptions{}).dev.Name())

	down := &node{t: t, dev: must(ibv.Open("down"))(t)}
	defer func() { assert.NoError(t, down.dev.Close()) }()
	_, err := down.dev.Port(0, ibv.PortOptions{})
	assert.ErrorIs(t, err, ibv.ErrPortDown)
	assert.ErrorContains(t, err, "ip link set")

	// The only routable GID belongs to an interface in another namespace.
	guest.Shell(t, `ip link set w1 up; ip link set w0 up
		ip link add link w0 name vlan netns away type vlan id 5; ip -n away link set vlan up; ip -n away address add 10.5.0.1/24 dev vlan`)
	assert.Equal(t, uint8(1), down.awaitEvent(ibv.EventPortActive).Port)
	awaitOutput(t, "10.5.0.1", "ibv_devinfo", "-v", "-d", "down")
	gid := must(down.dev.Port(0, ibv.PortOptions{}))(t).GID
	assert.Equal(t, []any{"w0", true}, []any{gid.Netdev, gid.GID.IP().IsLinkLocalUnicast()})
}

func testLockedMemoryLimitIsExplained(t *testing.T) {
	guest.AsUser(t, 64<<10, func(t *testing.T) {
		a, b := pair(t, ibv.QPConfig{}, ibv.PortOptions{})
		checkWriteAndRead(a, b, 100)
		_, err := a.pd.Register(make([]byte, 1<<20), ibv.LocalWrite)
		limit, ok := errors.AsType[*ibv.MemlockError](err)
		require.True(t, ok, err)
		assert.Equal(t, []uint64{64 << 10, 1 << 20}, []uint64{limit.Limit, limit.Need})
		assert.NotZero(t, limit.Pinned)
		assert.ErrorContains(t, err, "ulimit -l")
	})
}

func testFailedSetupLeavesNothing(t *testing.T) {
	n, other := openNode(t, "rxe0", ibv.PortOptions{}), openNode(t, "rxe1", ibv.PortOptions{})
	before := kernelObjects(t)
	for want, cfg := range map[string]ibv.QPConfig{
		"needs a SendCQ":     {},
		"another context":    {SendCQ: other.cq},
		"send queue entries": {SendCQ: n.cq, Cap: ibv.QPCap{SendWR: n.dev.Attr().MaxWR + 1}},
		"negative":           {SendCQ: n.cq, Cap: ibv.QPCap{RecvSGE: -1}},
		"Inline:4000":        {SendCQ: n.cq, Cap: ibv.QPCap{Inline: 4000}},
		"from reset to init": {SendCQ: n.cq, Port: &ibv.Port{Port: 9}},
	} {
		_, err := n.pd.CreateQP(cfg)
		assert.ErrorContains(t, err, want)
	}
	_, err := n.dev.CreateCQ(ibv.CQConfig{Entries: n.dev.Attr().MaxCQEntries + 1})
	assert.ErrorIs(t, err, ucs.ErrInvalid)
	assert.Equal(t, before, kernelObjects(t))

	require.NoError(t, must(n.dev.CreateCQ(ibv.CQConfig{Entries: n.dev.Attr().MaxCQEntries}))(t).Close())
	assert.NoError(t, errors.Join(n.cq.Close(), n.pd.Close()), "no failed pair still counts as their user")
}

func testCloseTearsDownInOrder(t *testing.T) {
	before := kernelObjects(t)
	n := openNode(t, devices[0], ibv.PortOptions{})
	srq := must(n.pd.CreateSRQ(ibv.SRQConfig{}))(t)
	n.createQP(ibv.QPConfig{Type: ibv.UD, SRQ: srq})
	n.destOf(n)
	mr := n.alloc(10)
	assert.ErrorContains(t, n.cq.Close(), "close its queue pair first")
	assert.ErrorIs(t, n.pd.Close(), ucs.ErrBusy)
	require.NotEqual(t, before, kernelObjects(t))

	time.AfterFunc(10*time.Millisecond, func() { assert.NoError(t, n.dev.Close()) })
	_, waitErr := n.cq.Wait(deadline(t), make([]ibv.WC, 1))
	for range n.dev.Events() {
	}
	_, sendErr := n.qp.PostSend(ibv.SendWR{})
	_, recvErr := srq.PostRecv(ibv.RecvWR{})
	_, registerErr := n.pd.Register(mr.b, 0)
	_, queryErr := n.dev.QueryPort(1)
	for _, err := range []error{waitErr, sendErr, recvErr, registerErr, queryErr, n.qp.Reset(), n.cq.Arm(false)} {
		assert.ErrorIs(t, err, ucs.ErrClosed)
	}
	assert.NoError(t, errors.Join(mr.Close(), n.qp.Close(), n.dev.Close()), "closing again")
	assert.Equal(t, before, kernelObjects(t))
	assert.Regexp(t, `VmPin:\s+0 kB`, string(must(os.ReadFile("/proc/self/status"))(t)))
}

func testDrainResetAndReuse(t *testing.T) {
	for _, typ := range []ibv.QPType{ibv.RC, ibv.UC, ibv.UD} {
		a, b := pair(t, ibv.QPConfig{Type: typ, Cap: ibv.QPCap{SendWR: 7, RecvWR: 7}}, ibv.PortOptions{})
		dest, dst := a.destOf(b), b.alloc(64)
		for round := range 3 {
			// Full queues leave Drain no room for its markers. RC's sends are stuck,
			// since the peer has no receives.
			var want, got []uint64
			for id := range uint64(7) {
				must(a.qp.PostRecv(ibv.RecvWR{ID: id}))(t)
				must(a.qp.PostSend(ibv.SendWR{ID: 100 + id, Flags: ibv.Signaled, To: ibv.Dest{AH: dest.AH, QPN: 0xfffff0}}))(t)
				want = append(want, id, 100+id)
			}
			require.NoError(t, a.qp.Drain(deadline(t), func(wc ibv.WC) { got = append(got, wc.ID) }))
			assert.ElementsMatch(t, want, got, typ)
			assert.Equal(t, ibv.StateError, must(a.qp.Query())(t).State)

			old := a.qp.Address()
			require.NoError(t, errors.Join(a.qp.Reset(), b.qp.Reset()))
			assert.NotEqual(t, old, a.qp.Address())
			if typ != ibv.UD {
				connect(t, a.qp, b.qp)
			}
			b.postRecv(0, dst)
			text := fmt.Sprint("round ", round)
			a.do(ibv.SendWR{To: dest, Inline: []byte(text)})
			assert.Contains(t, string(dst.b[:b.success().Len]), text)
		}
	}
}

func testRNRDelayOfLivePair(t *testing.T) {
	a, b := pair(t, ibv.QPConfig{}, ibv.PortOptions{RNRRetries: 2})
	require.NoError(t, b.qp.SetRNRDelay(80*time.Millisecond))
	assert.Equal(t, 81920*time.Microsecond, must(b.qp.Query())(t).Path.RNRTimer.Duration())
	start := time.Now()
	assert.Equal(t, ibv.StatusRNRRetryExceeded, a.try(ibv.SendWR{}).Status)
	assert.Greater(t, time.Since(start), 80*time.Millisecond)
}

var impatient = ibv.PortOptions{AckTimeout: 60 * time.Millisecond}

func testKilledPeerWakesSleeper(t *testing.T) {
	meet := func(t *testing.T, device string, link *guest.Link) *node {
		n := openNode(t, device, impatient)
		link.Send(n.createQP(ibv.QPConfig{}).Address().Bytes())
		require.NoError(t, n.qp.Connect(must(ibv.ParseQPAddress(link.Receive()))(t)))
		return n
	}
	peer, link := guest.Spawn(t, func(t *testing.T, link *guest.Link) {
		meet(t, "rxe1", link)
		link.Send(nil)
		link.Receive()
	})
	n := meet(t, "rxe0", link)
	link.Receive()
	checkSleeperLearnsOfFailure(n, func() { assert.NoError(t, peer.Process.Kill()) })
}

func testCutWireWakesSleeper(t *testing.T) {
	a, _ := pair(t, ibv.QPConfig{}, impatient)
	checkSleeperLearnsOfFailure(a, wireCutter(t))
}

// wireCutter returns a function that drops what rxe0 sends to rxe1, until the test ends.
func wireCutter(t *testing.T) func() {
	t.Cleanup(func() { guest.Shell(t, "ip rule del pref 5") })
	return func() { guest.Shell(t, "ip rule add pref 5 iif v1 blackhole") }
}

func checkSleeperLearnsOfFailure(n *node, fail func()) {
	// The peer has posted no receive, so the send holds up the read behind it.
	n.postRecv(3, n.alloc(8))
	must(n.qp.PostSend(ibv.SendWR{ID: 1}, ibv.SendWR{ID: 2, Op: ibv.OpRead}))(n.t)
	failed := make(chan struct{})
	time.AfterFunc(50*time.Millisecond, func() { defer close(failed); fail() })
	got := map[uint64]ibv.Status{}
	for range 3 {
		wc := n.next()
		got[wc.ID] = wc.Status
	}
	<-failed
	assert.Equal(n.t, map[uint64]ibv.Status{1: ibv.StatusRetryExceeded, 2: ibv.StatusFlushed, 3: ibv.StatusFlushed}, got)
	require.NoError(n.t, n.qp.Drain(deadline(n.t), func(wc ibv.WC) { n.t.Errorf("a second completion: %+v", wc) }))
}
