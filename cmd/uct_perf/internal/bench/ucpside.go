package bench

import (
	"context"
	"errors"
	"time"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/uct"
)

// ucpSide is one side of a test of the protocol layer.
type ucpSide struct {
	spinner
	post            func(m *slot, number uint64, r *core.Request) error
	sends, receives window
	mask            uint64

	worker *core.Worker
	// ep sends and incoming receives. They differ only in loopback.
	ep, incoming *core.Endpoint
	offer        []byte
	target       *core.Memory // nil unless the test is one-sided
	watch, lone  core.Request
}

// A window is a ring of the requests that may be unfinished together.
type window struct {
	next *windowEntry // the one that has waited longest
}

type windowEntry struct {
	slot      *slot // of the operation that has yet to be reaped, or nil
	following *windowEntry
	core.Request
}

func newWindow(size int) window {
	entries := make([]windowEntry, size)
	for i := range entries {
		entries[i].following = &entries[(i+1)%size]
	}
	return window{&entries[0]}
}

// openUCP opens the transport, and settles p's device.
func openUCP(ctx context.Context, transport uct.Transport, p *Params, r role) (_ side, err error) {
	if !p.Layout.gathers() && !p.Layout.scatters() {
		p.Layout = Auto
	}
	planned, err := newBuffers(p, r)
	if err != nil {
		return nil, err
	}
	s := &ucpSide{mask: ^uint64(0), sends: newWindow(p.Window()), receives: newWindow(p.Window())}
	if p.Wildcard {
		s.mask = 0
	}
	s.worker, err = core.NewWorker(core.Config{
		Transports: []uct.Transport{core.OnDevice(transport, p.Device)},
		MaxActive:  min(p.Size(), 1<<30),
	})
	if err != nil {
		return nil, err
	}
	s.ctx, s.fail = context.WithCancelCause(ctx)
	s.buffers, s.progress = planned, s.worker.Progress
	if err := s.open(); err != nil {
		return nil, errors.Join(err, s.close())
	}
	return s, nil
}

func (s *ucpSide) open() (err error) {
	p := s.params
	s.ep = s.worker.NewEndpoint(core.EndpointConfig{})
	s.incoming = s.ep
	s.offer, err = s.ep.Offer(p.Transport)
	if err != nil {
		return err
	}
	device := s.ep.Link().Interface().Domain().Device()
	p.Device, s.onModel = device.Name, device.Model
	s.worker.SetHandler(uint16(dataID), s.handler())
	s.worker.SetHandler(uint16(endID), func(*core.Endpoint, []byte) bool {
		s.ended = true
		return true
	})
	if p.Sleep && (p.Test.op != opPut || p.Test.shape != pingPong) { // a put wakes nobody
		s.progress = s.progressOrSleep
	}
	s.watch.Done = func(r *core.Request) { s.fail(r.Err()) }
	if err := errors.Join(s.ep.Watch(&s.watch), s.allocate()); err != nil || p.Test.op != opAm {
		return err
	}
	return mem.CheckRoom(max(1, 4*p.Size())) // two messages on the heap, each rounded up
}

func (s *ucpSide) allocate() error {
	size, access := s.areaSize(), s.params.Test.op.access()
	if s.params.GoMemory {
		areas, err := fromHeap(2 * size)
		if err != nil {
			return err
		}
		s.attach(areas[:size], areas[size:])
		if access != 0 {
			s.target, err = s.worker.Register(s.exposed, access)
		}
		return err
	}
	// A receiver gets a long message from the sender's memory, if it may read that.
	local, err := s.worker.Allocate(size, uct.RemoteRead)
	if err != nil {
		return err
	}
	exposed, err := s.worker.Allocate(size, access)
	if err != nil {
		return err
	}
	if access != 0 {
		s.target = exposed
	}
	s.attach(local.Bytes(), exposed.Bytes())
	return nil
}

func (s *ucpSide) handler() core.Handler {
	keep := s.params.Verify || s.params.CopyActive || s.params.Layout.scatters()
	return func(_ *core.Endpoint, data []byte) bool {
		s.arrived++
		if keep {
			s.land(data)
		}
		return true
	}
}

// napTime bounds a sleep, so that a sleeping test times out too.
const napTime = 100 * time.Millisecond

func (s *ucpSide) progressOrSleep() int {
	events := s.worker.Progress()
	if events > 0 || !s.worker.Arm() {
		return events
	}
	alarm := time.AfterFunc(napTime, s.worker.Wake)
	if s.worker.Sleep(s.ctx) != nil || !alarm.Stop() {
		s.polls |= pollsPerPause - 1 // pause now
	}
	return 0
}

func (s *ucpSide) address() []byte { return s.offer }

func (s *ucpSide) connect(peer []byte) (key []byte, err error) {
	if s.role == loopback {
		s.incoming = s.worker.NewEndpoint(core.EndpointConfig{})
		peer, err = s.incoming.Offer(s.params.Transport)
		if err != nil {
			return nil, err
		}
		if err := s.incoming.Connect(s.offer); err != nil {
			return nil, err
		}
	}
	if err := s.ep.Connect(peer); err != nil || s.target == nil {
		return nil, err
	}
	return s.incoming.Share(s.target)
}

func (s *ucpSide) aim(key []byte) (err error) {
	if s.params.TagOffload && !s.ep.Link().OffloadsTags() {
		return unsupportedf("one of the two devices does not offload tag matching")
	}
	var remote *core.Remote
	if s.target != nil {
		remote, err = s.ep.Open(key)
		if err != nil {
			return err
		}
	}
	post := s.poster(remote)
	s.post = post
	if s.params.Layout.gathers() {
		s.post = func(m *slot, number uint64, r *core.Request) error {
			m.gather()
			return post(m, number, r)
		}
	}
	return nil
}

// tag is that of every tagged message.
const tag = 0x1337

func (s *ucpSide) poster(remote *core.Remote) func(*slot, uint64, *core.Request) error {
	ep, test := s.ep, s.params.Test
	code, _ := test.op.atomic()
	size := uint8(s.params.Size())
	switch {
	case test.op == opTag:
		return func(m *slot, _ uint64, r *core.Request) error { return ep.Send(tag, m.local, r) }
	case test.op == opTagSync:
		return func(m *slot, _ uint64, r *core.Request) error { return ep.SendSync(tag, m.local, r) }
	case test.op == opStream:
		return func(m *slot, _ uint64, r *core.Request) error { return ep.Write(m.local, r) }
	case test.op == opAm:
		return func(m *slot, _ uint64, r *core.Request) error { return ep.SendActive(uint16(dataID), m.local, r) }
	case test.op == opGet:
		return func(m *slot, _ uint64, r *core.Request) error { return remote.Get(m.local, m.offset, r) }
	case test.op == opPut && test.shape == pingPong:
		return func(m *slot, number uint64, r *core.Request) error {
			*m.last = byte(number)
			return remote.Put(m.local, m.offset, r)
		}
	case test.op == opPut:
		return func(m *slot, _ uint64, r *core.Request) error { return remote.Put(m.local, m.offset, r) }
	case test.op == opAdd:
		return func(m *slot, _ uint64, r *core.Request) error {
			return remote.Post(uct.Atomic{Op: code, Size: size, Value: m.word}, m.offset, r)
		}
	}
	return func(m *slot, _ uint64, r *core.Request) error {
		return remote.Atomic(uct.Atomic{Op: code, Size: size, Value: m.word, Compare: m.compare}, m.offset, r)
	}
}

func (s *ucpSide) await(ctx context.Context) {
	_ = s.worker.ProgressUntil(ctx, func() bool { return false }) // it ends with ctx
}

func (s *ucpSide) close() error {
	s.fail(nil)
	return s.worker.Close()
}
