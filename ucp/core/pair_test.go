package core_test

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/uct"
)

// sizes lie on both sides of each change of protocol.
var sizes = []int{0, 1, 8, 112, 113, 1000, 4060, 8192, 8193, 16<<10 - 1, 16 << 10, 64 << 10, 128 << 10, 256 << 10, 256<<10 + 1, 1<<20 + 3}

// A pair is two workers with an endpoint each, driven by the test's goroutine.
type pair struct {
	testing.TB
	bed      testbed.Bed
	workers  []*core.Worker
	wa, wb   *core.Worker
	a, b     *core.Endpoint
	deadline time.Time
}

func newPair(tb testing.TB, bed testbed.Bed, config core.Config) *pair {
	p := &pair{TB: tb, bed: bed, deadline: time.Now().Add(time.Minute)}
	p.wa, p.wb = p.newWorker(config), p.newWorker(config)
	p.a, p.b = p.wa.NewEndpoint(core.EndpointConfig{}), p.wb.NewEndpoint(core.EndpointConfig{})
	p.connect(p.a, p.b)
	return p
}

func (p *pair) newWorker(config core.Config) *core.Worker {
	config.Transports = []uct.Transport{core.OnDevice(p.bed.Transport, p.bed.Device)}
	w, err := core.NewWorker(config)
	require.NoError(p, err)
	p.Cleanup(func() { require.NoError(p, w.Close()) })
	p.workers = append(p.workers, w)
	return w
}

func (p *pair) offer(ep *core.Endpoint) []byte {
	offer, err := ep.Offer(p.bed.Transport.Name())
	require.NoError(p, err)
	return offer
}

func (p *pair) connect(a, b *core.Endpoint) {
	fromA, fromB := p.offer(a), p.offer(b)
	require.NoError(p, a.Connect(fromB))
	require.NoError(p, b.Connect(fromA))
}

func (p *pair) progress() {
	events := 0
	for _, w := range p.workers {
		events += w.Progress()
	}
	if events == 0 {
		runtime.Gosched()
		if time.Now().After(p.deadline) {
			p.Fatal("no progress")
		}
	}
}

func (p *pair) until(done func() bool) {
	for !done() {
		p.progress()
	}
}

// wait returns the error of a request once it has ended.
func (p *pair) wait(r *core.Request) error {
	for r.Pending() {
		p.progress()
	}
	return r.Err()
}

func (p *pair) succeed(requests ...*core.Request) {
	p.Helper()
	for _, r := range requests {
		require.NoError(p, p.wait(r))
	}
}

// post returns the request of an operation that was accepted.
func (p *pair) post(operation func(*core.Request) error) *core.Request {
	p.Helper()
	r := new(core.Request)
	require.NoError(p, operation(r))
	return r
}

func (p *pair) send(tag uint64, buf []byte) *core.Request {
	return p.post(func(r *core.Request) error { return p.a.Send(tag, buf, r) })
}

func (p *pair) recv(tag, mask uint64, buf []byte) *core.Request {
	return p.post(func(r *core.Request) error { return p.wb.Recv(tag, mask, buf, r) })
}

// arrived waits until a message with the tag is unexpected at b.
func (p *pair) arrived(tag uint64) {
	p.until(func() bool { _, ok := p.wb.Probe(tag, exact); return ok })
}

// roundTrip returns when each side has seen all that the other had posted.
func (p *pair) roundTrip() {
	const tag = 0xfeed_0000_0000
	sent := p.post(func(r *core.Request) error { return p.a.SendSync(tag, nil, r) })
	p.succeed(p.recv(tag, exact, nil), sent)
}

func (p *pair) allocate(w *core.Worker, size int, access uct.Access) *core.Memory {
	m, err := w.Allocate(size, access)
	require.NoError(p, err)
	return m
}

// open gives a access to memory of b's.
func (p *pair) open(m *core.Memory) *core.Remote {
	key, err := p.b.Share(m)
	require.NoError(p, err)
	remote, err := p.a.Open(key)
	require.NoError(p, err)
	return remote
}

// buffer returns a Go slice or, if inPlace, library memory.
func (p *pair) buffer(w *core.Worker, size int, inPlace bool) []byte {
	if inPlace {
		return p.allocate(w, size, uct.RemoteRead).Bytes()
	}
	return make([]byte, size)
}
