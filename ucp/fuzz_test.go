package ucp

import (
	"bytes"
	"context"
	"io"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/self"
	"github.com/gouct/gouct/uct/tcp"
)

// A recording is a peer that says the same whatever it is told, and then exits.
type recording struct {
	net.Conn
	said io.Reader
}

func (r recording) Read(p []byte) (int, error)    { return r.said.Read(p) }
func (recording) Write(p []byte) (int, error)     { return len(p), nil }
func (recording) Close() error                    { return nil }
func (recording) SetReadDeadline(time.Time) error { return nil }
func (recording) LocalAddr() net.Addr             { return rankAddr(0) }
func (recording) RemoteAddr() net.Addr            { return rankAddr(1) }

func notes(all ...wire.Note) (b []byte) {
	for _, n := range all {
		b = n.Append(b)
	}
	return b
}

// Whatever its peer says, each side of a handshake ends, and succeeds only on a transport
// that it has. No made-up address leads out of the process on these.
func FuzzHandshake(f *testing.F) {
	n, err := newNode(Config{Transports: []uct.Transport{self.Transport{}, tcp.Transport{}}})
	require.NoError(f, err)
	f.Cleanup(func() { require.NoError(f, n.close()) })
	settings := n.settings().Append(nil)
	hello := wire.Note{Kind: wire.Hello, Body: wire.Introduction{Transports: 2}.Append(settings)}
	f.Add(notes(hello, wire.Note{Kind: wire.Transport, Name: "shm"}, wire.Note{Kind: wire.Transport, Name: "tcp"}))
	f.Add(notes(hello, wire.Note{Kind: wire.Transport, Name: "self"}, wire.Note{Kind: wire.Transport, Failure: "no"}, wire.Note{Name: "self"}))
	f.Add(notes(wire.Note{Name: "self", Failure: "no"}, wire.Note{Kind: wire.Welcome, Name: "tcp", Body: settings}))
	f.Fuzz(func(t *testing.T, said []byte) {
		peer := func() net.Conn { return recording{said: bytes.NewReader(slices.Concat(wire.Greeting(false), said))} }
		a := &arrival{handshake: n.newHandshake(t.Context(), peer())}
		defer a.close()
		if a.listen(func() {}) == nil {
			if transport, err := a.choose(); err == nil {
				require.Equal(t, "tcp", transport)
			}
		}
		d := n.newDialing(t.Context(), peer(), "")
		defer d.close()
		require.NoError(t, d.introduce(wire.Introduction{}))
		if transport, err := d.follow(); err == nil {
			require.Equal(t, "tcp", transport)
		}
	})
}

func frame(f wire.Frame, payload string) []byte {
	f.Length = len(payload)
	return append(f.Encode(new([wire.MaxHeader]byte)), payload...)
}

// Whatever frames a peer sends, every call returns, memory stays within its bounds, and all
// that was held for the peer is given back.
func FuzzFrames(f *testing.F) {
	const key, guard = 77, "guard..."
	tagged, active, call := uint16(wire.TagChannel), uint16(wire.ActiveChannel), uint16(wire.CallChannel)
	f.Add(slices.Concat(frame(wire.Frame{Type: wire.Stream}, "stream"), frame(wire.Frame{Type: wire.AskCredit}, ""),
		frame(wire.Frame{Type: wire.StreamEnd}, ""), frame(wire.Frame{Type: wire.Goodbye, Flags: wire.Confirm}, "")))
	f.Add(slices.Concat(frame(wire.Frame{Type: wire.Message, Code: tagged, ID: 1, Size: 4}, "ab"),
		frame(wire.Frame{Type: wire.Message, Code: tagged, Flags: wire.Announce, ID: 2, Size: 9000}, ""),
		frame(wire.Frame{Type: wire.Fragment, ID: 1, Offset: 2}, "cd"), frame(wire.Frame{Type: wire.Fragment, ID: 2}, "ef"),
		frame(wire.Frame{Type: wire.Withdraw, ID: 2}, ""), frame(wire.Frame{Type: wire.Commit, ID: 2}, "")))
	f.Add(slices.Concat(frame(wire.Frame{Type: wire.Message, Code: active, Size: 2}, "hi"),
		frame(wire.Frame{Type: wire.Message, Code: call, ID: 3, Size: 2}, "hi"), frame(wire.Frame{Type: wire.Withdraw, ID: 3}, ""),
		frame(wire.Frame{Type: wire.Answer, ID: 1, Code: uint16(wire.Failed)}, "no"), frame(wire.Frame{Type: wire.Credit, Key: 9}, "")))
	f.Add(slices.Concat(frame(wire.Frame{Type: wire.Open, Key: key}, ""), frame(wire.Frame{Type: wire.Get, Key: key, Size: 8, Offset: 8}, ""),
		frame(wire.Frame{Type: wire.Put, Key: key, Offset: 12}, "four"), frame(wire.Frame{Type: wire.Atomic, Key: key, Code: 8 << 8, Size: 1}, ""),
		frame(wire.Frame{Type: wire.Flush}, ""), frame(wire.Frame{Type: wire.Revoke}, "")))

	all := []byte(guard + "sixteen bytes..." + guard + "and some more")
	shared := &Memory{bytes: all[8:24:24], access: RemoteAll, key: key}
	shared.enter()
	f.Cleanup(func() { require.NoError(f, shared.Close()) })
	n, err := newNode(Config{
		Window: minWindow, MaxActive: 2 * minWindow, MaxCalls: 2,
		Handlers: map[uint16]Handler{0: func(*Conn, []byte) {}},
		Calls:    map[uint16]CallHandler{0: func(_ context.Context, _ *Conn, request, _ []byte) ([]byte, error) { return request, nil }},
	})
	require.NoError(f, err)
	f.Fuzz(func(t *testing.T, said []byte) {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		defer cancel()
		c := newConn()
		s := c.start(link.Over(recording{said: bytes.NewReader(said)}), sessionInfo{ledger: new(ledger), config: &n.config, peer: n.settings(), window: minWindow})
		c.Abandon(1)
		buf := make([]byte, 16)
		for _, _, err := c.recv(ctx, 0, AnyTag, buf, -1); err == nil; _, _, err = c.recv(ctx, 0, AnyTag, buf, -1) {
		}
		_, _ = c.Call(ctx, 0, nil, buf) // it may or may not be answered
		require.Error(t, c.Wait(ctx))
		require.NoError(t, ctx.Err(), "a call hung")
		require.LessOrEqual(t, c.Counters().Held, 3*int(wire.NumChannels)*n.config.MaxActive)
		_ = c.Close() // which may report the call as lost
		require.Equal(t, guard+guard, string(all[:8])+string(all[24:32]))
		s.in.Lock()
		defer s.in.Unlock()
		require.Empty(t, s.messages.unfinished)
		require.Empty(t, s.in.ops)
	})
}

func FuzzMeshAddress(f *testing.F) {
	everywhere, err := placeOf(&net.TCPAddr{IP: net.IPv4zero, Port: 7})
	require.NoError(f, err)
	f.Add("secret@" + everywhere)
	f.Add("secret@127.0.0.1:7,[::1]:7")
	f.Fuzz(func(t *testing.T, address string) {
		if secret, hosts, err := parseAddress(address); err == nil {
			require.True(t, strings.HasPrefix(address, secret+"@"))
			require.NotEmpty(t, hosts)
		}
	})
}
