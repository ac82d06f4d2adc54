package nixl

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"sort"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx"
)

// A Peer is another agent, whose metadata has been loaded. It is connected on first
// use, and again if the connection has failed.
type Peer struct {
	agent      *Agent
	name       string
	address    []byte
	cost       int // under the agent's lock
	connecting *semaphore.Weighted

	mu      sync.Mutex
	regions regionIndex
	conn    *ucx.Conn
	removed bool
}

// maxKnown bounds the memory that all peers' metadata takes, since a listener lets
// anyone load some.
const (
	maxKnown             = 256 << 20
	peerCost, regionCost = 1 << 10, 128
)

// AddPeer loads another agent's metadata. More metadata of the same agent adds to its
// regions, as in NIXL. If the agent has restarted, the new Peer replaces the old.
func (a *Agent) AddPeer(metadata []byte) (*Peer, error) {
	md, err := parseMetadata(metadata)
	if err != nil {
		return nil, err
	}
	if md.name == a.name {
		return nil, fmt.Errorf("%w: the metadata is of an agent with our own name, %q", ucs.ErrInvalid, a.name)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	old := a.peers[md.name]
	p := old
	switch {
	case a.ctx.Err() != nil:
		return nil, ucx.ErrClosed
	case md.address == nil && old == nil:
		return nil, fmt.Errorf("%w: the metadata of %q has no address for the UCX back end", ucs.ErrUnreachable, md.name)
	case md.address != nil && (old == nil || !bytes.Equal(md.address, old.address)):
		p = &Peer{agent: a, name: md.name, address: md.address, connecting: semaphore.NewWeighted(1)}
	}
	regions := p.index().with(md.regions)
	cost := peerCost + len(p.name) + len(p.address)
	for _, r := range regions.sorted {
		cost += regionCost + len(r.key)
	}
	if need := a.known - p.cost + cost; need > maxKnown {
		return nil, &ucs.LimitError{What: "the size of all peers' metadata", Need: need, Limit: maxKnown}
	}
	if old != nil && old != p {
		a.remove(old)
	}
	a.known += cost - p.cost
	a.peers[p.name], p.cost = p, cost
	p.mu.Lock()
	p.regions = regions
	p.mu.Unlock()
	close(a.loaded)
	a.loaded = make(chan struct{})
	return p, nil
}

// Peer waits until the metadata of the named agent has been loaded, and returns that
// agent. The metadata can come from AddPeer, or the agent can send it to the address of
// [Agent.Listen].
func (a *Agent) Peer(ctx context.Context, name string) (*Peer, error) {
	for {
		a.mu.Lock()
		p, loaded := a.peers[name], a.loaded
		a.mu.Unlock()
		if p != nil {
			return p, nil
		}
		select {
		case <-loaded:
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-a.ctx.Done():
			return nil, ucx.ErrClosed
		}
	}
}

// RemovePeer forgets an agent's metadata, and closes the connection to it.
func (a *Agent) RemovePeer(name string) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if p := a.peers[name]; p != nil && a.ctx.Err() == nil {
		a.remove(p)
	}
}

func (a *Agent) remove(p *Peer) {
	delete(a.peers, p.name)
	a.known -= p.cost
	p.mu.Lock()
	defer p.mu.Unlock()
	p.removed = true
	if conn := p.conn; conn != nil {
		a.running.Go(func() { _ = conn.Close() }) // the peer may be gone
	}
}

// Name returns the agent's name.
func (p *Peer) Name() string { return p.name }

// Regions lists the agent's memory, by address.
func (p *Peer) Regions() (regions []Region) {
	for _, r := range p.index().sorted {
		regions = append(regions, r.Region)
	}
	return regions
}

func (p *Peer) index() regionIndex {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.regions
}

// Conn returns the connection to the agent, which has its Path and Counters.
func (p *Peer) Conn(ctx context.Context) (*ucx.Conn, error) {
	if err := p.connecting.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer p.connecting.Release(1)
	conn, err := p.use(nil)
	if err != nil || conn != nil && conn.Err() == nil {
		return conn, err
	}
	if conn, err = p.agent.worker.Connect(ctx, p.address); err != nil {
		return nil, fmt.Errorf("connecting to agent %q: %w", p.name, err)
	}
	if _, err := p.use(conn); err != nil {
		_ = conn.Close() // nothing was sent
		return nil, err
	}
	return conn, nil
}

// use returns the connection, after replacing it with conn unless that is nil.
func (p *Peer) use(conn *ucx.Conn) (*ucx.Conn, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.removed {
		return nil, fmt.Errorf("%w: agent %q has been removed, or has restarted", ucs.ErrStale, p.name)
	}
	p.conn = cmp.Or(conn, p.conn)
	return p.conn, nil
}

// A regionIndex finds the region that holds some bytes. Regions may overlap.
type regionIndex struct {
	sorted   []region // by address
	furthest []int    // of sorted[:i+1], the one that ends last
}

func (r Region) end() uint64 { return r.Address + uint64(r.Len) }

// with returns an index that has more regions. They replace any that they equal.
func (x regionIndex) with(more []region) regionIndex {
	all := slices.Concat(more, x.sorted)
	slices.SortStableFunc(all, func(a, b region) int { return cmp.Or(cmp.Compare(a.Address, b.Address), cmp.Compare(a.Len, b.Len)) })
	all = slices.CompactFunc(all, func(a, b region) bool { return a.Address == b.Address && a.Len == b.Len })
	furthest := make([]int, len(all))
	for i := 1; i < len(all); i++ {
		furthest[i] = i
		if best := furthest[i-1]; all[best].end() > all[i].end() {
			furthest[i] = best
		}
	}
	return regionIndex{all, furthest}
}

func (x regionIndex) find(address uint64, size int) *region {
	after := sort.Search(len(x.sorted), func(i int) bool { return x.sorted[i].Address > address })
	if after == 0 {
		return nil
	}
	r := &x.sorted[x.furthest[after-1]]
	if size > r.Len || address-r.Address > uint64(r.Len-size) {
		return nil
	}
	return r
}
