package ucp

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// A relay is a buffer on a GPU that both ends of a connection map. It belongs to the side
// that asks for accesses. For a get, the owner of the memory copies to the relay and answers,
// and the asking side copies from it; a put goes the other way. So the bytes never leave the
// GPUs, and the asking side reaches nothing that its descriptors do not open.

const (
	relaySize = 64 << 20
	// An entry of a Relay frame is key:8 offset:8 place:4 length:4, where place is in the relay.
	relayEntry = 24
)

// relayState is a session's part in this. The inbound lock guards it.
type relayState struct {
	own     *device.Shared
	busy    bool // a load is in own, or the peer may still touch it
	waiters list[relayWaiter]

	peers   *device.Shared
	request relaySink
	serving bool
}

type relayWaiter struct {
	waiter
	turn place[relayWaiter]
}

// relay moves the load. It sets the errors of parts that fail alone.
func (g *gpuBatch) relay() error {
	s, gpu := g.session, g.route.gpu
	relay, err := s.takeRelay(g.lim, gpu)
	if err != nil {
		return err
	}
	defer relay.Leave()
	le := binary.LittleEndian
	entries, at := make([]byte, 0, len(g.load)*relayEntry), 0
	g.copies = g.copies[:0]
	for i := range g.load {
		part := &g.load[i]
		remote, offset := g.target(part)
		at = device.Align(at, part.Address)
		entries = le.AppendUint64(le.AppendUint64(entries, remote.key), uint64(offset))
		entries = le.AppendUint32(le.AppendUint32(entries, uint32(at)), uint32(part.Len))
		g.copies = append(g.copies, device.Between(part.Address, relay.Address+uint64(at), part.Len, g.direction == Get))
		at += part.Len
	}
	if g.direction == Put {
		if err := gpu.Copy(g.copies); err != nil {
			s.releaseRelay()
			return err
		}
	}
	statuses, err := g.askRelay(entries)
	if err != nil {
		return err
	}
	defer s.releaseRelay()
	landed := g.copies[:0]
	for i, status := range statuses {
		switch wire.Status(status) {
		case wire.OK:
			landed = append(landed, g.copies[i])
		case wire.NoRelay:
			g.load[i].Err = errMustStage
		default:
			g.load[i].Err = accessError(wire.Status(status))
		}
	}
	if g.direction == Put {
		return nil
	}
	return gpu.Copy(landed)
}

// askRelay has the peer do its half, and returns each entry's status. If it fails, it sees
// to releasing the relay.
func (g *gpuBatch) askRelay(entries []byte) ([]byte, error) {
	s, statuses := g.session, make([]byte, len(g.load))
	o := newOp(statuses)
	s.in.Lock()
	defer s.in.Unlock()
	s.expect(o)
	s.out.Lock()
	s.enqueue(wire.Frame{Type: wire.Relay, Code: uint16(g.direction), ID: o.id}, entries)
	s.flush()
	s.out.Unlock()
	err := s.awaitEnded(g.lim, o)
	if err != nil && s.err == nil && g.direction == Put && g.patience > 0 {
		ctx, cancel := context.WithTimeout(context.Background(), g.patience)
		defer cancel()
		if s.awaitEnded(ctx, o) != nil {
			err = errUnanswered(err, g.patience)
		}
	}
	if err == nil && (o.status != wire.OK || o.n != len(statuses)) {
		err = wire.Violation("%d statuses for %d accesses", o.n, len(statuses))
	}
	if err == nil {
		o.free()
		return statuses, nil
	}
	go func() { // the peer may still be using the relay
		s.in.Lock()
		_ = s.awaitEnded(noLimit, o) // or the session has ended
		s.forget(o)
		s.in.Unlock()
		o.free()
		s.releaseRelay()
	}()
	return nil, err
}

// awaitEnded needs the inbound lock.
func (s *session) awaitEnded(lim limit, o *op) (err error) {
	for err == nil && !o.ended {
		err = s.awaitAnswer(lim, o)
	}
	return err
}

// takeRelay waits for this side's relay, and returns it entered. The caller has it until
// releaseRelay.
func (s *session) takeRelay(lim limit, gpu device.Device) (*device.Region, error) {
	if err := s.awaitRelay(lim); err != nil {
		return nil, err
	}
	if own := s.ownRelay(gpu); own != nil {
		if relay := own.On(gpu); relay != nil && relay.Enter() {
			return relay, nil
		}
	}
	s.releaseRelay()
	return nil, errMustStage
}

func (s *session) awaitRelay(lim limit) error {
	s.in.Lock()
	defer s.in.Unlock()
	r := &s.gpuState().relay
	if !r.busy {
		r.busy = true
		return nil
	}
	w := new(relayWaiter)
	r.waiters.push(&w.turn, w)
	var err error
	if s.err == nil {
		err = s.in.wait(lim, &w.waiter)
	}
	if !r.waiters.remove(&w.turn) {
		return nil // it was handed the relay
	}
	if err == nil {
		err = s.sendError()
	}
	return err
}

func (s *session) releaseRelay() {
	s.in.Lock()
	defer s.in.Unlock()
	r := &s.gpuState().relay
	if next := r.waiters.pop(); next != nil {
		s.finish(&next.waiter)
	} else {
		r.busy = false
	}
}

// relayFile is the number under which a relay is passed. No operation has that ID.
const relayFile = 0

// ownRelay makes the relay on first use. It returns nil if it cannot, as on a full GPU, and
// tries again the next time.
func (s *session) ownRelay(gpu device.Device) *device.Shared {
	s.in.Lock()
	r := &s.gpuState().relay
	own := r.own
	s.in.Unlock()
	if own != nil {
		return own
	}
	own, file, err := device.AllocateShared(gpu, relaySize)
	if err != nil {
		s.config.Logger.Debug("ucp: GPU memory goes through the host", "peer", s.remote, "cause", fmt.Errorf("allocating a relay: %w", err))
		return nil
	}
	s.in.Lock()
	passed := s.err == nil && s.shared.SendFile(relayFile, int(file.Fd())) == nil
	if passed {
		r.own = own
	}
	s.in.Unlock()
	if !passed {
		own.Close()
		return nil
	}
	return own
}

// The rest of this file serves the peer's relay.

// A relaySink lands the entries of a Relay frame.
type relaySink struct {
	entries []byte
	n       int
}

// onRelay needs the inbound lock.
func (s *session) onRelay(f *wire.Frame) error {
	r := &s.gpuState().relay
	if s.shared == nil || r.serving || f.Code > uint16(Put) || f.Length%relayEntry != 0 || f.Length > maxLoadParts*relayEntry {
		return wire.Violation("a relayed access that is malformed or out of turn")
	}
	if r.peers == nil {
		if file, err := s.shared.TakeFile(relayFile); err == nil {
			r.peers = device.NewShared(file, relaySize)
		}
	}
	r.request, r.serving = relaySink{entries: make([]byte, f.Length)}, true
	s.in.sink = &r.request
	return nil
}

func (r *relaySink) land(s *session, n int) int {
	n = s.readAt(r.entries, r.n, n)
	r.n += n
	return n
}

func (r *relaySink) landed(s *session) {
	go s.serveRelay(s.in.frame.ID, Direction(s.in.frame.Code), s.gpuState().relay.peers, r.entries)
	r.entries = nil
}

// serveRelay runs on a goroutine, with no lock.
func (s *session) serveRelay(id uint64, direction Direction, peers *device.Shared, entries []byte) {
	le := binary.LittleEndian
	accesses := make([]gpuAccess, len(entries)/relayEntry)
	var m *Memory
	for i := range accesses {
		entry := entries[i*relayEntry:]
		if key := le.Uint64(entry); m == nil || m.key != key {
			m = findMemory(key)
		}
		place, n := uint64(le.Uint32(entry[16:])), uint64(le.Uint32(entry[20:]))
		if place+n > relaySize {
			accesses[i].status = wire.Refused
			continue
		}
		accesses[i] = m.gpuAccess(direction.access(), le.Uint64(entry[8:]), n)
		accesses[i].place = int(place)
	}
	for rest := accesses; len(rest) > 0; {
		n := 1
		for n < len(rest) && rest[n].gpu() == rest[0].gpu() {
			n++
		}
		copyRelayed(direction, peers, rest[:n])
		rest = rest[n:]
	}
	statuses := make([]byte, len(accesses))
	for i := range accesses {
		statuses[i] = byte(accesses[i].status)
		s.countServed(direction, &accesses[i])
	}
	s.in.Lock()
	defer s.unlockIn()
	s.gpuState().relay.serving = false
	if s.err == nil {
		s.answer(id, wire.OK, 0, statuses)
	}
}

// copyRelayed serves accesses that are all on one GPU, or have all been refused.
func copyRelayed(direction Direction, peers *device.Shared, accesses []gpuAccess) {
	gpu := accesses[0].gpu()
	if gpu == nil {
		return
	}
	if peers != nil {
		if relay := peers.On(gpu); relay != nil && relay.Enter() {
			defer relay.Leave()
			copyAccesses(direction, relay.Address, accesses)
			return
		}
	}
	for i := range accesses {
		accesses[i].status = wire.NoRelay
	}
}
