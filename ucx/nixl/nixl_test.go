package nixl

import (
	"bytes"
	"context"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx"
)

// Here both agents are ours. test/ucx has NIXL's.

func newAgent(t *testing.T, name string) *Agent {
	a, err := NewAgent(name, Config{UCX: ucx.Config{Interfaces: []string{"lo"}, NoRDMA: true}})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, a.Close()) })
	return a
}

func listen(t *testing.T, a *Agent) string {
	address, err := a.Listen("127.0.0.1:0")
	require.NoError(t, err)
	return address.String()
}

func patience(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	return ctx
}

func TestTransfersAndNotifications(t *testing.T) {
	testenv.CheckLeaks(t)
	ctx, client, server := patience(t), newAgent(t, "client"), newAgent(t, "server")
	memory, err := server.Allocate(10, ucx.RemoteAll)
	require.NoError(t, err)
	closed, err := server.Register(make([]byte, 5), ucx.RemoteAll)
	require.NoError(t, err)
	require.NoError(t, closed.Close())
	address := listen(t, server)
	peer, err := client.FetchPeer(ctx, address)
	require.NoError(t, err)
	at := memory.Address()
	require.Equal(t, []Region{{Address: at, Len: 10}}, peer.Regions())

	write, err := peer.StartTransfer(ctx, TransferConfig{Write, []Span{{Buf: []byte("world"), Address: at + 5}, {Buf: []byte("hello"), Address: at}}, []byte("done")})
	require.NoError(t, err)
	n, err := server.NextNotification(ctx)
	require.NoError(t, err)
	require.Equal(t, Notification{"client", []byte("done")}, n)
	require.Equal(t, "helloworld", string(memory.Bytes()))
	require.NoError(t, write.Wait(ctx))

	got := make([]byte, 4)
	read, err := peer.StartTransfer(ctx, TransferConfig{Direction: Read, Spans: []Span{{Buf: got, Address: at + 3}}})
	require.NoError(t, err)
	require.NoError(t, read.Wait(ctx))
	require.Equal(t, "lowo", string(got))
	_, err = peer.NewTransfer(ctx, TransferConfig{Spans: []Span{{Buf: got, Address: at}, {Buf: got, Address: at + 7}}})
	require.ErrorContains(t, err, "span 1")
	require.ErrorIs(t, peer.Notify(ctx, make([]byte, MaxNotification+1)), ucs.ErrInvalid)

	require.NoError(t, client.SendMetadata(ctx, address))
	back, err := server.Peer(ctx, "client")
	require.NoError(t, err)
	require.NoError(t, back.Notify(ctx, nil))
	n, err = client.NextNotification(ctx)
	require.NoError(t, err)
	require.Equal(t, "server", n.From)
}

func TestAnAgentThatRestartsReplacesItself(t *testing.T) {
	ctx, a := patience(t), newAgent(t, "a")
	old, err := a.FetchPeer(ctx, listen(t, newAgent(t, "b")))
	require.NoError(t, err)
	restarted := newAgent(t, "b")
	address := listen(t, restarted)
	for count := 1; count <= 2; count++ {
		_, err = restarted.Allocate(1, ucx.RemoteRead)
		require.NoError(t, err)
		peer, err := a.FetchPeer(ctx, address)
		require.NoError(t, err)
		require.Len(t, peer.Regions(), count)
	}
	require.ErrorIs(t, old.Notify(ctx, nil), ucs.ErrStale)
	a.RemovePeer("b")
	require.Zero(t, a.known)
}

func TestABadMessageEndsOnlyItsSocket(t *testing.T) {
	address := listen(t, newAgent(t, "server"))
	var unknown, broken bytes.Buffer
	require.NoError(t, writeMessage(&unknown, "NIXLCOMM:HUSH", nil))
	require.NoError(t, writeMessage(&broken, loadCommand, []byte(recordStart)))
	for _, b := range [][]byte{[]byte("GET / HT"), unknown.Bytes(), broken.Bytes()} {
		socket, err := net.Dial("tcp", address)
		require.NoError(t, err)
		require.NoError(t, socket.SetDeadline(time.Now().Add(time.Minute)))
		_, err = socket.Write(b)
		require.NoError(t, err)
		_, err = socket.Read(b)
		require.Equal(t, io.EOF, err)
		require.NoError(t, socket.Close())
	}
	_, err := newAgent(t, "client").FetchPeer(patience(t), address)
	require.NoError(t, err)
}

func TestOverlappingRegionsAreFound(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		draw := rapid.Custom(func(t *rapid.T) region {
			return region{Region: Region{Address: rapid.Uint64Range(0, 30).Draw(t, "address"), Len: rapid.IntRange(0, 20).Draw(t, "len")}}
		})
		regions, span := rapid.SliceOf(draw).Draw(t, "regions"), draw.Draw(t, "span")
		holds := func(r region) bool { return r.Address <= span.Address && span.end() <= r.end() }
		found := regionIndex{}.with(regions).find(span.Address, span.Len)
		require.Equal(t, slices.ContainsFunc(regions, holds), found != nil)
		require.True(t, found == nil || holds(*found))
	})
}

var sample = metadata{"agent", []byte("address"), []region{{Region{1, 2, DRAM, 3}, []byte("key")}, {Region{4, 5, VRAM, 6}, []byte("key")}}}

func FuzzMetadata(f *testing.F) {
	f.Add(sample.bytes())
	f.Fuzz(func(t *testing.T, b []byte) {
		if md, err := parseMetadata(b); err == nil {
			again, err := parseMetadata(md.bytes())
			require.NoError(t, err)
			require.Equal(t, md.name, again.name)
			require.ElementsMatch(t, md.regions, again.regions)
		}
	})
}

func FuzzNotification(f *testing.F) {
	f.Add(Notification{"agent", []byte("message")}.bytes())
	f.Fuzz(func(t *testing.T, b []byte) {
		if n, err := parseNotification(b); err == nil {
			require.True(t, bytes.HasPrefix(b, n.bytes()))
		}
	})
}

func FuzzSocketMessage(f *testing.F) {
	var seed bytes.Buffer
	require.NoError(f, writeMessage(&seed, invalidateCommand, []byte("agent")))
	f.Add(seed.Bytes())
	f.Fuzz(func(t *testing.T, b []byte) {
		r := bytes.NewReader(b)
		length, err := readLength(r)
		if err != nil {
			return
		}
		if command, argument, err := readBody(r, length); err == nil {
			var again bytes.Buffer
			require.NoError(t, writeMessage(&again, command, argument))
			require.True(t, bytes.HasPrefix(b, again.Bytes()))
		}
	})
}
