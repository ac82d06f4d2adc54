package uct_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// These tests are of what no transport has a part in. The conformance suite, in
// package ucttest, has the rest.

func connected(t testing.TB) *uct.Endpoint {
	ep, closeAll := loopback()
	t.Cleanup(closeAll)
	return ep
}

func drain(w *uct.Worker) {
	for w.Progress() > 0 {
		continue
	}
}

func TestCallbacksCannotWait(t *testing.T) {
	ep := connected(t)
	w, calls := ep.Interface().Worker(), 0
	require.NoError(t, ep.Interface().SetHandler(1, func(uct.Message) {
		calls++
		require.Zero(t, w.Progress())
		for _, err := range []error{
			w.Wait(t.Context()), w.ProgressUntil(t.Context(), func() bool { return false }),
			ep.Await(t.Context(), new(ucs.Completion)), ep.Shutdown(t.Context()), w.Close(),
		} {
			require.ErrorIs(t, err, ucs.ErrBusy)
		}
	}))
	require.NoError(t, ep.AmShort(1, 0, nil))
	drain(w)
	require.Equal(t, 1, calls)
	require.NoError(t, ep.Err())
}

func TestWorkerSurvivesAPanickingHandler(t *testing.T) {
	ep := connected(t)
	var got []byte
	require.NoError(t, ep.Interface().SetHandler(1, func(m uct.Message) {
		got = append(got, m.Data[0])
		if len(got) == 2 {
			panic("handler")
		}
	}))
	for i := range uint64(4) {
		require.NoError(t, ep.AmShort(1, i, nil))
	}
	require.Panics(t, func() { drain(ep.Interface().Worker()) })
	drain(ep.Interface().Worker())
	require.Equal(t, []byte{0, 1, 2, 3}, got)
}

func TestWaitEndsOnWakeContextAndClose(t *testing.T) {
	w := connected(t).Interface().Worker()
	w.Wake()
	require.NoError(t, w.Wait(t.Context()), "a wake-up before the sleep counts")
	time.AfterFunc(time.Millisecond, w.Wake)
	require.NoError(t, w.Wait(t.Context()))

	for range 2 {
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		require.ErrorIs(t, w.ProgressUntil(ctx, nil), context.DeadlineExceeded)
		require.ErrorIs(t, w.Wait(ctx), context.DeadlineExceeded)
		cancel()
	}

	require.NoError(t, w.Close())
	w.Wake()
	require.ErrorIs(t, w.Wait(t.Context()), ucs.ErrClosed)
	require.ErrorIs(t, w.Sleep(t.Context()), ucs.ErrClosed)
	require.ErrorIs(t, w.ProgressUntil(t.Context(), nil), ucs.ErrClosed)
}

func TestTimersWakeTheWorkerAndFireOnce(t *testing.T) {
	w := connected(t).Interface().Worker()
	fired := map[string]int{}
	timer := func(name string) *uct.Timer { return w.NewTimer(func() { fired[name]++ }) }
	stopped, postponed, plain := timer("stopped"), timer("postponed"), timer("plain")
	stopped.Reset(0)
	stopped.Stop()
	postponed.Reset(0)
	postponed.Reset(time.Hour)
	w.NewTimer(nil).Reset(0)
	plain.Reset(5 * time.Millisecond)
	require.NoError(t, w.ProgressUntil(t.Context(), func() bool { return fired["plain"] > 0 }))
	drain(w)
	require.Equal(t, map[string]int{"plain": 1}, fired)

	var again *uct.Timer
	again = w.NewTimer(func() { fired["again"]++; again.Reset(-1) })
	again.Reset(0)
	require.NoError(t, w.ProgressUntil(t.Context(), func() bool { return fired["again"] >= 3 }), "Progress returns between firings")
}

func TestChainOfCompletionsCannotHoldProgress(t *testing.T) {
	ep, ends := connected(t), 0
	comp := new(ucs.Completion)
	comp.Done = func(error) {
		ends++
		if ep.Err() == nil {
			require.NoError(t, ep.Flush(uct.FlushLocal, comp))
		}
	}
	require.NoError(t, ep.Flush(uct.FlushLocal, comp))
	for i := range 3 {
		require.Equal(t, i, ends)
		require.Positive(t, ep.Interface().Worker().Progress())
	}
	require.NoError(t, ep.Close())
	require.Zero(t, comp.Pending())
}

func TestEndpointsTakeTurns(t *testing.T) {
	iface := connected(t).Interface()
	var order string
	for _, name := range "abc" {
		ep, turns := must(iface.Connect(iface.Address(), uct.EndpointConfig{})), 0
		r := &uct.Request{Run: func() uct.Outcome {
			order += string(name)
			turns++
			if turns > int(name-'a') {
				return uct.Finished
			}
			return uct.Yielded
		}}
		require.NoError(t, ep.Enqueue(r))
		for _, bad := range []*uct.Request{r, nil, {}} {
			require.ErrorIs(t, ep.Enqueue(bad), ucs.ErrInvalid)
		}
	}
	drain(iface.Worker())
	require.Equal(t, "abcbcc", order)
}

func TestPurgeSparesTheRunningRequest(t *testing.T) {
	ep := connected(t)
	var events []string
	request := func(name string, run func()) *uct.Request {
		return &uct.Request{
			Run:     func() uct.Outcome { run(); events = append(events, name+" ran"); return uct.Finished },
			Dropped: func(error) { events = append(events, name+" dropped") },
		}
	}
	require.NoError(t, errors.Join(ep.Enqueue(request("first", ep.Purge)), ep.Enqueue(request("second", nil))))
	drain(ep.Interface().Worker())
	require.Equal(t, []string{"second dropped", "first ran"}, events)
	require.NoError(t, ep.AmShort(1, 0, nil))
}

func TestUnknownOutcomeDropsItsRequest(t *testing.T) {
	ep := connected(t)
	var dropped error
	require.NoError(t, ep.Enqueue(&uct.Request{Run: func() uct.Outcome { return uct.Blocked + 1 }, Dropped: func(err error) { dropped = err }}))
	ep.Interface().Worker().Progress()
	require.ErrorIs(t, dropped, ucs.ErrInvalid)
	require.NoError(t, ep.AmShort(1, 0, nil))
}

func TestHandlerCanBeCalledWithoutAnInterface(t *testing.T) {
	m := uct.Message{Data: []byte("kept")}
	m.Enough()
	kept := m.Keep()
	clear(m.Data)
	require.Equal(t, "kept", string(kept.Data))
	kept.Release()
}

func TestRegions(t *testing.T) {
	ep := connected(t)
	domain, mapped := ep.Interface().Domain(), mem.Live()
	for _, bad := range []struct {
		size   int
		access uct.Access
	}{{0, 0}, {-1, 0}, {1, 0x80}, {1, uct.ReadOnly | uct.RemoteWrite}, {1, uct.ReadOnly | uct.RemoteAtomic}} {
		_, err := domain.Allocate(bad.size, bad.access)
		require.ErrorIs(t, err, ucs.ErrInvalid, "%+v", bad)
	}

	region := must(domain.Allocate(64, uct.RemoteAll))
	key := must(domain.UnpackKey(must(region.PackKey())))
	require.ErrorIs(t, ep.GetZcopy(region.Bytes(), must(domain.Register(region.Bytes(), uct.ReadOnly)), key, 0, nil), ucs.ErrInvalid)
	foreign := must(connected(t).Interface().Domain().Register(make([]byte, 8), 0))
	require.ErrorContains(t, ep.PutZcopy(foreign.Bytes(), foreign, key, 0, nil), "another domain")

	// Alignment is that of the target's memory, not of the offset.
	skewed := must(domain.UnpackKey(must(must(domain.Register(region.Bytes()[3:], uct.RemoteAtomic)).PackKey())))
	require.ErrorIs(t, ep.AtomicPost64(uct.AtomicAdd, 1, skewed, 8), ucs.ErrInvalid)
	require.NoError(t, ep.AtomicPost64(uct.AtomicAdd, 1, skewed, 5))
	require.EqualValues(t, 1, *mem.Uint64(region.Bytes()[8:]))

	require.True(t, driver.RegionOf(region).Retain())
	require.ErrorIs(t, region.Close(), ucs.ErrBusy)
	driver.RegionOf(region).Release()
	require.NoError(t, ep.Interface().Close())
	require.NoError(t, domain.Close())
	require.False(t, driver.RegionOf(region).Retain(), "the domain closes its regions")
	require.Equal(t, mapped, mem.Live())
	require.True(t, region.Bytes() == nil, "freed memory is not handed out")
}

func TestTracesReadAsSentences(t *testing.T) {
	plain := connected(t).Interface()
	var lines []string
	iface := must(plain.Domain().OpenInterface(plain.Worker(), uct.InterfaceConfig{
		Tracer: func(trace uct.Trace) { lines = append(lines, trace.String()) },
	}))
	ep, region := must(iface.Connect(iface.Address(), uct.EndpointConfig{})), must(iface.Domain().Register([]byte("ABCD"), uct.RemoteWrite))
	_, err := ep.AmBcopy(2, 9, func(dst []byte) int { return copy(dst, "b") })
	require.NoError(t, errors.Join(err,
		ep.AmShort(1, 0x0201, []byte("a")),
		ep.AmZcopy(3, []byte("c"), []uct.IOV{{Buf: region.Bytes(), Region: region}}, nil),
		ep.PutShort([]byte("d"), must(iface.Domain().UnpackKey(must(region.PackKey()))), 3),
		ep.Fence()))
	drain(iface.Worker())
	require.Equal(t, []string{
		"send am_bcopy id 2 len 1 data 62",
		"send am_short id 1 len 9 data 010200000000000061",
		"send am_zcopy id 3 len 5 data 6341424344",
		"send put_short offset 3 len 1",
		"send fence",
		"recv am id 2 len 1 data 62",
		"recv am id 1 len 9 data 010200000000000061",
		"recv am id 3 len 5 data 6341424344",
	}, lines)
	require.Equal(t, "add,and,or,xor,swap,cswap op(99) op(99)", fmt.Sprint(uct.AllAtomics, uct.Op(99), uct.AtomicOp(99)))
}

// A condition may post, so it must not run again once it has held.
func TestProgressUntilStopsAtTheFirstTrue(t *testing.T) {
	w, err := uct.NewWorker()
	require.NoError(t, err)
	for holdsAt := 1; holdsAt < 3; holdsAt++ {
		calls := 0
		require.NoError(t, w.ProgressUntil(t.Context(), func() bool {
			calls++
			return calls >= holdsAt
		}))
		require.Equal(t, holdsAt, calls)
	}
	require.NoError(t, w.Close())
}
