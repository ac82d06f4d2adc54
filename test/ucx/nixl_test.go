package ucx_test

import (
	"encoding/hex"
	"errors"
	"net"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx"
	"github.com/gouct/gouct/ucx/nixl"
)

// nixlPython skips even in CI: no registry that CI uses has NIXL, and it builds slowly.
func nixlPython(t *testing.T) string {
	python := os.Getenv("GOUCT_NIXL")
	if python == "" {
		t.Skip("needs NIXL: set GOUCT_NIXL to a Python that can import nixl")
	}
	return python
}

// agents are one of ours and a Python one, each with memory of the same size.
type agents struct {
	*peer
	t      *testing.T
	ours   *nixl.Agent
	memory *ucx.Memory
	listen string // the Python agent's socket
}

func newAgents(t *testing.T, size int, cards []string, env ...string) *agents {
	port := freePort(t)
	s := &agents{t: t, listen: "127.0.0.1:" + port}
	s.peer = startPeer(t, command(t, env, nixlPython(t), "testdata/agent.py", strconv.Itoa(size), port))
	var err error
	s.ours, err = nixl.NewAgent("go", nixl.Config{UCX: ucx.Config{Interfaces: []string{"lo"}, Cards: cards, NoRDMA: cards == nil}})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, s.ours.Close()) })
	s.memory, err = s.ours.Allocate(size, ucx.RemoteAll)
	require.NoError(t, err)
	return s
}

func (s *agents) addPython() *nixl.Peer {
	python, err := s.ours.AddPeer(unhex(s.t, s.do("metadata")))
	require.NoError(s.t, err)
	return python
}

func (s *agents) pythonAddsUs() {
	metadata, err := s.ours.Metadata()
	require.NoError(s.t, err)
	s.do("load", hex.EncodeToString(metadata))
}

func (s *agents) requireNotification(want []byte) {
	n, err := s.ours.NextNotification(patience(s.t))
	require.NoError(s.t, err)
	require.Equal(s.t, "python", n.From)
	requireSame(s.t, want, n.Message)
}

func reversed(data []byte, block int) []byte {
	blocks := slices.Collect(slices.Chunk(data, block))
	slices.Reverse(blocks)
	return slices.Concat(blocks...)
}

// weTransfer reads and writes all the memory, in blocks.
func (s *agents) weTransfer(python *nixl.Peer, block int) {
	t, ctx, local := s.t, patience(s.t), s.memory.Bytes()
	var spans []nixl.Span
	for offset := 0; offset < len(local); offset += block {
		spans = append(spans, nixl.Span{Buf: local[len(local)-offset-block:][:block], Address: python.Regions()[0].Address + uint64(offset)})
	}
	seed := uint64(block)
	s.do("fill", seed)
	read, err := python.StartTransfer(ctx, nixl.TransferConfig{Direction: nixl.Read, Spans: spans, Notification: []byte("read")})
	require.NoError(t, err)
	require.NoError(t, read.Wait(ctx))
	requireSame(t, reversed(pattern(len(local), seed), block), local)
	require.Equal(t, "read", string(unhex(t, s.do("next-notification"))))

	write, err := python.NewTransfer(ctx, nixl.TransferConfig{Direction: nixl.Write, Spans: spans, Notification: []byte("written")})
	require.NoError(t, err)
	for range 2 {
		seed++
		copy(local, reversed(pattern(len(local), seed), block))
		require.NoError(t, write.Start())
		require.Equal(t, "written", string(unhex(t, s.do("next-notification"))))
		s.do("check", seed)
		require.NoError(t, write.Wait(ctx))
	}
}

func (s *agents) pythonTransfers(block int) {
	local, seed := s.memory.Bytes(), uint64(block)+10
	copy(local, reversed(pattern(len(local), seed), block))
	s.do("transfer", "READ", s.memory.Address(), block, "read")
	s.requireNotification([]byte("read"))
	s.do("check", seed)

	s.do("fill", seed+1)
	s.begin("transfer", "WRITE", s.memory.Address(), block, "written")
	s.requireNotification([]byte("written"))
	requireSame(s.t, reversed(pattern(len(local), seed+1), block), local)
	s.end()
}

func TestNIXLTransfers(t *testing.T) {
	t.Parallel()
	const size = 16 << 20
	s := newAgents(t, size, nil)
	python := s.addPython()
	s.weTransfer(python, size) // before it knows us
	s.pythonAddsUs()
	for _, block := range []int{1 << 10, 64 << 10, size} {
		s.pythonTransfers(block)
		s.weTransfer(python, block)
	}
	for _, size := range []int{0, 5, 100_000, nixl.MaxNotification} {
		s.do("notify", size)
		s.requireNotification(pattern(size, 1))
		require.NoError(t, python.Notify(patience(t), pattern(size, 2)))
		requireSame(t, pattern(size, 2), unhex(t, s.do("next-notification")))
	}

	conn, err := python.Conn(patience(t))
	require.NoError(t, err)
	s.do("remove")
	s.pythonAddsUs()
	s.pythonTransfers(size)
	s.weTransfer(python, size)

	require.NoError(t, conn.Flush(patience(t)))
	s.kill()
	<-conn.Done()
	require.ErrorIs(t, conn.Err(), ucs.ErrPeerFailed)
}

func TestNIXLMetadataSocket(t *testing.T) {
	t.Parallel()
	t.Run("its listener", func(t *testing.T) {
		s, ctx := newAgents(t, 1<<20, nil), patience(t)
		s.do("await-peer", false)
		require.NoError(t, s.ours.SendMetadata(ctx, s.listen))
		s.do("await-peer", true)
		s.pythonTransfers(4096)
		python, err := s.ours.FetchPeer(ctx, s.listen)
		require.NoError(t, err)
		s.weTransfer(python, 4096)
		require.NoError(t, s.ours.InvalidateMetadata(ctx, s.listen))
		s.do("await-peer", false)
	})
	t.Run("our listener", func(t *testing.T) {
		s, ctx := newAgents(t, 1<<20, nil), patience(t)
		address, err := s.ours.Listen("127.0.0.1:0")
		require.NoError(t, err)
		ip, port := "127.0.0.1", address.(*net.TCPAddr).Port
		s.do("fetch", ip, port)
		s.do("send", ip, port)
		python, err := s.ours.Peer(ctx, "python")
		require.NoError(t, err)
		s.weTransfer(python, 4096)
		s.do("await-peer", true)
		s.pythonTransfers(4096)
		s.do("invalidate", ip, port)
		require.Eventually(t, func() bool {
			_, err := python.Conn(ctx)
			return errors.Is(err, ucs.ErrStale)
		}, time.Minute, 5*time.Millisecond)
	})
}

func TestNIXLExample(t *testing.T) {
	t.Parallel()
	python := nixlPython(t)
	server := startServer(t, example(t, "nixl"), "-l", "127.0.0.1:0", "-d", "lo")
	_, port, _ := strings.Cut(server.await("listening at"), ":")
	out := run(t, python, "../../examples/nixl/client.py", "127.0.0.1", port)
	require.Equal(t, 3, strings.Count(out, "is right"), out)
	server.await(`says "read 63"`)
}
