package ucx

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

func TestAPeerReachesOnlyWhatWasRegistered(t *testing.T) {
	t.Parallel()
	w := newWorker(t, Config{})
	bystander := connect(t, newWorker(t, Config{}), w)
	all := random(300, 1)
	want := bytes.Clone(all)
	register := func(b []byte, access Access) uint64 {
		m, err := w.Register(b, access)
		require.NoError(t, err)
		require.NotEqual(t, mem.Addr(b)>>21, m.Address()>>21)
		return m.Address()
	}
	open, readable, writable := register(all[104:200], RemoteAll), register(all[:96], RemoteRead), register(all[200:], RemoteWrite)
	closed, err := w.Register(all, RemoteAll)
	require.NoError(t, err)
	require.NoError(t, closed.Close())

	data := make([]byte, 8)
	for name, f := range map[string]wire.Frame{
		"a true address":    {ID: wire.TCPPut, Address: mem.Addr(all[104:]), Size: 8, Data: data},
		"before the start":  {ID: wire.TCPPut, Address: open - 1, Size: 8, Data: data},
		"past the end":      {ID: wire.Put, Address: open + 89, Data: data},
		"a size that wraps": {ID: wire.Get, Address: open + 8, Size: ^uint64(0)},
		"closed":            {ID: wire.Get, Address: closed.Address(), Size: 8},
		"not writable":      {ID: wire.TCPPut, Address: readable, Size: 8, Data: data},
		"not readable":      {ID: wire.Get, Address: writable, Size: 8},
		"not atomic":        {ID: wire.Atomic, Address: writable, Width: 8, Op: 4, Data: data},
	} {
		x, y := byAddress(t, newWorker(t, Config{}), w)
		f.Endpoint = x.peerID
		x.link.post(&f)
		require.ErrorIs(t, x.Flush(patience(t)), ucs.ErrPeerFailed, name)
		<-y.Done()
		require.ErrorIs(t, y.Err(), ucs.ErrRemoteAccess, name)
	}
	require.Equal(t, want, all)
	requireWorks(t, bystander, w)
}

func TestATruncatedFileCostsOnlyTheConnection(t *testing.T) {
	t.Parallel()
	const size = 1 << 20
	file, err := os.Create(filepath.Join(t.TempDir(), "mapped"))
	require.NoError(t, err)
	require.NoError(t, file.Truncate(size))
	mapped, err := unix.Mmap(int(file.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	require.NoError(t, err)
	w := newWorker(t, Config{})
	m, err := w.Register(mapped, RemoteAll)
	require.NoError(t, err)
	require.NoError(t, file.Truncate(0))
	for _, d := range []Direction{Get, Put} {
		x, y := byAddress(t, newWorker(t, Config{}), w)
		remote, err := x.Open(m.Address(), size, m.Key())
		require.NoError(t, err)
		transfer, err := x.StartTransfer(TransferConfig{Direction: d, Remote: remote, Spans: []Span{{Buf: make([]byte, size)}}})
		require.NoError(t, err)
		require.ErrorIs(t, transfer.Wait(patience(t)), ucs.ErrPeerFailed)
		<-y.Done()
		require.ErrorIs(t, y.Err(), mem.ErrFault)
	}
	require.NoError(t, errors.Join(m.Close(), unix.Munmap(mapped), file.Close()))
}

func frames(list ...wire.Frame) (b []byte) {
	for _, f := range list {
		b = f.Append(b)
	}
	return b
}

func TestMalformedFramesEndThatPeerAlone(t *testing.T) {
	t.Parallel()
	w := newWorker(t, Config{ConnectTimeout: time.Second})
	bystander := connect(t, newWorker(t, Config{}), w)
	first := wire.Frame{ID: wire.TagFirst, Size: 10, Message: 1, Data: make([]byte, 5)}
	for name, b := range map[string][]byte{
		"unknown":         wire.AppendHeader(nil, 31, 0),
		"short":           wire.AppendHeader(nil, wire.Tag, 0),
		"huge":            wire.AppendHeader(nil, wire.Tag, 1<<31),
		"a long header":   frames(wire.Frame{ID: wire.Active, Tag: wire.ActiveTag(1, false, 100)}),
		"one number":      frames(first, first),
		"overlap":         frames(first, wire.Frame{ID: wire.TagMiddle, Message: 1, Offset: 4, Data: make([]byte, 5)}),
		"overrun":         frames(first, wire.Frame{ID: wire.TagMiddle, Message: 1, Offset: 5, Data: make([]byte, 6)}),
		"a gap":           frames(first, wire.Frame{ID: wire.TagMiddle, Message: 1, Offset: 6, Data: make([]byte, 4)}),
		"a needless ack":  frames(wire.Frame{ID: wire.TCPPutAck, Serial: 99}),
		"a broken wireup": frames(wire.Frame{ID: wire.Wireup, Data: make([]byte, 21)}),
	} {
		x, y := byAddress(t, newWorker(t, Config{}), w)
		x.link.postBytes(b)
		<-y.link.gone
		require.ErrorIs(t, y.Err(), ucs.ErrProtocol, name)
		require.Zero(t, w.unexpected.Load(), name)
	}
	requireWorks(t, bystander, w)
}

func TestFragmentsMayOvertakeOnAnotherSocket(t *testing.T) {
	t.Parallel()
	x, y := pair(t, Config{})
	x2, y2 := byAddress(t, x.worker, y.worker)
	x2.link.post(&wire.Frame{ID: wire.TagMiddle, Message: 1, Offset: 3, Data: []byte("def")})
	eventually(t, func() bool { return y2.link.in.stall() == errEarly })
	x.link.post(&wire.Frame{ID: wire.TagFirst, Message: 1, Size: 6, Data: []byte("abc")})
	_, got, err := y.worker.RecvNew(patience(t), 0, AnyTag, 6)
	require.NoError(t, err)
	require.Equal(t, "abcdef", string(got))
}

func TestASenderThatStallsInALongMessageHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	x, y := pair(t, Config{})
	want, got := random(1<<20, 1), make([]byte, 1<<20)
	r := y.newRequest(wire.ReadyToReceive, got, len(got))
	defer r.free()
	send := func(from, to int) {
		for ; from < to; from += 1 << 10 {
			x.link.post(&wire.Frame{ID: wire.RendezvousData, Request: r.id, Offset: uint64(from), Data: want[from:][:1<<10]})
		}
	}
	send(0, 2<<10)
	eventually(t, func() bool {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.moved == 2<<10
	})
	require.NoError(t, x.Send(patience(t), 1, []byte("short")))
	_, short, err := y.worker.RecvNew(patience(t), 1, ExactTag, 5)
	require.NoError(t, err)
	require.Equal(t, "short", string(short))
	send(2<<10, len(want))
	require.NoError(t, r.wait(patience(t)))
	require.True(t, bytes.Equal(want, got))
}

func TestAReceiveThatGivesUpGetsItsBufferBack(t *testing.T) {
	t.Parallel()
	x, y := pair(t, Config{CancelTimeout: time.Millisecond})
	want := random(2<<20, 1)
	meanwhile(t, func(ctx context.Context) error { return x.Send(ctx, 1, want) })
	eventually(t, func() bool { _, ok := y.worker.Probe(1, ExactTag); return ok })
	x.link.in.mu.Lock()
	ctx, cancel := context.WithCancel(t.Context())
	go func() {
		eventually(t, func() bool { return y.asking.Load() == 1 })
		cancel()
	}()
	buf := make([]byte, len(want))
	_, err := y.worker.Recv(ctx, 1, ExactTag, buf)
	require.ErrorIs(t, err, context.Canceled)
	x.link.in.mu.Unlock()
	eventually(t, func() bool { return y.asking.Load() == 0 && x.asking.Load() == 0 })
	require.True(t, bytes.Equal(make([]byte, len(want)), buf))
	requireWorks(t, x, y.worker)
}

func TestAPeerThatAsksAndDoesNotReadIsHeldBack(t *testing.T) {
	t.Parallel()
	x, y := pair(t, Config{})
	m, _ := share(t, x, y.worker, make([]byte, 1<<20), RemoteRead)
	x.link.in.mu.Lock()
	defer x.link.in.mu.Unlock()
	get := frames(wire.Frame{ID: wire.Get, Address: m.Address(), Size: 1 << 20, Endpoint: x.peerID, Request: 1})
	x.link.postBytes(bytes.Repeat(get, 3*maxOwed))
	eventually(t, func() bool {
		x.link.push()
		return y.link.in.stall() == errUnheard
	})
	require.LessOrEqual(t, y.link.out.backlog(), arenaSize)
	require.NoError(t, m.Close())
	y.abort(ErrClosed)
}

func TestStrangersAtThePortsAreTurnedAway(t *testing.T) {
	t.Parallel()
	w := newWorker(t, Config{MaxSockets: 2, ConnectTimeout: time.Hour})
	p, err := w.portAt(w.ips[0])
	require.NoError(t, err)
	listener, err := w.Listen("127.0.0.1:0")
	require.NoError(t, err)
	visit := func(address, text string) net.Conn {
		socket, err := net.Dial("tcp", address)
		require.NoError(t, err)
		t.Cleanup(func() { _ = socket.Close() })
		_, _ = io.WriteString(socket, text) // it may have been closed already
		require.NoError(t, socket.SetDeadline(time.Now().Add(time.Minute)))
		return socket
	}
	requireClosed := func(socket net.Conn) {
		_, err := io.ReadAll(socket)
		require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	}
	for _, address := range []string{p.address.String(), listener.Addr().String()} {
		requireClosed(visit(address, "GET / HTTP/1.1\r\nHost: ucx\r\n\r\n"))
	}
	byAddress(t, newWorker(t, Config{}), w)
	visit(p.address.String(), "")
	requireClosed(visit(p.address.String(), ""))
}

// FuzzFrames feeds a connection frames that may name what it really has.
func FuzzFrames(f *testing.F) {
	const endpoint, address, asked = 0x1111111111111111, 0x2222222222222222, 0x3333333333333333
	data := []byte("12345678")
	for _, seed := range [][]wire.Frame{
		{{ID: wire.TagSyncFirst, Size: 16, Message: 1, Endpoint: endpoint, Data: data}, {ID: wire.TagMiddle, Message: 1, Offset: 8, Data: data}},
		{{ID: wire.ActiveFirst, Size: 16, Message: 1, Endpoint: endpoint, Data: data}, {ID: wire.ActiveMiddle, Message: 1, Offset: 8, Endpoint: endpoint, Data: data}},
		{{ID: wire.ReadyToSend, Endpoint: endpoint, Size: 8, IsActive: true}, {ID: wire.ReadyToSend, Endpoint: endpoint, Size: 8}},
		{{ID: wire.TCPPut, Address: address, Size: 8, Data: data}, {ID: wire.Put, Address: address, Endpoint: endpoint, Data: data}},
		{{ID: wire.Get, Address: address, Size: 8, Endpoint: endpoint}, {ID: wire.Atomic, Address: address, Endpoint: endpoint, Width: 8, Data: data}},
		{{ID: wire.RendezvousData, Request: asked, Data: data}, {ID: wire.AckToPut, Request: asked, Size: 8}, {ID: wire.Stream, Endpoint: endpoint, Data: data}},
	} {
		f.Add(frames(seed...))
	}
	f.Add((&wire.WireupMessage{Step: wire.Request, From: 1, Address: wire.Address{UUID: 1}}).Append(nil))
	sender := newWorker(f, Config{})
	w := newWorker(f, Config{MaxActive: 1 << 16, Handlers: map[uint16]Handler{0: func(*Conn, []byte, []byte) {}}})
	f.Fuzz(func(t *testing.T, b []byte) {
		ctx := patience(t)
		until := func(done func() bool) { // eventually would sleep for longer than the rest takes
			for !done() {
				require.NoError(t, ctx.Err())
				time.Sleep(time.Microsecond)
			}
		}
		x, y := byAddress(t, sender, w)
		all := make([]byte, 5*64)
		m, _ := share(t, x, w, all[64:128], RemoteAll)
		r := y.newRequest(wire.ReadyToReceive, all[192:256], 64)
		defer func() {
			r.free()
			require.NoError(t, m.Close())
		}()
		for placeholder, value := range map[uint64]uint64{endpoint: y.id, address: m.Address(), asked: r.id} {
			b = bytes.ReplaceAll(b, binary.LittleEndian.AppendUint64(nil, placeholder), binary.LittleEndian.AppendUint64(nil, value))
		}
		x.link.postBytes(b)
		until(func() bool { return !x.link.unsent() })
		x.abort(ErrClosed)
		until(func() bool { return y.Err() != nil || y.link.in.stall() != flowing })
		y.abort(ErrClosed)
		<-y.link.gone
		for _, ok := w.Probe(0, AnyTag); ok; _, ok = w.Probe(0, AnyTag) {
			_, _ = w.Recv(ctx, 0, AnyTag, make([]byte, 8))
		}
		require.Zero(t, w.unexpected.Load())
		require.Equal(t, make([]byte, 3*64), slices.Concat(all[:64], all[128:192], all[256:]))
	})
}
