package ucp

import (
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// A peer on the same host maps allocated memory, and then reaches it without its owner's
// help. Behind the program's bytes lies a word that is zero once the memory is closed.

func mappedSize(size int) int { return (size+127)&^127 + 8 }

func openWord(block *mem.Block, size int) *uint64 {
	return mem.Uint64(block.Bytes()[mappedSize(size)-8:])
}

func (m *Memory) mappable() bool { return m.block != nil && m.block.FD() >= 0 }

// remoteState is a session's record of remote access. The inbound lock guards it.
type remoteState struct {
	mappings map[uint64]*mapping  // of the peer's memory, by key
	lent     map[*Memory]struct{} // this side's that the peer has mapped

	gpu *gpuState // nil until it is needed

	put       putSink
	putStatus wire.Status // of the peer's first put that has failed since its last Flush
	roundTrip int64       // the shortest seen, in nanoseconds, or zero
	inFlight  int         // the cost of this side's pieces that have no answer yet

	// The outbound lock guards these: how many puts have left, and how many a Flush has covered.
	puts, flushed uint64
}

// lend passes m's descriptor for the peer's Open, and reports whether it could. It needs
// the inbound lock.
func (s *session) lend(m *Memory, id uint64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.closed || !m.mappable() || s.shared == nil || s.shared.SendFile(id, m.block.FD()) != nil {
		return false
	}
	s.lendGPU(m, id)
	s.noteBorrower(m)
	return true
}

// noteBorrower has the peer told when m closes. It needs m's lock, and the inbound one.
func (s *session) noteBorrower(m *Memory) {
	if m.mappers == nil {
		m.mappers = map[*session]struct{}{}
	}
	if s.remotes.lent == nil {
		s.remotes.lent = map[*Memory]struct{}{}
	}
	m.mappers[s], s.remotes.lent[m] = struct{}{}, struct{}{}
}

// revoke has the peer unmap memory that is closed, which would otherwise keep its pages.
func (s *session) revoke(m *Memory) {
	s.in.Lock()
	delete(s.remotes.lent, m)
	s.in.Unlock()
	s.tell(wire.Frame{Type: wire.Revoke, Key: m.key})
}

// A mapping is a peer's memory in this process.
type mapping struct {
	size  int
	users int // the Remotes that are open. The inbound lock guards it.

	// block is nil once unmapped. It changes under both locks, so either keeps it mapped.
	block    *mem.Block
	mu       sync.RWMutex // held for reading during each piece of a long access
	outbound sync.Locker  // the session's, held during a short one

	gpu atomic.Pointer[device.Shared] // the memory itself, if it is on a GPU
}

func (m *mapping) unmap() {
	m.mu.Lock()
	m.outbound.Lock()
	block := m.block
	m.block = nil
	m.outbound.Unlock()
	m.mu.Unlock()
	_ = block.Close() // it holds nothing of this side's
	m.gpu.Load().Close()
}

// mapPeer maps the descriptor that came with the answer to an Open. It returns nil if it
// cannot, and the memory is then reached through the link. It takes the lock itself.
func (s *session) mapPeer(id, key uint64, size int, access Access) *mapping {
	s.in.Lock()
	defer s.in.Unlock()
	if s.err != nil || s.shared == nil {
		return nil
	}
	file, err := s.shared.TakeFile(id)
	if err != nil {
		return nil
	}
	defer file.Close() //nolint:errcheck // nothing was written through it
	m := s.remotes.mappings[key]
	if m == nil {
		block, err := mem.MapPeer(int(file.Fd()), mappedSize(size), peersWrite(access))
		if err != nil {
			return nil
		}
		if s.remotes.mappings == nil {
			s.remotes.mappings = map[uint64]*mapping{}
		}
		m = &mapping{size: size, block: block, outbound: &s.out}
		s.remotes.mappings[key] = m
	}
	if m.size != size {
		return nil
	}
	m.users++
	return m
}

// dropFiles closes what came for an Open that has given up, which would keep the memory's
// pages for as long as the connection lasts. It needs the inbound lock.
func (s *session) dropFiles(id uint64) {
	if s.shared == nil {
		return
	}
	for _, number := range [...]uint64{id, gpuFile(id)} {
		if file, err := s.shared.TakeFile(number); err == nil {
			_ = file.Close() // it was not used
		}
	}
}

// releaseMapping takes the lock itself.
func (s *session) releaseMapping(key uint64, m *mapping) {
	s.in.Lock()
	m.users--
	last := m.users == 0 && s.remotes.mappings[key] == m
	if last {
		delete(s.remotes.mappings, key)
	}
	s.in.Unlock()
	if last {
		m.unmap()
	}
}

// Unmapping much memory takes a while, so these two leave it to a goroutine. They need the
// inbound lock.

func (s *session) onRevoke(key uint64) {
	if s.rails != nil {
		s.rails.Revoke(key)
	}
	if m := s.remotes.mappings[key]; m != nil {
		delete(s.remotes.mappings, key)
		go m.unmap()
	}
}

func (s *session) dropMappings() {
	s.dropRelays()
	mappings, lent := s.remotes.mappings, s.remotes.lent
	s.remotes.mappings, s.remotes.lent = nil, nil
	if len(mappings)+len(lent) == 0 {
		return
	}
	go func() {
		for _, m := range mappings {
			m.unmap()
		}
		for m := range lent {
			m.mu.Lock()
			delete(m.mappers, s)
			m.mu.Unlock()
		}
	}()
}

// mayAccess returns why no access to the peer's memory may begin, or nil. It takes the lock itself.
func (s *session) mayAccess() error {
	s.out.Lock()
	defer s.out.Unlock()
	return s.barred()
}

// barred is mayAccess under the outbound lock.
func (s *session) barred() error {
	if s.err == nil && s.shared != nil && s.shared.Barred() {
		return errSendToClosed
	}
	return s.sendError()
}

// touch calls access with the mapped bytes, and fails if the memory was closed before it
// had returned.
func (m *mapping) touch(access func(mapped []byte)) error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.visit(access)
}

// visit is touch for a caller that holds either lock.
func (m *mapping) visit(access func(mapped []byte)) error {
	if m.block == nil {
		return errRefused
	}
	open := false
	err := mem.Guard(func() {
		word := openWord(m.block, m.size)
		if atomic.LoadUint64(word) != 0 {
			access(m.block.Bytes()[:m.size])
			// What was read counts only if the memory was still open afterwards. A write that
			// this look overtakes is as good as one just before the Close, which frees the memory.
			atomics.LoadFence()
			open = atomic.LoadUint64(word) != 0
		}
	})
	if err == nil && !open {
		return errRefused
	}
	return err
}

func (m *mapping) move(direction Direction, buf []byte, offset int64) error {
	return m.touch(func(mapped []byte) { copyMapped(direction, buf, mapped[offset:]) })
}

func copyMapped(direction Direction, buf, mapped []byte) {
	if direction == Get {
		copy(buf, mapped)
	} else {
		copy(mapped, buf)
	}
}
