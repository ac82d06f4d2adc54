//go:build guest

package verbs

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucs"
)

func TestConnectX(t *testing.T) {
	migrated := func(t *testing.T, stats mlx5sim.Stats) {
		assert.Equal(t, uint64(2), stats.Migrations, "one at each end")
	}
	machine := guest.Machine{Commands: []string{"./examples/pingpong"}}
	machine.WithModels(guest.Model{Check: migrated}, guest.Model{Config: mlx5sim.Config{RoCE: true}}).Run(t, func(t *testing.T) {
		for i, link := range []string{"InfiniBand", "RoCE"} {
			devices[0], devices[1] = fmt.Sprint("mlx5_", i), fmt.Sprint("mlx5_", i)
			t.Run(link, func(t *testing.T) {
				group(t, "ibv", anyDriverTests...)
				group(t, "pingpong", pingpongTests...)
				group(t, "mlx5", testLargestRequestsWrapTheRings, testClosedPairsLoseNoCompletion, testXRC, testXSRQPingpong, testMigration)
				group(t, "uct", testNoConnectionOfACardWaitsForAResend, testAClosedKeyStaysClosed)
			})
		}
		group(t, "memory", cardMemoryTests...)
	})
}

func testLargestRequestsWrapTheRings(t *testing.T) {
	a, b := pair(t, ibv.QPConfig{Cap: ibv.QPCap{SendWR: 3, RecvWR: 3, Inline: 280, RecvSGE: 3}}, ibv.PortOptions{})
	granted := a.qp.Cap()
	require.Equal(t, ibv.QPCap{SendWR: 3, RecvWR: 4, SendSGE: 18, RecvSGE: 4, Inline: 284}, granted)
	dst, sends := b.alloc(granted.Inline), make([]ibv.SendWR, granted.SendWR+1)
	for round := range 20 {
		src := a.register(pattern(granted.Inline, byte(round)))
		gather := make([]ibv.SGE, granted.SendSGE)
		for i := range gather {
			gather[i] = src.SGE(src.b[i : i+1])
		}
		sends[0] = ibv.SendWR{Op: ibv.OpWrite, Inline: src.b[:len(src.b)-round], Remote: dst.Remote(0)}
		sends[1] = ibv.SendWR{Op: ibv.OpWrite, SGL: gather, Remote: dst.Remote(100)}
		sends[2] = ibv.SendWR{Op: ibv.OpRead, SGL: a.alloc(1).sgl(), Remote: dst.Remote(0), ID: uint64(round), Flags: ibv.Signaled}
		n, err := a.qp.PostSend(sends...)
		require.Equal(t, []any{granted.SendWR, ucs.ErrNoResource}, []any{n, err})
		require.Equal(t, uint64(round), a.success().ID)
		want := bytes.Clone(sends[0].Inline)
		copy(want[100:], src.b[:len(gather)])
		require.Equal(t, want, dst.b[:len(want)])
	}
	_, err := a.pd.CreateQP(ibv.QPConfig{SendCQ: a.cq, Cap: ibv.QPCap{Inline: 4000}})
	assert.Equal(t, 972, must(limitOf(err))(t))
}

func limitOf(err error) (int, error) {
	if limit, ok := errors.AsType[*ucs.LimitError](err); ok {
		return limit.Limit, nil
	}
	return 0, fmt.Errorf("not a limit: %w", err)
}

// Each new pair takes over the index by which completions named the last one.
func testClosedPairsLoseNoCompletion(t *testing.T) {
	a, b := openNode(t, devices[0], ibv.PortOptions{}), openNode(t, devices[1], ibv.PortOptions{})
	srq := must(b.pd.CreateSRQ(ibv.SRQConfig{MaxWR: 1}))(t)
	dst, numbers := b.alloc(5), []uint32{}
	for i := range dst.b {
		must(srq.PostRecv(ibv.RecvWR{ID: uint64(i), SGL: []ibv.SGE{dst.SGE(dst.b[i : i+1])}}))(t)
		connect(t, a.createQP(ibv.QPConfig{}), b.createQP(ibv.QPConfig{SRQ: srq}))
		a.do(ibv.SendWR{Inline: []byte{byte('a' + i)}})
		numbers = append(numbers, b.qp.Num())
		require.NoError(t, b.qp.Close())
	}
	for i, number := range numbers {
		wc := b.success()
		assert.Equal(t, []any{uint64(i), number}, []any{wc.ID, wc.QPN})
	}
	assert.Equal(t, "abcde", string(dst.b))
}

// xrcNode has one shared queue in an XRC domain.
type xrcNode struct {
	*node
	xrcd *ibv.XRCD
	srq  *ibv.SRQ
}

func openXRC(t *testing.T, device string, domain *os.File) xrcNode {
	n := xrcNode{node: openNode(t, device, ibv.PortOptions{MTU: ibv.MTU1024})}
	n.xrcd = must(n.dev.OpenXRCD(domain))(t)
	n.srq = must(n.pd.CreateSRQ(ibv.SRQConfig{XRCD: n.xrcd, CQ: n.cq}))(t)
	return n
}

func (n xrcNode) createReceiver() *ibv.QP {
	return must(n.pd.CreateQP(ibv.QPConfig{Type: ibv.XRCRecv, Port: n.port, XRCD: n.xrcd}))(n.t)
}

func testXRC(t *testing.T) {
	domain := must(os.Create(filepath.Join(t.TempDir(), "domain")))(t)
	defer func() { assert.NoError(t, domain.Close()) }()
	sender, first, second := openNode(t, devices[0], ibv.PortOptions{}), openXRC(t, devices[1], domain), openXRC(t, devices[1], domain)
	receiver := first.createReceiver()
	connect(t, sender.createQP(ibv.QPConfig{Type: ibv.XRCSend}), receiver)

	deliver := func(to xrcNode, seed byte) {
		src, dst := sender.register(pattern(3000, seed)), to.alloc(3000)
		must(to.srq.PostRecv(ibv.RecvWR{ID: uint64(seed), SGL: dst.sgl()}))(t)
		sender.do(ibv.SendWR{SRQNum: to.srq.Num(), SGL: src.sgl()})
		wc := to.success()
		assert.Equal(t, []any{uint64(seed), receiver.Num()}, []any{wc.ID, wc.QPN})
		assert.Equal(t, src.b, dst.b)

		// The queue's protection domain is also that of remote access.
		old := sender.alloc(8)
		sender.do(ibv.SendWR{Op: ibv.OpFetchAdd, Operand: 1, SRQNum: to.srq.Num(), SGL: old.sgl(), Remote: dst.Remote(0)})
		assert.Equal(t, src.b[:8], old.b)
		assert.Equal(t, binary.NativeEndian.Uint64(src.b)+1, binary.NativeEndian.Uint64(dst.b))
	}
	deliver(first, 1)
	deliver(second, 2)

	must(second.xrcd.OpenQP(receiver.Num()))(t)
	require.NoError(t, first.dev.Close())
	deliver(second, 3)

	stranger := openXRC(t, devices[1], nil)
	must(stranger.srq.PostRecv(ibv.RecvWR{}))(t)
	assert.Equal(t, ibv.StatusRemoteInvalid, sender.try(ibv.SendWR{SRQNum: stranger.srq.Num()}).Status)
}

// ibv_xsrq_pingpong's server speaks first, and both ends send what they last
// received.
func testXSRQPingpong(t *testing.T) {
	const size = 4096
	for _, client := range []bool{true, false} {
		n := openXRC(t, devices[0], nil)
		inbox := n.alloc(size)
		must(n.srq.PostRecv(ibv.RecvWR{SGL: inbox.sgl()}))(t)
		peer, conn := startXSRQPingpong(t, n.node, client)
		remoteSRQ := n.meetXSRQPingpong(conn)

		want := make([]byte, size)
		send := func(round int) {
			want = pattern(size, byte(round))
			must(n.qp.PostSend(ibv.SendWR{SRQNum: remoteSRQ, SGL: n.register(want).sgl(), Flags: ibv.Signaled}))(t)
		}
		if !client {
			send(rounds)
		}
		for received, acked := 0, 0; received < rounds || acked < rounds; {
			if n.success().Op != ibv.OpRecv {
				acked++
				continue
			}
			require.True(t, bytes.Equal(want, inbox.b), "message %d", received)
			must(n.srq.PostRecv(ibv.RecvWR{SGL: inbox.sgl()}))(t)
			received++
			if client || received < rounds {
				send(received)
			}
		}
		end := []byte("END\x00")
		must(conn.Write(end))(t)
		must(io.ReadFull(conn, end))(t)
		assert.NoError(t, conn.Close())
		assert.Contains(t, peer.Succeed(), "success")
	}
}

func startXSRQPingpong(t *testing.T, n *node, weAreClient bool) (*guest.Process, net.Conn) {
	args := []string{"-d", devices[1], "-e", "-n", fmt.Sprint(rounds)}
	if n.port.GID.Type != ibv.GIDInfiniBand {
		args = append(args, "-g", fmt.Sprint(n.port.GID.Index))
	}
	if weAreClient {
		server := guest.Start(t, "ibv_xsrq_pingpong", args...)
		awaitOutput(t, ":"+pingpongPort, "ss", "-ltn")
		return server, must(net.Dial("tcp", "127.0.0.1:"+pingpongPort))(t)
	}
	l := must(net.Listen("tcp", "127.0.0.1:"+pingpongPort))(t)
	defer func() { assert.NoError(t, l.Close()) }()
	client := guest.Start(t, "ibv_xsrq_pingpong", append(args, "127.0.0.1")...)
	return client, must(l.Accept())(t)
}

// meetXSRQPingpong connects a pair each way, and returns the peer's queue.
func (n xrcNode) meetXSRQPingpong(conn net.Conn) (remoteSRQ uint32) {
	t, receiver, sender := n.t, n.createReceiver(), n.createQP(ibv.QPConfig{Type: ibv.XRCSend})
	ours := sender.Address()
	if ours.Port.Type == ibv.GIDInfiniBand {
		ours.Port.GID = [16]byte{} // or the peer would add a GRH
	}
	record := fmt.Appendf(nil, "%04x:%06x:%06x:%06x:%06x:%x\x00", ours.Port.LID, receiver.Num(), ours.QPN, ours.PSN, n.srq.Num(), ours.Port.GID[:])
	must(conn.Write(record))(t)
	must(io.ReadFull(conn, record))(t)

	theirReceiver, theirSender := sender.Address(), sender.Address()
	must(fmt.Sscanf(string(record), "%x:%x:%x:%x:%x", &theirSender.Port.LID, &theirReceiver.QPN, &theirSender.QPN, &theirSender.PSN, &remoteSRQ))(t)
	if ours.Port.Type != ibv.GIDInfiniBand {
		must(hex.Decode(theirSender.Port.GID[:], record[33:65]))(t)
	}
	theirReceiver.Port = theirSender.Port
	require.NoError(t, errors.Join(receiver.Connect(theirSender), sender.Connect(theirReceiver)))
	return remoteSRQ
}

func testMigration(t *testing.T) {
	a, b := pair(t, ibv.QPConfig{}, ibv.PortOptions{})
	alternate := must(a.port.PathTo(b.port.Address))(t)
	alternate.SL = 5
	if a.port.GID.Type != ibv.GIDInfiniBand {
		assert.ErrorIs(t, a.qp.SetAlternatePath(alternate), errors.ErrUnsupported)
		return
	}
	require.NoError(t, errors.Join(a.qp.SetAlternatePath(alternate), b.qp.SetAlternatePath(alternate)))
	checkWriteAndRead(a, b, 100)
	attr := must(a.qp.Query())(t)
	require.Equal(t, []any{ibv.Armed, uint8(0), uint8(5)}, []any{attr.Migration, attr.Path.SL, attr.Alternate.SL})

	// These wait for their receives, so they are in flight during the move.
	const messages = 8
	src, dst := a.register(pattern(messages*2000, 1)), b.alloc(messages*2000)
	for i := range messages {
		must(a.qp.PostSend(ibv.SendWR{Flags: ibv.Signaled, SGL: []ibv.SGE{src.SGE(src.b[i*2000:][:2000])}}))(t)
	}
	require.NoError(t, a.qp.Migrate())
	for i := range messages {
		must(b.qp.PostRecv(ibv.RecvWR{SGL: []ibv.SGE{dst.SGE(dst.b[i*2000:][:2000])}}))(t)
		a.success()
		b.success()
	}
	assert.Equal(t, src.b, dst.b)
	assert.Same(t, b.qp, b.awaitEvent(ibv.EventPathMigrated).QP)
	for _, n := range []*node{a, b} {
		attr := must(n.qp.Query())(t)
		assert.Equal(t, []any{ibv.Migrated, uint8(5)}, []any{attr.Migration, attr.Path.SL})
	}
	checkWriteAndRead(b, a, 5000)
}
