package ucttest

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

const echoID = 7

// sendSoon sends header now, or from the pending queue.
func sendSoon(t require.TestingT, ep *uct.Endpoint, header uint64) {
	run := func() uct.Outcome {
		if errors.Is(ep.AmShort(echoID, header, nil), ucs.ErrNoResource) {
			return uct.Blocked
		}
		return uct.Finished
	}
	if run() == uct.Blocked {
		require.NoError(t, ep.Enqueue(&uct.Request{Run: run}))
	}
}

var startEcho = Remote(func(n *Node, _ None) None {
	n.handle(echoID, func(m uct.Message) { sendSoon(n.T, n.Endpoints[0], binary.LittleEndian.Uint64(m.Data)) })
	return None{}
})

// Both sides sleep at every chance, with keepalive off so that no timer can
// rescue them.
func testNoLostWakeUps(t *testing.T, s Subject) {
	p := NewPair(t, s)
	startEcho(p.Peer, None{})
	p.Peer.Detach()
	random := rand.New(rand.NewPCG(3, 4))
	gap := func() { // lets the event fall before, during and after arming
		for start, d := time.Now(), time.Duration(random.IntN(1<<random.IntN(17))); time.Since(start) < d; {
			continue
		}
	}

	t.Log("a message wakes its receiver")
	var echoed uint64
	p.handle(echoID, func(m uct.Message) { echoed = binary.LittleEndian.Uint64(m.Data) })
	for i := range uint64(s.rounds(1000)) {
		sendSoon(t, p.Endpoint, i+1)
		p.sleepUntil("an echo", func() bool { return echoed == i+1 }, gap)
	}

	t.Log("returned resources wake a blocked sender")
	out, count := &stream{ep: p.Endpoint}, s.rounds(10_000)
	require.NoError(t, p.Endpoint.Enqueue(out.upTo(count)))
	p.sleepUntil("room to send", func() bool { return out.sent == count }, gap)

	t.Log("a completion wakes its owner")
	var comp ucs.Completion
	ops := p.operations(p.window(GoSlice, 64))
	for i := range s.rounds(200) {
		p.Post(func() error { return ops[i%len(ops)].post(p.Endpoint, &comp) })
		p.sleepUntil(ops[i%len(ops)].name, func() bool { return comp.Pending() == 0 }, gap)
		require.NoError(t, p.Endpoint.Flush(uct.FlushScope(i%2), &comp))
		p.sleepUntil("a flush", func() bool { return comp.Pending() == 0 }, gap)
	}
	require.NoError(t, comp.Err())
	p.awaitDelivery(out)
}

// idle sleeps in the worker for d, and returns how often it woke.
func (p *Pair) idle(d time.Duration) (wakeUps int) {
	ctx, cancel := context.WithTimeout(p.t.Context(), d)
	defer cancel()
	for ; ; wakeUps++ {
		p.Worker.Progress()
		if err := p.Worker.Wait(ctx); err != nil {
			require.ErrorIs(p.t, err, context.DeadlineExceeded)
			return wakeUps
		}
	}
}

// useOneThread shows a transport that spins, or blocks the only thread.
var useOneThread = Remote(func(*Node, None) int { return runtime.GOMAXPROCS(1) })

var cpuTime = Remote(func(n *Node, _ None) time.Duration {
	var usage syscall.Rusage
	require.NoError(n.T, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
})

// With default settings a worker sleeps, before and after a peer leaves.
func testIdleWorker(t *testing.T, s Subject) {
	p := NewPairWith(t, s, uct.InterfaceConfig{})
	leaving := p.Connect(p.Peer)
	p.Works(p.Endpoint)
	p.Works(leaving)
	p.flush(p.Interface, uct.FlushRemote)
	p.Peer.Detach()
	p.checkIdle()
	if s.Process != nil {
		useOneThread(p.Peer, None{})
	}
	require.NoError(t, leaving.Close())
	p.checkIdle()
	p.Works(p.Endpoint)
}

// checkIdle counts this side's wake-ups and, in a process that does nothing else,
// the peer's CPU time. What the last step left to do may spoil the first tries.
func (p *Pair) checkIdle() {
	p.t.Helper()
	var wakeUps int
	var used time.Duration
	for window := time.Duration(p.subject.rounds(100)) * time.Millisecond; window < patience; window *= 2 {
		if p.subject.Process == nil {
			wakeUps = p.idle(window)
		} else {
			before := cpuTime(p.Peer, None{})
			wakeUps = p.idle(window)
			used = cpuTime(p.Peer, None{}) - before
		}
		if wakeUps <= 5+int(window/(50*time.Millisecond)) && used < window/100 {
			return
		}
	}
	p.t.Fatalf("while idle this side woke %d times, and the peer used %v of CPU", wakeUps, used)
}
