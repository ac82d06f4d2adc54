package ucx_test

import (
	"bytes"
	"cmp"
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"net"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/ucx"
)

// A pair is a worker of ours and a UCX peer.
type pair struct {
	*peer
	ctx        context.Context
	worker     *ucx.Worker
	conn       *ucx.Conn
	actives    chan active
	mode       int // the peer's error handling mode
	ip, peerIP string
	listener   *ucx.Listener
	port       string // the peer's
}

type active struct {
	conn         *ucx.Conn
	header, data []byte
}

const (
	activeID             = 1
	replyFlag, eagerFlag = 1, 2
)

func newPair(tb testing.TB, p *peer, config ucx.Config) *pair {
	s := &pair{peer: p, ctx: patience(tb), actives: make(chan active, 4), ip: "127.0.0.1", peerIP: "127.0.0.1"}
	if config.PeerErrorMode {
		s.mode = 1
	}
	if config.Interfaces == nil {
		config.Interfaces = []string{"lo"}
	}
	config.NoRDMA = len(config.Cards) == 0
	config.MaxActive = cmp.Or(config.MaxActive, 64<<20)
	config.Handlers = map[uint16]ucx.Handler{activeID: func(c *ucx.Conn, header, data []byte) {
		s.actives <- active{c, bytes.Clone(header), bytes.Clone(data)}
	}}
	var err error
	s.worker, err = ucx.NewWorker(config)
	require.NoError(tb, err)
	tb.Cleanup(func() { assert.NoError(tb, s.worker.Close()) })
	return s
}

func (s *pair) address() string {
	address, err := s.worker.Address()
	require.NoError(s.tb, err)
	return hex.EncodeToString(address)
}

func (s *pair) connect() (err error) {
	s.conn, err = s.worker.Connect(s.ctx, unhex(s.tb, s.do("address")))
	return err
}

func (s *pair) peerListens() string {
	if s.port == "" {
		s.port = s.do("listen", s.peerIP, 0)
	}
	return net.JoinHostPort(s.peerIP, s.port)
}

// ways are the ways to make a connection that has an endpoint at both ends.
var ways = map[string]func(*pair){
	"we connect first": func(s *pair) {
		require.NoError(s.tb, s.connect())
		s.do("connect", s.address(), s.mode)
	},
	"it connects first": func(s *pair) {
		s.do("connect", s.address(), s.mode)
		s.do("active-send", activeID, 0, 0, 0, replyFlag) // which makes it send its request
		first := s.nextActive().conn
		require.NoError(s.tb, s.connect())
		require.Same(s.tb, first, s.conn)
	},
	"both connect at once": func(s *pair) {
		address := unhex(s.tb, s.do("address"))
		s.begin("connect", s.address(), s.mode)
		var err error
		s.conn, err = s.worker.Connect(s.ctx, address)
		require.NoError(s.tb, err)
		s.end()
	},
	"we dial": func(s *pair) {
		address := s.peerListens()
		s.begin("accept")
		var err error
		s.conn, err = s.worker.Dial(s.ctx, address)
		require.NoError(s.tb, err)
		s.end()
	},
	"it dials": func(s *pair) {
		var err error
		if s.listener == nil {
			s.listener, err = s.worker.Listen(s.ip + ":0")
			require.NoError(s.tb, err)
		}
		s.do("dial", s.ip, s.listener.Addr().(*net.TCPAddr).Port, s.mode)
		s.conn, err = s.listener.AcceptConn(s.ctx)
		require.NoError(s.tb, err)
	},
}

func (s *pair) nextActive() active {
	select {
	case a := <-s.actives:
		return a
	case <-s.ctx.Done():
		require.FailNow(s.tb, "no active message came")
		return active{}
	}
}

// exchangeMessages sends checked data of one size each way, by each kind of message.
func (s *pair) exchangeMessages(size int) {
	tb, seed := s.tb, uint64(size)+7
	want, got := pattern(size, seed), make([]byte, size)
	for sync, send := range []func(context.Context, uint64, []byte) error{s.conn.Send, s.conn.SendSync} {
		tag := 0xfedc_0000_0000_0000 + seed
		s.begin("tag-recv", tag, size, seed, size)
		require.NoError(tb, send(s.ctx, tag, want))
		s.end()

		s.begin("tag-send", tag, size, seed, sync)
		clear(got)
		received, err := s.worker.Recv(s.ctx, tag, ucx.ExactTag, got)
		require.NoError(tb, err)
		require.Equal(tb, ucx.Received{Tag: tag, Len: size}, received)
		requireSame(tb, want, got)
		s.end()
	}

	header := pattern(size%400, seed+1)
	s.begin("active-recv", len(header), size, seed, activeID)
	require.NoError(tb, s.conn.SendRequest(s.ctx, activeID, header, want))
	reply := s.nextActive()
	require.Same(tb, s.conn, reply.conn)
	requireSame(tb, header, reply.header)
	requireSame(tb, want, reply.data)
	s.end()
	if size <= 8<<20 {
		s.do("active-send", activeID, len(header), size, seed, eagerFlag)
		eager := s.nextActive()
		requireSame(tb, header, eager.header)
		requireSame(tb, want, eager.data)
	}

	s.begin("stream-recv", size, seed)
	_, err := s.conn.Write(want)
	require.NoError(tb, err)
	s.end()
	s.begin("stream-send", size, seed)
	clear(got)
	_, err = io.ReadFull(s.conn, got)
	require.NoError(tb, err)
	requireSame(tb, want, got)
	s.end()
}

// share gives each side size bytes of the other's memory.
func (s *pair) share(size int) (*ucx.Memory, *ucx.Remote) {
	memory, err := s.worker.Register(make([]byte, size), ucx.RemoteAll)
	require.NoError(s.tb, err)
	s.do("open", memory.Address(), hex.EncodeToString(memory.Key()))
	text, key, _ := strings.Cut(s.do("map", size), " ")
	address, err := strconv.ParseUint(text, 10, 64)
	require.NoError(s.tb, err)
	remote, err := s.conn.Open(address, size, unhex(s.tb, key))
	require.NoError(s.tb, err)
	return memory, remote
}

const oddOffset = 3

// exchangeMemory has each side put checked data, and get it back.
func (s *pair) exchangeMemory(memory *ucx.Memory, remote *ucx.Remote, size int) {
	tb, seed := s.tb, uint64(size)+9
	want, got := pattern(size, seed), make([]byte, size)
	require.NoError(tb, remote.Put(s.ctx, want, oddOffset))
	require.NoError(tb, s.conn.Flush(s.ctx))
	s.do("check", oddOffset, size, seed)
	require.NoError(tb, remote.Get(s.ctx, got, oddOffset))
	requireSame(tb, want, got)

	s.do("put", oddOffset, size, seed)
	requireSame(tb, want, memory.Bytes()[oddOffset:][:size])
	s.do("get", oddOffset, size, seed)
}

// exchangeAtomics has each side apply every operation, at both widths.
func (s *pair) exchangeAtomics(memory *ucx.Memory, remote *ucx.Remote, peerToo bool) {
	steps := []struct {
		name                  string
		op                    uct.AtomicOp
		value, compare, after uint64
	}{
		{"swap", uct.AtomicSwap, 0xf0f0_0000_ffff_fff0, 0, 0xf0f0_0000_ffff_fff0},
		{"add", uct.AtomicAdd, 0x21, 0, 0xf0f0_0001_0000_0011},
		{"or", uct.AtomicOr, 0x0f00_0000_0000_0f01, 0, 0xfff0_0001_0000_0f11},
		{"and", uct.AtomicAnd, 0x0ff0_0001_0000_0ff0, 0, 0x0ff0_0001_0000_0f10},
		{"xor", uct.AtomicXor, 0xff, 0, 0x0ff0_0001_0000_0fef},
		{"cswap", uct.AtomicCompareSwap, 5, 1, 0x0ff0_0001_0000_0fef},
		{"cswap", uct.AtomicCompareSwap, 0x7000_0000_0000_0005, 0x0ff0_0001_0000_0fef, 0x7000_0000_0000_0005},
		{"swap", uct.AtomicSwap, 0, 0, 0},
	}
	for _, width := range []uint8{4, 8} {
		require.NoError(s.tb, remote.Put(s.ctx, make([]byte, 16), 0))
		clear(memory.Bytes()[:16])
		mask, before := ^uint64(0)>>(64-8*width), uint64(0)
		for _, step := range steps {
			old, err := remote.Atomic(s.ctx, uct.Atomic{Op: step.op, Size: width, Value: step.value, Compare: step.compare}, 8)
			require.NoError(s.tb, err)
			require.Equal(s.tb, before, old, "our %s%d", step.name, 8*width)
			if peerToo {
				require.Equal(s.tb, fmt.Sprint(before), s.do("atomic", step.name, width, 8, step.value, step.compare, 1), "its %s%d", step.name, 8*width)
			}
			before = step.after & mask
		}
		if peerToo {
			s.do("atomic", "add", width, 8, 0x0102, 0, 0)
			require.Equal(s.tb, []byte{0, 2, 1, 0, 0, 0, 0, 0, 0}, memory.Bytes()[7:16])
		}
	}
}

func (s *pair) exchangeAll(sizes ...int) {
	memory, remote := s.share(sizes[len(sizes)-1] + 16)
	for _, size := range sizes {
		s.exchangeMessages(size)
		s.exchangeMemory(memory, remote, size)
	}
	require.NoError(s.tb, memory.Close())
}
