//go:build linux

package ucp_test

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/churn"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A transferRig is a connection on which the client transfers.
type transferRig struct {
	*testing.T
	ctx            context.Context
	client, server *ucp.Conn
}

// eachTransfer runs a test on each way that spans move: mapped, served, and by RDMA.
func eachTransfer(t *testing.T, test func(transferRig)) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		client, server := pair(t, on(bed, ucp.Config{CancelTimeout: time.Minute}))
		test(transferRig{t, testbed.Context(t), client, server})
	}, "shm", "tcp", "rc_mlx5")
}

// open opens a new Memory of the server's, which holds testbed.Bytes(size, seed).
func (r transferRig) open(size int, seed uint64, access ucp.Access) (*ucp.Remote, *ucp.Memory) {
	m := allocate(r.T, size, access)
	testbed.Fill(m.Bytes(), seed)
	descriptor, err := m.Descriptor()
	require.NoError(r, err)
	remote, err := r.client.Open(r.ctx, descriptor)
	require.NoError(r, err)
	return remote, m
}

func allocate(t *testing.T, size int, access ucp.Access) *ucp.Memory {
	m, err := ucp.Allocate(size, access)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, m.Close()) })
	return m
}

func (r transferRig) start(config ucp.TransferConfig) *ucp.Transfer {
	transfer, err := r.client.StartTransfer(config)
	require.NoError(r, err)
	return transfer
}

// strided returns count spans of n bytes, which follow each other in buf and lie pitch apart at the peer.
func strided(buf []byte, count, n, pitch int) []ucp.Span {
	spans := make([]ucp.Span, count)
	for i := range spans {
		spans[i] = ucp.Span{Buf: buf[i*n:][:n], Offset: int64(i * pitch)}
	}
	return spans
}

// Spans like their neighbours take a shorter way through the checks than the others. Each must
// end as it would alone.
func TestEverySpanOfALongListEndsAsItWouldAlone(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		const count, slot = 3000, 16
		ctx, random := testbed.Context(t), rand.New(rand.NewPCG(1, 2))
		client, server := pair(t, on(bed, ucp.Config{}))
		var remotes [2]*ucp.Remote
		var theirs [2][]byte
		for i := range remotes {
			remotes[i], theirs[i] = share(t, client, server, count*slot)
			testbed.Fill(theirs[i], uint64(i))
		}
		allocated, registered := must(ucp.Allocate(count*slot, 0)), must(ucp.Register(make([]byte, count*slot), 0))
		defer func() { require.NoError(t, errors.Join(allocated.Close(), registered.Close())) }()
		memories := []*ucp.Memory{allocated, registered, nil}
		ours := [][]byte{allocated.Bytes(), registered.Bytes(), make([]byte, count*slot)}
		want := [][]byte{make([]byte, count*slot), make([]byte, count*slot), make([]byte, count*slot)}
		spans, failures := make([]ucp.Span, count), make([]error, count)
		var remote, local int
		var named, inOrder bool
		for i := range spans {
			if random.IntN(40) == 0 {
				remote, local, named, inOrder = random.IntN(2), random.IntN(3), random.IntN(2) == 0, random.IntN(4) == 0
			}
			n, offset := slot, i*slot
			if !inOrder {
				n, offset = random.IntN(slot+1), random.IntN((count-1)*slot)
			}
			s := ucp.Span{Remote: remotes[remote], Offset: int64(offset), Buf: ours[local][i*slot:][:n]}
			if named && memories[local] != nil {
				s.Buf, s.Memory, s.MemoryOffset, s.Len = nil, memories[local], int64(i*slot), n
			}
			switch random.IntN(200) {
			case 0:
				s.Offset, failures[i] = -1, ucs.ErrInvalid
			case 1:
				s.Offset, failures[i] = int64(count*slot-n+1), ucs.ErrRemoteAccess
			case 2:
				s.Offset, failures[i] = math.MaxInt64, ucs.ErrRemoteAccess
			case 3:
				s.MemoryOffset, failures[i] = int64(count*slot-n+1), ucs.ErrInvalid
			case 4:
				s.Len, failures[i] = -1, ucs.ErrInvalid
			default:
				copy(want[local][i*slot:][:n], theirs[remote][offset:])
			}
			spans[i] = s
		}
		transfer := must(client.StartTransfer(ucp.TransferConfig{Spans: spans}))
		require.Error(t, transfer.Wait(ctx))
		for i, failure := range failures {
			require.ErrorIs(t, transfer.Result(i), failure, "span %d", i)
		}
		for i := range ours {
			testbed.SameBytes(t, want[i], ours[i])
		}
	}, "tcp", "rc_mlx5", "dc_mlx5")
}

func TestTransferReportsOnEachSpan(t *testing.T) {
	eachTransfer(t, func(r transferRig) {
		const n = 3000
		good, memory := r.open(4*n, 1, ucp.RemoteAll)
		evicted, gone := r.open(n, 2, ucp.RemoteAll)
		closed, _ := r.open(n, 3, ucp.RemoteAll)
		forbidden, _ := r.open(n, 4, ucp.RemoteAtomic)
		stranger, other := pair(r.T, on(testbed.Named(r.T, "tcp"), ucp.Config{}))
		foreign, _ := share(r.T, stranger, other, n)
		local, freed := allocate(r.T, 2*n, 0), allocate(r.T, n, 0)
		for _, c := range []interface{ Close() error }{gone, closed, freed} {
			require.NoError(r, c.Close())
		}
		buf, scrap := make([]byte, 2*n), make([]byte, n)
		cases := []struct {
			span ucp.Span
			want error
		}{
			{ucp.Span{Buf: buf[:n]}, nil},
			{ucp.Span{Buf: scrap, Remote: evicted}, ucs.ErrRemoteAccess},
			{ucp.Span{Buf: scrap, Remote: closed}, ucs.ErrClosed},
			{ucp.Span{Buf: scrap, Remote: forbidden}, ucs.ErrRemoteAccess},
			{ucp.Span{Buf: scrap, Remote: foreign}, ucs.ErrInvalid},
			{ucp.Span{Buf: scrap, Offset: 3*n + 1}, ucs.ErrRemoteAccess},
			{ucp.Span{Buf: scrap, Offset: -1}, ucs.ErrInvalid},
			{ucp.Span{Buf: buf[n:], Offset: n}, nil}, // follows the first, but for those between
			{ucp.Span{Offset: 4 * n}, nil},
			{ucp.Span{Memory: local, MemoryOffset: n, Len: n, Offset: 3 * n}, nil},
			{ucp.Span{Memory: local, MemoryOffset: n + 1, Len: n}, ucs.ErrInvalid},
			{ucp.Span{Memory: local, Len: -1}, ucs.ErrInvalid},
			{ucp.Span{Memory: local, Buf: scrap}, ucs.ErrInvalid},
			{ucp.Span{Memory: freed, Len: n}, ucs.ErrClosed},
			{ucp.Span{Len: n}, ucs.ErrInvalid},
			{ucp.Span{Buf: scrap, MemoryOffset: 1}, ucs.ErrInvalid},
		}
		var spans []ucp.Span
		for _, c := range cases {
			spans = append(spans, c.span)
		}
		for _, direction := range []ucp.Direction{ucp.Get, ucp.Put} {
			testbed.Fill(buf, 5)
			testbed.Fill(local.Bytes(), 6)
			transfer := r.start(ucp.TransferConfig{Direction: direction, Spans: spans, Remote: good, Notification: &ucp.Notification{Tag: 1}})
			err := transfer.Wait(r.ctx)
			require.Equal(r, transfer.Result(1), err)
			for i, c := range cases {
				require.ErrorIs(r, transfer.Result(i), c.want, "span %d", i)
			}
			require.ErrorIs(r, transfer.Result(len(cases)), ucs.ErrInvalid)
			testbed.SameBytes(r, memory.Bytes()[:2*n], buf)
			testbed.SameBytes(r, memory.Bytes()[3*n:], local.Bytes()[n:])
			testbed.SameBytes(r, testbed.Bytes(4*n, 1)[2*n:3*n], memory.Bytes()[2*n:3*n])
		}
		require.NoError(r, r.client.Send(r.ctx, 2, nil))
		got, err := r.server.Recv(r.ctx, 0, ucp.AnyTag, nil)
		require.NoError(r, err)
		require.EqualValues(r, 2, got.Tag, "a transfer that has failed notifies nobody")
	})
}

func TestABufferThatFaultsFailsAlone(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		client, server := pair(t, on(bed, ucp.Config{}))
		r := transferRig{t, testbed.Context(t), client, server}
		const count, n = 5, 100
		remote, memory := r.open(2*count*n, 1, ucp.RemoteRead)
		forbidden, err := syscall.Mmap(-1, 0, n, syscall.PROT_NONE, syscall.MAP_PRIVATE|syscall.MAP_ANON)
		require.NoError(t, err)
		defer func() { require.NoError(t, syscall.Munmap(forbidden)) }()
		spans := strided(make([]byte, count*n), count, n, 2*n)
		spans[2].Buf = forbidden
		transfer := r.start(ucp.TransferConfig{Spans: spans, Remote: remote})
		require.Error(t, transfer.Wait(r.ctx))
		for i, s := range spans {
			require.Equal(t, i == 2, transfer.Result(i) != nil)
			if i != 2 {
				testbed.SameBytes(t, memory.Bytes()[s.Offset:][:n], s.Buf)
			}
		}
	}, "shm")
}

func TestNotificationFollowsTheData(t *testing.T) {
	eachTransfer(t, func(r transferRig) {
		const count, n = 40, 50_000
		remote, memory := r.open(2*count*n, 1, ucp.RemoteAll)
		buf, note := make([]byte, count*n), make([]byte, 1)
		config := ucp.TransferConfig{Spans: strided(buf, count, n, 2*n), Remote: remote, Notification: &ucp.Notification{Tag: 7, Data: []byte{9}}}
		for round := range uint64(6) {
			config.Direction = ucp.Direction(round % 2)
			testbed.Fill(buf, round)
			want := slices.Clone(buf)
			if config.Direction == ucp.Get {
				for i := range count {
					copy(want[i*n:][:n], memory.Bytes()[2*i*n:])
				}
			}
			transfer := r.start(config)
			_, err := r.server.Recv(r.ctx, 7, ucp.ExactTag, note)
			require.NoError(r, err)
			require.Equal(r, []byte{9}, note)
			for i := count - 1; i >= 0; i-- {
				at := memory.Bytes()[2*i*n:][:n]
				testbed.SameBytes(r, want[i*n:][:n], at)
				clear(at) // which a get that is not over would fetch
			}
			require.NoError(r, transfer.Wait(r.ctx))
			testbed.SameBytes(r, want, buf)
			testbed.Fill(memory.Bytes(), 10+round)
		}
	})
}

func TestTransferHandle(t *testing.T) {
	eachTransfer(t, func(r transferRig) {
		remote, _ := r.open(8, 1, ucp.RemoteAll)
		local := allocate(r.T, 8, 0)
		// The notification is too long to leave before it is received, which holds the transfer up.
		note := &ucp.Notification{Tag: 1, Data: make([]byte, 4<<20)}
		transfer, err := r.client.NewTransfer(ucp.TransferConfig{Spans: []ucp.Span{{Memory: local, Len: 8}}, Remote: remote, Notification: note})
		require.NoError(r, err)
		ended, err := transfer.Poll()
		require.True(r, ended)
		require.ErrorIs(r, err, ucs.ErrInvalid, "one that has never started has not succeeded")
		require.ErrorIs(r, transfer.Result(0), ucs.ErrInvalid)

		transfer.Cancel() // which is forgotten at Start
		require.NoError(r, transfer.Start())
		require.ErrorIs(r, transfer.Start(), ucs.ErrBusy)
		require.ErrorIs(r, transfer.Result(0), ucs.ErrBusy)
		require.Eventually(r, func() bool { _, ok := r.server.Probe(1, ucp.ExactTag); return ok }, time.Minute, time.Millisecond)
		ended, _ = transfer.Poll()
		require.False(r, ended)
		waiters := []<-chan error{start(func() error { return transfer.Wait(r.ctx) }), start(func() error { return transfer.Wait(r.ctx) })}
		transfer.Cancel()
		<-transfer.Done()
		for _, w := range waiters {
			require.ErrorIs(r, <-w, ucs.ErrCanceled)
		}
		require.NoError(r, transfer.Result(0))

		require.NoError(r, transfer.Start())
		ctx, cancel := context.WithTimeout(r.ctx, time.Millisecond)
		defer cancel()
		require.ErrorIs(r, transfer.Wait(ctx), context.DeadlineExceeded)

		require.NoError(r, transfer.Start())
		require.Empty(r, transfer.Done(), "Start discards the last end")
		_, err = r.server.Recv(r.ctx, 1, ucp.ExactTag, make([]byte, len(note.Data)))
		require.NoError(r, err)
		require.NoError(r, transfer.Wait(r.ctx))
		testbed.SameBytes(r, testbed.Bytes(8, 1), local.Bytes())

		require.NoError(r, transfer.Start())
		require.NoError(r, r.client.Close())
		require.ErrorIs(r, transfer.Wait(r.ctx), ucp.ErrClosed)
	})
}

func TestARunningTransferKeepsItsMemoriesOpen(t *testing.T) {
	eachTransfer(t, func(r transferRig) {
		remote, _ := r.open(1<<20, 1, ucp.RemoteAll)
		for range 20 {
			local, note := allocate(r.T, 1<<20, 0), allocate(r.T, 1<<20, 0)
			spans := append(slices.Repeat([]ucp.Span{{Buf: make([]byte, 1<<20)}}, 2), ucp.Span{Buf: local.Bytes()})
			transfer := r.start(ucp.TransferConfig{Spans: spans, Remote: remote, Notification: &ucp.Notification{Data: note.Bytes()}})
			// Freeing these under the transfer would make it touch unmapped memory.
			if errs := [...]error{local.Close(), note.Close()}; errs[0] == nil || errs[1] == nil {
				ended, _ := transfer.Poll()
				require.True(r, ended, "Close gave %v", errs)
			}
			_, err := r.server.Recv(r.ctx, 0, ucp.ExactTag, make([]byte, 1<<20))
			require.NoError(r, err)
			require.NoError(r, transfer.Wait(r.ctx))
		}
	})
}

func TestRestartingATransferAllocatesNothing(t *testing.T) {
	if raceorder.Enabled {
		t.Skip("the race detector empties pools")
	}
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		client, server := pair(t, on(bed, ucp.Config{}))
		r := transferRig{t, testbed.Context(t), client, server}
		const count, n = 64, 16 << 10
		remote, _ := r.open(2*count*n, 1, ucp.RemoteAll)
		spans := strided(allocate(t, count*n, 0).Bytes(), count, n, 2*n)
		for _, direction := range []ucp.Direction{ucp.Get, ucp.Put} {
			transfer, err := client.NewTransfer(ucp.TransferConfig{Direction: direction, Spans: spans, Remote: remote, Notification: &ucp.Notification{}})
			require.NoError(t, err)
			again := func() {
				err := transfer.Start()
				if err == nil {
					_, err = server.Recv(r.ctx, 0, ucp.ExactTag, nil)
				}
				if err != nil || transfer.Wait(r.ctx) != nil {
					t.Fatal("the transfer failed", err)
				}
			}
			again()
			require.Zero(t, testing.AllocsPerRun(50, again))
		}
	}, "shm", "tcp")
}

func TestAdjacentSpansMerge(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		client, server := pair(t, on(bed, ucp.Config{}))
		r := transferRig{t, testbed.Context(t), client, server}
		const count, n = 100, 1000
		remote, memory := r.open(2*count*n, 1, ucp.RemoteAll)
		local := allocate(t, count*n, 0)
		requests := func(spans []ucp.Span) uint64 {
			before := server.Counters().ServedGets.Count
			require.NoError(t, remote.GetAll(r.ctx, spans))
			for _, s := range spans {
				if s.Memory != nil {
					s.Buf = s.Memory.Bytes()[s.MemoryOffset:][:s.Len]
				}
				testbed.SameBytes(t, memory.Bytes()[s.Offset:][:len(s.Buf)], s.Buf)
				clear(s.Buf)
			}
			return server.Counters().ServedGets.Count - before
		}
		adjacent := strided(make([]byte, count*n), count, n, n)
		require.EqualValues(t, 1, requests(adjacent))
		require.EqualValues(t, count, requests(strided(local.Bytes(), count, n, n+1)))
		for i := range adjacent {
			adjacent[i].Buf, adjacent[i].Memory, adjacent[i].MemoryOffset, adjacent[i].Len = nil, local, int64(i*n), n
		}
		require.EqualValues(t, 1, requests(adjacent))
	}, "tcp")
}

func TestAMillionSpans(t *testing.T) {
	eachTransfer(t, func(r transferRig) {
		count := 1_000_000
		if raceorder.Enabled || r.client.Path().Transport == "rc_mlx5" {
			count /= 8 // the model takes microseconds for each
		}
		const n = 4
		remote, memory := r.open(2*count*n, 1, ucp.RemoteAll)
		buf := make([]byte, count*n)
		spans := strided(buf, count, n, 2*n)
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		began := time.Now()
		require.NoError(r, r.start(ucp.TransferConfig{Spans: spans, Remote: remote}).Wait(r.ctx))
		runtime.ReadMemStats(&after)
		perSpan := (after.TotalAlloc - before.TotalAlloc) / uint64(count)
		r.Logf("%v and %d bytes for each span", time.Since(began)/time.Duration(count), perSpan)
		if !raceorder.Enabled {
			require.Less(r, perSpan, uint64(300))
		}
		want := make([]byte, 0, len(buf))
		for pair := range slices.Chunk(memory.Bytes(), 2*n) {
			want = append(want, pair[:n]...)
		}
		testbed.SameBytes(r, want, buf)
	})
}

func TestTooManySpansAreRefusedAtOnce(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) {
		client, server := pair(t, on(bed, ucp.Config{}))
		remote, _ := share(t, client, server, 8)
		spans := make([]ucp.Span, ucp.MaxSpans+1) // whose pages are never touched
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, prepareErr := client.NewTransfer(ucp.TransferConfig{Spans: spans, Remote: remote})
		getErr := remote.GetAll(testbed.Context(t), spans)
		runtime.ReadMemStats(&after)
		for _, err := range []error{prepareErr, getErr} {
			require.Equal(t, &ucs.LimitError{What: "the number of spans", Need: ucp.MaxSpans + 1, Limit: ucp.MaxSpans}, err)
		}
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(1<<20))
		_, err := client.NewTransfer(ucp.TransferConfig{Direction: 2})
		require.ErrorIs(t, err, ucs.ErrInvalid)
	}, "shm")
}

func TestOneDescriptorServesEveryPeer(t *testing.T) {
	testenv.CheckLeaks(t)
	const n = 100_000
	ctx, names := testbed.Context(t), []string{"shm", "tcp", "rc_mlx5", "ud_mlx5"}
	m := allocate(t, 2*len(names)*n, ucp.RemoteAll) // before there is any connection
	descriptor, err := m.Descriptor()
	require.NoError(t, err)
	var remotes []*ucp.Remote
	for _, name := range names {
		dialed, accepted := pair(t, on(testbed.Named(t, name), ucp.Config{}))
		for _, c := range []*ucp.Conn{dialed, accepted} {
			remote, err := c.Open(ctx, descriptor)
			require.NoError(t, err, name)
			remotes = append(remotes, remote)
		}
	}
	want := testbed.Bytes(m.Len(), 1)
	for i, remote := range remotes {
		require.NoError(t, remote.PutAll(ctx, []ucp.Span{{Buf: want[i*n:][:n], Offset: int64(i * n)}}))
	}
	got := make([]byte, m.Len())
	for _, remote := range remotes {
		clear(got)
		require.NoError(t, remote.Get(ctx, got, 0))
		testbed.SameBytes(t, want, got)
	}
	require.NoError(t, m.Close())
	for i, remote := range remotes {
		require.ErrorIs(t, remote.Get(ctx, got, 0), ucs.ErrRemoteAccess, names[i/2])
	}
}

// An Open that is given up leaves a descriptor on its way, which holds all the memory's pages.
func TestAnAbandonedOpenHoldsNothing(t *testing.T) {
	program := testenv.NewProgram(t, func(link *testenv.Link) {
		l := listen(t, on(testbed.Named(t, "shm"), ucp.Config{}))
		m := allocate(t, 4096, ucp.RemoteAll)
		descriptor, err := m.Descriptor()
		require.NoError(t, err)
		link.Send([][]byte{[]byte(l.Addr().String()), descriptor})
		c, err := l.AcceptConn(testbed.Context(t))
		require.NoError(t, err)
		t.Cleanup(func() { _ = c.Close() })
	})
	owner, ctx := program.Start(), testbed.Context(t)
	told := testenv.Receive[[][]byte](owner.Link)
	c, err := (&ucp.Dialer{Config: ucp.Config{Transports: []uct.Transport{testbed.Named(t, "shm").Transport}}}).Dial(ctx, string(told[0]))
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	files := func() (n int) {
		names, _ := filepath.Glob("/proc/self/fd/*")
		for _, name := range names {
			if target, _ := os.Readlink(name); strings.HasPrefix(target, "/memfd:") {
				n++
			}
		}
		return n
	}
	before := files()
	owner.Stop()
	for range 3 {
		brief, cancel := context.WithTimeout(ctx, 5*time.Millisecond)
		_, err = c.Open(brief, told[1])
		cancel()
		require.ErrorIs(t, err, context.DeadlineExceeded)
	}
	owner.Resume()
	remote, err := c.Open(ctx, told[1])
	require.NoError(t, err)
	require.NoError(t, remote.Close())
	require.Equal(t, before, files())
}

func TestTransfersUnderChurn(t *testing.T) {
	const d = 300 * time.Millisecond
	eachTransfer(t, func(r transferRig) { churn.Run(r, r.client, r.server, 1, testbed.Soak(d)) })
	t.Run("four adapters", func(t *testing.T) {
		testenv.CheckLeaks(t)
		client, server, _, _ := modelPair(t, make([]mlx5sim.Config, 4)...)
		churn.Run(t, client, server, 2, testbed.Soak(d))
	})
}
