package ucp

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"sync"

	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/uct"
)

// This file joins a session to its rails, which move data between the two sides' memories
// beside the link: by RDMA, or over several network interfaces. Whatever they cannot
// carry, they divert, and the peer's CPU then serves it over the link.

// A railPeer is a session as its rails see it. Its methods take the locks themselves.
type railPeer session

func (p *railPeer) Tell(message []byte) {
	s := (*session)(p)
	s.in.Lock()
	defer s.in.Unlock()
	s.attend() // somebody must read the answer
	s.sendSignal(message)
	s.flushIfDue()
}

func (p *railPeer) Memory(id uint64) *fabric.Memory {
	s := (*session)(p)
	s.in.Lock()
	defer s.in.Unlock()
	if loan, lent := s.loans[id]; lent {
		return loan.memory
	}
	m := findMemory(id)
	if m == nil || s.err != nil {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed {
		return nil
	}
	s.noteBorrower(m)
	return m.registered
}

// onRails returns the memory as rails know it, or nil for nil.
func (m *Memory) onRails() *fabric.Memory {
	if m == nil {
		return nil
	}
	return m.registered
}

// openRails gives a new session the rails of its link, if that has any.
func (s *session) openRails() {
	if l, ok := s.link.(*fabric.Link); ok {
		s.rails = l.Rails((*railPeer)(s), ipOf(s.remote))
	} else if s.shared == nil && s.config.Devices[s.path.Transport] != "" {
		s.rails = s.fabric.Rails(s.path.Transport, (*railPeer)(s), ipOf(s.remote))
	}
}

func ipOf(address net.Addr) netip.Addr {
	if tcp, ok := address.(*net.TCPAddr); ok {
		return tcp.AddrPort().Addr().Unmap()
	}
	return netip.Addr{}
}

// oneSided reports whether the session reaches the peer's memory by RDMA.
func (s *session) oneSided() bool { return s.rails != nil && s.rails.OneSided() }

// sendSignal needs the inbound lock.
func (s *session) sendSignal(message []byte) {
	s.out.Lock()
	defer s.out.Unlock()
	if len(s.out.queue) > maxQueue {
		s.in.failure = wire.Violation("signals without reading their answers")
	}
	if s.err == nil {
		s.enqueue(wire.Frame{Type: wire.Signal}, message)
		s.in.flushDue = true
	}
}

// A signalSink gathers the payload of a Signal. It runs under the inbound lock.
type signalSink struct {
	message []byte
	got     int
}

func (s *session) onSignal(f *wire.Frame) error {
	if f.Length > fabric.MaxSignal {
		return wire.Violation("a signal of %d bytes", f.Length)
	}
	s.attend()
	s.in.sink = &signalSink{message: make([]byte, f.Length)}
	return nil
}

func (k *signalSink) land(s *session, n int) int {
	n = s.read(k.message[k.got:][:n])
	k.got += n
	return n
}

func (k *signalSink) landed(s *session) {
	var answer []byte
	var err error
	if s.rails != nil {
		err = s.rails.Receive(k.message)
	} else {
		answer, err = fabric.Decline(k.message)
	}
	if err != nil {
		s.in.failure = err
	} else if answer != nil {
		s.sendSignal(answer)
	}
}

func isDiversion(err error) bool {
	_, diverted := err.(*fabric.Diversion) //nolint:errorlint // it is never wrapped
	return diverted
}

// register starts to register shared memory with the session's device, and waits for that
// unless ctx ends. The peer's Open then finds it ready, and Path says if it has failed.
func (s *session) register(ctx context.Context, m *Memory) error {
	done := make(chan struct{})
	go func() {
		defer close(done)
		s.rails.Register(m.registered)
	}()
	select {
	case <-done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// joinRails lets the rails carry the accesses to a memory that has just been opened.
func (m *Remote) joinRails(ctx context.Context) error {
	rails := m.session.rails
	m.railed = rails.Remote(m.key)
	if !rails.OneSided() || m.access == 0 {
		return nil
	}
	err := rails.FetchKey(m.railed, ctx)
	switch {
	case errors.Is(err, fabric.ErrMemoryGone):
		err = errRefused
	case err == nil || isDiversion(err):
		return nil
	}
	rails.Release(m.railed)
	return err
}

var jobs = sync.Pool{New: func() any { return new(fabric.Job) }}

// deviceAtomic has the peer's device apply an atomic, or else its CPU.
func (m *Remote) deviceAtomic(ctx context.Context, a uct.Atomic, offset int64) (uint64, error) {
	inset := (int64(m.inset) + offset) % 8
	if inset%int64(a.Size) != 0 {
		return 0, errMisaligned
	}
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	whole := inset <= offset && offset-inset+8 <= int64(m.size)
	job := jobs.Get().(*fabric.Job)
	defer jobs.Put(job)
	old, err := m.session.rails.Atomic(job, a, fabric.Word{Remote: m.railed, Offset: uint64(offset), Inset: uint64(inset), Whole: whole}, ctx)
	if isDiversion(err) {
		return m.servedAtomic(ctx, a, offset)
	}
	return old, err
}
