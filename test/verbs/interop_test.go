//go:build guest

package verbs

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/test/guest"
)

var (
	pingpongTests = []func(*testing.T){testPingpong, testExample} // these suit any driver
	rpingTests    = []func(*testing.T){testRpingClient, testRpingServer}
)

const (
	pingpongPort = "18515"
	rounds       = 48
)

// pingpong is one of rdma-core's ibv_*_pingpong programs. They send from the
// buffer that they receive into, so each message is an echo.
type pingpong struct {
	program string
	typ     ibv.QPType
	size    int
	pairs   int  // more than one share a receive queue
	records int  // how many addresses it exchanges
	fill    byte // its buffer's first contents
}

func testPingpong(t *testing.T) {
	for _, p := range []pingpong{
		{"ibv_rc_pingpong", ibv.RC, 9000, 1, 1, 0x7b},
		{"ibv_uc_pingpong", ibv.UC, 9000, 1, 1, 0x7b},
		{"ibv_ud_pingpong", ibv.UD, 1024, 1, 1, 0x7b},
		{"ibv_srq_pingpong", ibv.RC, 9000, 4, 256, 0},
	} {
		t.Run(p.program+"/GoClient", func(t *testing.T) {
			server := p.start(t)
			awaitOutput(t, ":"+pingpongPort, "ss", "-ltn")
			p.play(t, must(net.Dial("tcp", "127.0.0.1:"+pingpongPort))(t), true)
			checkPingpongOutput(t, server)
		})
		t.Run(p.program+"/GoServer", func(t *testing.T) {
			l := must(net.Listen("tcp", "127.0.0.1:"+pingpongPort))(t)
			defer func() { assert.NoError(t, l.Close()) }()
			client := p.start(t, "127.0.0.1")
			p.play(t, must(l.Accept())(t), false)
			checkPingpongOutput(t, client)
		})
	}
}

func (p pingpong) start(t *testing.T, args ...string) *guest.Process {
	if p.pairs > 1 {
		args = append(args, "-q", strconv.Itoa(p.pairs))
	} else {
		args = append(args, "-e") // sleep: spinning would starve the kernel's side
	}
	return guest.Start(t, p.program, append(append(args, "-s", strconv.Itoa(p.size)), pingpongArgs(t)...)...)
}

// pingpongArgs puts one of rdma-core's programs on the second device.
func pingpongArgs(t *testing.T) []string {
	args := []string{"-d", devices[1], "-c", "-n", strconv.Itoa(rounds)}
	if gid := openNode(t, devices[1], ibv.PortOptions{}).port.GID; gid.Type != ibv.GIDInfiniBand {
		args = append(args, "-g", fmt.Sprint(gid.Index))
	}
	return args
}

func checkPingpongOutput(t *testing.T, p *guest.Process) {
	out := p.Succeed()
	assert.Contains(t, out, fmt.Sprint(rounds, " iters"))
	assert.NotContains(t, out, "invalid data")
}

// checkable zeroes the bytes that the programs' -c option looks at.
func checkable(b []byte) []byte {
	for i := 0; i < len(b); i += 4096 {
		b[i] = 0
	}
	return b
}

// player is this side of a game.
type player struct {
	pingpong
	*node
	qps      []*ibv.QP
	postRecv func(...ibv.RecvWR) (int, error)
	dest     ibv.Dest
}

func (p pingpong) play(t *testing.T, conn net.Conn, client bool) {
	const qkey = 0x11111111
	g := &player{pingpong: p, node: openNode(t, devices[0], ibv.PortOptions{}), dest: ibv.Dest{QKey: qkey}}
	cfg := ibv.QPConfig{Type: p.typ, QKey: qkey, SignalAll: true}
	if p.pairs > 1 {
		cfg.SRQ = must(g.pd.CreateSRQ(ibv.SRQConfig{}))(t)
	}
	for range p.pairs {
		g.qps = append(g.qps, g.createQP(cfg))
	}
	g.postRecv = g.qp.PostRecv
	if cfg.SRQ != nil {
		g.postRecv = cfg.SRQ.PostRecv
	}
	inbox := make([]buffer, rounds+p.pairs)
	for i := range inbox {
		inbox[i] = g.register(bytes.Repeat([]byte{0xee}, ibv.GRHLen+p.size))
		must(g.postRecv(ibv.RecvWR{ID: uint64(i), SGL: inbox[i].sgl()}))(t)
	}
	g.exchange(conn, client)
	g.volley(inbox, client)
}

func (g *player) exchange(conn net.Conn, client bool) {
	t := g.t
	defer func() { assert.NoError(t, conn.Close()) }()
	var mine []byte
	for i := range g.records {
		a := g.qps[i%g.pairs].Address()
		if a.Port.Type == ibv.GIDInfiniBand {
			a.Port.GID = ibv.GID{}
		}
		mine = fmt.Appendf(mine, "%04x:%06x:%06x:%x\x00", a.Port.LID, a.QPN, a.PSN, a.Port.GID[:])
	}
	if client {
		must(conn.Write(mine))(t)
	}
	theirs := make([]byte, len(mine))
	must(io.ReadFull(conn, theirs))(t)
	for i, qp := range g.qps {
		record := theirs[i*len(mine)/g.records:]
		remote := qp.Address()
		must(fmt.Sscanf(string(record[:18]), "%x:%x:%x", &remote.Port.LID, &remote.QPN, &remote.PSN))(t)
		must(hex.Decode(remote.Port.GID[:], record[19:51]))(t)
		remote.Port.MTU, remote.Port.ReadDepth = ibv.MTU1024, 1
		if g.typ == ibv.UD {
			g.dest.AH, g.dest.QPN = must(g.pd.CreateAH(must(g.port.PathTo(remote.Port))(t)))(t), remote.QPN
		} else {
			require.NoError(t, qp.Connect(remote))
		}
	}
	if done := []byte("done\x00"); client {
		must(conn.Write(done))(t)
	} else {
		must(conn.Write(mine))(t)
		must(io.ReadFull(conn, done))(t)
	}
}

func (g *player) volley(inbox []buffer, client bool) {
	want := checkable(bytes.Repeat([]byte{g.fill}, g.size))
	sent, acked, received := 0, 0, 0
	send := func(qp *ibv.QP) {
		// With several pairs in play, the peer's one buffer is an echo only if all
		// messages are alike.
		if g.pairs == 1 || client && sent == 0 {
			want = checkable(pattern(g.size, byte(sent)))
		}
		must(qp.PostSend(ibv.SendWR{To: g.dest, SGL: g.register(want).sgl()}))(g.t)
		sent++
	}
	if client {
		for _, qp := range g.qps {
			send(qp)
		}
	}
	for received < rounds || acked < rounds {
		wc := g.success()
		if wc.Op != ibv.OpRecv {
			acked++
			continue
		}
		received++
		got := inbox[wc.ID].b[:wc.Len]
		if g.typ == ibv.UD {
			got = got[ibv.GRHLen:]
		}
		require.True(g.t, bytes.Equal(want, got), "message %d", received)
		for _, qp := range g.qps {
			if qp.Num() == wc.QPN && sent < rounds {
				send(qp)
			}
		}
	}
}

func testExample(t *testing.T) {
	n := strconv.Itoa(rounds)
	goSide := []string{"pingpong", "-d", devices[0], "-n", n}
	cSide := append([]string{"ibv_rc_pingpong", "-e"}, pingpongArgs(t)...)
	for _, ends := range [][2][]string{{goSide, cSide}, {cSide, goSide}} {
		server := guest.Start(t, ends[0][0], ends[0][1:]...)
		awaitOutput(t, ":"+pingpongPort, "ss", "-ltn")
		out := guest.Start(t, ends[1][0], append(ends[1][1:], "127.0.0.1")...).Succeed() + server.Succeed()
		assert.Contains(t, out, n+" round trips")
		assert.Contains(t, out, n+" iters")
		assert.NotContains(t, out, "invalid data")
	}
}

// In each round of rping, the client advertises a buffer for the server to read,
// and then one for it to write the same text to. The server answers each.
const (
	rpingSize   = 3000
	rpingRounds = 5
	rpingPort   = "7174"
)

func startRping(t *testing.T, args ...string) *guest.Process {
	return guest.Start(t, "rping", append(args, "-p", rpingPort, "-V", "-v", "-C", strconv.Itoa(rpingRounds), "-S", strconv.Itoa(rpingSize))...)
}

type rpingAdvert struct {
	Addr      uint64
	Key, Size uint32
}

// sendAndReceive sends an advert, and waits for its completion and an answer.
func sendAndReceive(n *node, advert rpingAdvert, inbox buffer) {
	n.postRecv(0, inbox)
	must(n.qp.PostSend(ibv.SendWR{Flags: ibv.Signaled, Inline: must(binary.Append(nil, binary.BigEndian, advert))(n.t)}))(n.t)
	n.success()
	n.success()
}

func testRpingClient(t *testing.T) {
	server := startRping(t, "-s", "-a", "10.0.0.1")
	awaitOutput(t, "LISTEN", "rdma", "resource", "show", "cm_id")
	n := resolve(t, "10.0.0.1:"+rpingPort, from("10.0.0.2"))
	must(n.conn.Connect(deadline(t), nil))(t)
	inbox := n.alloc(16)
	text := func(round int) string { return hex.EncodeToString(pattern(rpingSize/2, byte(round)))[1:] }
	for round := range rpingRounds {
		source, sink := n.register([]byte(text(round)+"\x00")), n.alloc(rpingSize)
		for _, b := range []buffer{source, sink} {
			sendAndReceive(n.node, rpingAdvert{b.Addr(), b.Remote(0).Key, rpingSize}, inbox)
		}
		require.Equal(t, source.b, sink.b)
	}
	require.NoError(t, n.conn.Disconnect(deadline(t)))
	assert.Contains(t, server.Succeed(), "server ping data: "+text(0))
}

func testRpingServer(t *testing.T) {
	l := listen(t, "10.0.0.1:"+rpingPort)
	client := startRping(t, "-c", "-a", "10.0.0.1", "-I", "10.0.0.2")
	n := equip(t, must(l.Next(deadline(t)))(t))
	inbox, text := n.alloc(16), n.alloc(rpingSize)
	n.postRecv(0, inbox)
	require.NoError(t, n.conn.Accept(deadline(t), nil))
	assert.Equal(t, uint8(1), must(n.qp.Query())(t).Path.ReadDepth, "the smaller of the two")
	for round := range rpingRounds {
		for _, op := range []ibv.Opcode{ibv.OpRead, ibv.OpWrite} {
			n.success()
			var advert rpingAdvert
			must(binary.Decode(inbox.b, binary.BigEndian, &advert))(t)
			n.postRecv(0, inbox)
			n.do(ibv.SendWR{Op: op, SGL: text.sgl(), Remote: ibv.Remote{Addr: advert.Addr, Key: advert.Key}})
			must(n.qp.PostSend(ibv.SendWR{Inline: inbox.b}))(t)
		}
		assert.Contains(t, string(text.b), fmt.Sprintf("rdma-ping-%d: ", round))
	}
	awaitDone(t, n.conn)
	assert.Contains(t, client.Succeed(), fmt.Sprintf("ping data: rdma-ping-%d: ", rpingRounds-1))
}
