//go:build linux

package shm

import (
	"sync/atomic"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// A peer is what an interface holds of another, for all channels between them.
type peer struct {
	recent   [recentMappings]*mapping // by the key's slot; never nil, and none that failed
	mappings map[uint64]*mapping      // by digest

	name      name
	channels  int
	endpoints map[*endpoint]struct{} // connected to it
	bell      bell
	// These come only from a welcome, and so from the owner of the name.
	ledger       ledger
	ledgerMemory *mem.Block
	cross        crossMemory
}

const (
	recentMappings = 32
	// maxMappings keeps an interface far from the kernel's limit for a process.
	maxMappings = 4096
)

// A mapping is a peer's region in this process.
type mapping struct {
	digest uint64
	entry  *uint64 // in the ledger
	bytes  []byte  // nil if the region could not be mapped
	memory *mem.Block
}

// noMapping is never open.
var noMapping = mapping{digest: 2, entry: new(uint64)}

// serves reports whether m is key's region, and open.
func (m *mapping) serves(key *uct.RemoteKey) bool {
	return m.digest == driver.KeyOf(key).Binding.Digest && m.open()
}

// open is asked again after each read. Closing a region frees its pages, so a read
// that overlapped the close may have seen zeros. It is then tried again through the
// ring, where the target refuses it.
func (m *mapping) open() bool { return atomic.LoadUint64(m.entry) == m.digest }

func (i *iface) holdPeer(n name) *peer {
	p := i.peers[n]
	if p == nil {
		p = &peer{name: n, mappings: map[uint64]*mapping{}, endpoints: map[*endpoint]struct{}{}}
		for slot := range p.recent {
			p.recent[slot] = &noMapping
		}
		i.peers[n] = p
		if len(i.peers) == 1 {
			i.scheduleTidy()
		}
	}
	p.channels++
	return p
}

func (i *iface) releasePeer(p *peer) {
	p.channels--
	if p.channels > 0 {
		return
	}
	delete(i.peers, p.name)
	for _, m := range p.mappings {
		i.unmapRegion(p, m)
	}
	unmap(p.ledgerMemory)
	p.bell.close()
}

// meet learns the peer's bell from its hello or welcome.
func (c *channel) meet(e *event) {
	if c.peer.bell.page == nil {
		c.peer.bell, e.bell = e.bell, bell{}
	}
	c.peerSlot = int(e.note.Slot)
}

// recentFor returns the one among the last mappings used that may be key's.
func (p *peer) recentFor(key *uct.RemoteKey) *mapping {
	return p.recent[driver.KeyOf(key).Binding.Key%recentMappings]
}

// A wish is a region that an endpoint has asked its peer for.
type wish struct {
	mapping
	size     int
	writable bool
}

// mapRegion records the answer to a wish: a descriptor, or none.
func (i *iface) mapRegion(p *peer, w *wish, fds []int) {
	if p.mappings[w.digest] != nil { // another endpoint asked too
		return
	}
	i.unmapClosedRegions()
	if i.mappings >= maxMappings {
		i.unmapAnyRegion()
	}
	if len(fds) > 0 {
		if block, err := mapForeign(fds[0], w.size, w.writable); err == nil { // else the ring serves
			w.memory, w.bytes = block, block.Bytes()
		}
	}
	p.mappings[w.digest] = &w.mapping
	i.mappings++
}

func (i *iface) unmapRegion(p *peer, m *mapping) {
	delete(p.mappings, m.digest)
	i.mappings--
	for ep := range p.endpoints {
		ep.last = noAccess
	}
	unmap(m.memory)
	*m = noMapping // it may be among the recent
}

func (i *iface) unmapClosedRegions() {
	for _, p := range i.peers {
		for _, m := range p.mappings {
			if !m.open() {
				i.unmapRegion(p, m)
			}
		}
	}
}

func (i *iface) unmapAnyRegion() {
	for _, p := range i.peers {
		for _, m := range p.mappings {
			i.unmapRegion(p, m)
			return
		}
	}
}
