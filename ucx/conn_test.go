package ucx

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
)

func TestConnectionsPairUpAndLeaveNothingBehind(t *testing.T) {
	testenv.CheckLeaks(t)
	for name, way := range ways {
		t.Run(name, func(t *testing.T) {
			a, b := newWorker(t, Config{CloseTimeout: time.Minute}), newWorker(t, Config{})
			for i := range 30 {
				x, y := way(t, a, b)
				if i%2 == 0 {
					x, y = y, x
				}
				want := random(1000*i, uint64(i))
				_, err := x.Write(want)
				require.NoError(t, err)
				require.NoError(t, x.Close())
				got, err := io.ReadAll(y)
				require.NoError(t, err)
				require.True(t, bytes.Equal(want, got))
				require.ErrorIs(t, y.Err(), ErrPeerClosed)
				require.ErrorIs(t, x.Flush(patience(t)), net.ErrClosed)
			}
			for _, w := range []*Worker{a, b} {
				eventually(t, func() bool {
					w.mu.Lock()
					defer w.mu.Unlock()
					w.watcher.mu.Lock()
					defer w.watcher.mu.Unlock()
					return len(w.conns)+len(w.pairs)+len(w.laneKeys)+len(w.watcher.links) == 0
				})
			}
		})
	}
}

func TestManyGoroutinesShareAConnection(t *testing.T) {
	t.Parallel()
	const each, most = 16, 600_000
	ctx := patience(t)
	echo := func(c *Conn, header, data []byte) { assert.NoError(t, c.Send(ctx, uint64(header[0]), data)) }
	config := Config{Handlers: map[uint16]Handler{7: echo}}
	x, y := byListener(t, newWorker(t, config), newWorker(t, config))
	var all sync.WaitGroup
	for n := range uint64(8) {
		c, other := x, y.worker
		if n%2 == 0 {
			c, other = y, x.worker
		}
		_, remote := share(t, c, other, make([]byte, most), RemoteAll)
		all.Go(func() {
			sizes := rand.New(rand.NewPCG(n, 0))
			for i := range uint64(each) {
				want := random(sizes.IntN(most>>sizes.IntN(12)), n*each+i)
				got := make([]byte, len(want))
				sent := make(chan error)
				go func() { sent <- c.SendRequest(ctx, 7, []byte{byte(n)}, want) }()
				_, err := c.worker.Recv(ctx, n, ExactTag, got)
				assert.NoError(t, err)
				assert.NoError(t, <-sent)
				assert.True(t, bytes.Equal(want, got))

				clear(got)
				assert.NoError(t, remote.Put(ctx, want, 0))
				assert.NoError(t, remote.Get(ctx, got, 0))
				assert.True(t, bytes.Equal(want, got))
			}
		})
	}
	all.Wait()
}

func TestMessagesMatchInOrder(t *testing.T) {
	t.Parallel()
	x, y := pair(t, Config{})
	ctx, w := patience(t), y.worker
	var messages []Message
	for i, size := range []int{0, 10, 100_000, 5, 1 << 20, 3} {
		messages = append(messages, Message{0x100 + uint64(i), random(size, uint64(i))})
	}
	sent := make(chan int)
	go func() {
		n, err := x.SendAll(ctx, messages)
		assert.NoError(t, err)
		sent <- n
	}()
	eventually(t, func() bool {
		got, ok := w.Probe(0x104, ExactTag)
		return ok && got.Len == 1<<20
	})
	for _, m := range messages {
		tag, got, err := w.RecvNew(ctx, 0x100, 0xf00, 1<<20)
		require.NoError(t, err)
		require.Equal(t, m.Tag, tag)
		require.True(t, bytes.Equal(m.Buf, got))
	}
	require.Equal(t, len(messages), <-sent)
	require.Zero(t, w.unexpected.Load())

	require.ErrorIs(t, x.SendSync(briefly(t), 1, make([]byte, 10)), context.DeadlineExceeded)
	_, _, err := w.RecvNew(ctx, 1, ExactTag, 9)
	require.ErrorIs(t, err, io.ErrShortBuffer)
	_, err = w.Recv(briefly(t), 0, AnyTag, nil)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	requireWorks(t, x, w)
}

func TestAFullWindowHoldsOnlyItsSenderBack(t *testing.T) {
	t.Parallel()
	const window, size = 1 << 20, 100_000
	x, y := pair(t, Config{Window: window})
	sent := 0
	for ; sent < 1000 && (y.link.in.stall() == flowing || x.link.out.backlog() == 0); sent++ {
		// A send that times out has been copied, and still arrives.
		data := random(size, uint64(sent))
		if err := x.Send(patienceOrBacklog(t, x), 1, data); err != nil {
			require.ErrorIs(t, err, context.Canceled)
		}
		clear(data)
	}
	require.Less(t, y.link.held.Load(), int64(window+2*size))
	requireWorks(t, connect(t, newWorker(t, Config{}), y.worker), y.worker)
	got := make([]byte, size)
	for i := range sent {
		_, err := y.worker.Recv(patience(t), 1, ExactTag, got)
		require.NoError(t, err)
		require.True(t, bytes.Equal(random(size, uint64(i)), got), "message %d of %d", i, sent)
	}
}

// patienceOrBacklog ends once a call has staged more than the socket takes.
func patienceOrBacklog(t *testing.T, c *Conn) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	out := &c.link.out
	before := out.staged.Load()
	go func() {
		for out.staged.Load() == before {
			time.Sleep(time.Millisecond)
		}
		cancel()
	}()
	return ctx
}

func TestAnEagerMessageMayExceedTheWindow(t *testing.T) {
	t.Parallel()
	x, y := byAddress(t, newWorker(t, Config{EagerLimit: 1 << 30}), newWorker(t, Config{Window: 100_000}))
	want := random(3<<20, 1)
	meanwhile(t, func(ctx context.Context) error { return x.Send(ctx, 1, want) })
	eventually(t, func() bool { return y.link.in.stall() == errFull })
	_, got, err := y.worker.RecvNew(patience(t), 1, ExactTag, len(want))
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, got))
}

func TestShortActiveMessagesOvertakeALongOneThatTheyBlock(t *testing.T) {
	t.Parallel()
	const count = 100
	begin, lengths := make(chan struct{}), make(chan int, count+2)
	x, y := pair(t, Config{Window: 10_000, Handlers: map[uint16]Handler{1: func(_ *Conn, _, data []byte) {
		<-begin
		lengths <- len(data)
	}}})
	ctx := patience(t)
	require.NoError(t, x.SendActive(ctx, 1, nil, nil))
	require.NoError(t, x.Flush(ctx))
	before := y.link.held.Load()
	meanwhile(t, func(ctx context.Context) error { return x.SendActive(ctx, 1, nil, make([]byte, 1<<20)) })
	eventually(t, func() bool { return y.link.held.Load() > before })
	for range count {
		require.NoError(t, x.SendActive(ctx, 1, nil, make([]byte, 100)))
	}
	close(begin)
	total := 0
	for range count + 2 {
		select {
		case n := <-lengths:
			total += n
		case <-ctx.Done():
			require.FailNow(t, "the handlers are stuck")
		}
	}
	require.Equal(t, 1<<20+count*100, total)
}

func TestAHandlerThatCanNeverBeAnsweredFails(t *testing.T) {
	t.Parallel()
	begin, failure := make(chan struct{}), make(chan error, 1)
	var once sync.Once
	x, y := pair(t, Config{Window: 1000, ConnectTimeout: time.Second, Handlers: map[uint16]Handler{1: func(c *Conn, _, _ []byte) {
		<-begin
		once.Do(func() { failure <- c.SendSync(context.Background(), 1, nil) })
	}}})
	for range 10 {
		require.NoError(t, x.SendRequest(patience(t), 1, nil, nil))
	}
	eventually(t, func() bool { return y.link.in.stall() == errFull })
	close(begin)
	require.ErrorContains(t, <-failure, "Config.Window")
}

func TestActiveMessagesPastTheLimitsAreRefused(t *testing.T) {
	t.Parallel()
	x, y := pair(t, Config{MaxActive: 1000, Handlers: map[uint16]Handler{1: func(*Conn, []byte, []byte) { t.Error("handled") }}})
	ctx := patience(t)
	require.ErrorIs(t, x.SendActive(ctx, 1, make([]byte, 1<<16), nil), ucs.ErrInvalid)
	require.ErrorIs(t, x.SendActive(ctx, 1, nil, make([]byte, 1<<20)), ucs.ErrCanceled)
	require.NoError(t, x.SendActive(ctx, 2, nil, nil))
	requireWorks(t, x, y.worker)
	require.NoError(t, x.SendActive(ctx, 1, nil, make([]byte, 1001)))
	<-y.Done()
	require.ErrorContains(t, y.Err(), "Config.MaxActive")
}

func TestAbandonedSendsAreBounded(t *testing.T) {
	t.Parallel()
	x, _ := byAddress(t, newWorker(t, Config{Window: 2 << 20}), newWorker(t, Config{}))
	for range 3 {
		require.NoError(t, x.Err())
		require.ErrorIs(t, x.Send(patienceOrBacklog(t, x), 1, make([]byte, 1<<20)), context.Canceled)
	}
	require.ErrorContains(t, x.Err(), "Config.Window")
}

func TestDeadlinesAndCloseInterruptCalls(t *testing.T) {
	t.Parallel()
	x, y := pair(t, Config{})
	require.NoError(t, x.SetDeadline(time.Now().Add(20*time.Millisecond)))
	buf := make([]byte, 4)
	_, err := x.Read(buf)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, x.SetDeadline(time.Time{}))
	_, err = y.Write([]byte("late"))
	require.NoError(t, err)
	_, err = io.ReadFull(x, buf)
	require.NoError(t, err)
	require.Equal(t, "late", string(buf))

	errs := make(chan error)
	go func() { _, err := x.Read(buf); errs <- err }()
	go func() { errs <- x.SendSync(context.Background(), 1, nil) }()
	go func() { _, err := x.worker.Recv(context.Background(), 0, AnyTag, nil); errs <- err }()
	eventually(t, func() bool { return x.link.sleepers.Load() == 2 && x.worker.receivers.Load() == 1 })
	require.NoError(t, x.worker.Close())
	for range 3 {
		require.ErrorIs(t, <-errs, ErrClosed)
	}
}

func TestCloseReportsWhatThePeerDidNotTake(t *testing.T) {
	t.Parallel()
	x, _ := byAddress(t, newWorker(t, Config{CloseTimeout: 100 * time.Millisecond}), newWorker(t, Config{Window: 1, CloseTimeout: time.Millisecond}))
	for range 2 {
		require.NoError(t, x.Send(patience(t), 1, nil))
	}
	require.ErrorIs(t, x.Close(), context.DeadlineExceeded)
}

func TestTransfers(t *testing.T) {
	t.Parallel()
	const blocks, size = 1000, 3000
	target, arrived := make([]byte, blocks*size), make(chan []byte, 1)
	x, y := pair(t, Config{Handlers: map[uint16]Handler{1: func(*Conn, []byte, []byte) { arrived <- bytes.Clone(target) }}})
	ctx := patience(t)
	_, remote := share(t, x, y.worker, target, RemoteAll)
	memory, err := x.worker.Allocate(len(target), 0)
	require.NoError(t, err)
	local := memory.Bytes()
	copy(local, random(len(local), 1))
	config := TransferConfig{Direction: Put, Remote: remote, Notification: &Notification{ID: 1}}
	for i := range blocks {
		config.Spans = append(config.Spans, Span{Buf: local[i*size:][:size], Offset: int64(i * size)})
	}
	put, err := x.StartTransfer(config)
	require.NoError(t, err)
	require.True(t, bytes.Equal(local, <-arrived))
	<-put.Done()

	config.Direction, config.Spans[5].Offset = Get, int64(len(target)-1)
	want := bytes.Clone(local)
	clear(local)
	clear(want[5*size:][:size])
	get, err := x.StartTransfer(config)
	require.NoError(t, err)
	require.ErrorIs(t, get.Wait(ctx), ucs.ErrInvalid)
	require.ErrorIs(t, get.Result(5), ucs.ErrInvalid)
	require.NoError(t, get.Result(6))
	require.True(t, bytes.Equal(want, local))
	require.NoError(t, x.Flush(ctx))
	require.Empty(t, arrived)

	// A peer that does not answer, and then does.
	y.link.in.mu.Lock()
	require.NoError(t, get.Start())
	require.ErrorIs(t, get.Start(), ucs.ErrBusy)
	eventually(t, func() bool { return x.asking.Load() == getsInFlight })
	require.ErrorIs(t, memory.Close(), ucs.ErrBusy)
	require.ErrorIs(t, get.Wait(briefly(t)), context.DeadlineExceeded)
	require.ErrorIs(t, get.Result(6), ucs.ErrCanceled)
	clear(local)
	y.link.in.mu.Unlock()
	require.NoError(t, remote.Get(ctx, make([]byte, 1), 0))
	require.True(t, bytes.Equal(make([]byte, len(local)), local), "written after the transfer had ended")
	require.NoError(t, get.Start())
	require.ErrorIs(t, get.Wait(ctx), ucs.ErrInvalid)
	require.True(t, bytes.Equal(want, local))
}

func TestShortCallsDoNotAllocate(t *testing.T) {
	x, y := pair(t, Config{})
	ctx, buf := patience(t), make([]byte, 100)
	_, remote := share(t, x, y.worker, make([]byte, len(buf)), RemoteAll)
	sent := make(chan struct{})
	go func() {
		for range sent {
			eventuallyWaiting(y.worker)
			assert.NoError(t, x.Send(ctx, 1, buf))
		}
	}()
	defer close(sent)
	got := make([]byte, len(buf))
	allocations := testing.AllocsPerRun(200, func() {
		sent <- struct{}{}
		_, err := y.worker.Recv(ctx, 1, ExactTag, got)
		if err := errors.Join(err, remote.Put(ctx, got, 0), remote.Get(ctx, got, 0), x.Flush(ctx)); err != nil {
			t.Error(err)
		}
	})
	if !raceorder.Enabled { // which makes sync.Pool drop what it is given
		require.Zero(t, allocations)
	}
}

// eventuallyWaiting returns once a receive is posted.
func eventuallyWaiting(w *Worker) {
	for waiting := false; !waiting; runtime.Gosched() {
		w.mu.Lock()
		waiting = w.matcher.Waiting()
		w.mu.Unlock()
	}
}

func TestAnotherWorkerAtTheSamePortIsNoticed(t *testing.T) {
	t.Parallel()
	address, err := newWorker(t, Config{}).Address()
	require.NoError(t, err)
	const uuidAt = 2
	address[uuidAt]++
	_, err = newWorker(t, Config{}).Connect(patience(t), address)
	require.ErrorIs(t, err, ucs.ErrStale)
}

func TestBadArguments(t *testing.T) {
	t.Parallel()
	for _, config := range []Config{{Window: -1}, {Interfaces: []string{"absent0"}}, {Cards: []string{"mlx5_0:one"}}} {
		_, err := NewWorker(config)
		require.ErrorIs(t, err, ucs.ErrInvalid)
	}
	x, _ := pair(t, Config{})
	w, ctx := x.worker, patience(t)
	own, err := w.Address()
	require.NoError(t, err)
	for _, address := range [][]byte{nil, own, own[:len(own)-1]} {
		_, err = w.Connect(ctx, address)
		require.ErrorIs(t, err, ucs.ErrInvalid)
	}
	_, err = w.Register(nil, RemoteRead)
	require.ErrorIs(t, err, ucs.ErrInvalid)
	_, err = w.Register(make([]byte, 1), ReadOnly|RemoteWrite)
	require.ErrorIs(t, err, ucs.ErrInvalid)
	_, err = x.Open(1<<40, 8, []byte{1})
	require.ErrorIs(t, err, ucs.ErrInvalid)
	remote, err := x.Open(1<<40, 16, make([]byte, 9))
	require.NoError(t, err)
	require.ErrorIs(t, remote.Put(ctx, make([]byte, 8), 9), ucs.ErrInvalid)
	require.ErrorIs(t, remote.Get(ctx, make([]byte, 8), -1), ucs.ErrInvalid)
	_, err = remote.FetchAdd(ctx, 4, 1)
	require.ErrorIs(t, err, ucs.ErrInvalid)
	require.NoError(t, x.Flush(ctx))
}
