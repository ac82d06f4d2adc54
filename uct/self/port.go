package self

import (
	"encoding/binary"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/driver"
)

// A port is what an address names: an interface, or one of its endpoints.
type port struct {
	id      uint64
	iface   *iface
	callers map[*endpoint]struct{} // connected here; guarded by ports
	closed  atomic.Bool
}

// ports holds the open ports of the process. Ids are never reused.
var ports = struct {
	sync.Mutex
	last uint64
	open map[uint64]*port
}{open: map[uint64]*port{}}

func openPort(i *iface) *port {
	ports.Lock()
	defer ports.Unlock()
	ports.last++
	p := &port{id: ports.last, iface: i, callers: map[*endpoint]struct{}{}}
	ports.open[p.id] = p
	return p
}

func (p *port) address() []byte { return binary.LittleEndian.AppendUint64(nil, p.id) }

func (p *port) close() {
	ports.Lock()
	defer ports.Unlock()
	delete(ports.open, p.id)
	p.closed.Store(true)
	for ep := range p.callers {
		ep.iface.notify(ep)
	}
}

// findPort returns the port of peer, and connects caller to it unless that is nil.
func findPort(peer driver.Peer, caller *endpoint) (*port, error) {
	address := peer.Endpoint
	if len(address) == 0 {
		address = peer.Interface
	}
	if len(address) != 8 {
		return nil, fmt.Errorf("%w: a self address has 8 bytes, not %d", ucs.ErrInvalid, len(address))
	}
	ports.Lock()
	defer ports.Unlock()
	p := ports.open[binary.LittleEndian.Uint64(address)]
	if p == nil || p.iface.host.Domain().ID() != peer.Domain {
		return nil, fmt.Errorf("%w: it is in another process, or has closed", ucs.ErrUnreachable)
	}
	if caller != nil {
		p.callers[caller] = struct{}{}
	}
	return p, nil
}

func (p *port) hangUp(caller *endpoint) {
	ports.Lock()
	defer ports.Unlock()
	delete(p.callers, caller)
}
