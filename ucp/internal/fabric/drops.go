package fabric

import (
	"slices"
	"sync"

	"github.com/gouct/gouct/uct"
)

// drops sums the packets that a node's interfaces have dropped. Its lock is its own, so
// that reading the sum waits for no device.
type drops struct {
	mu      sync.Mutex
	open    []*uct.Interface
	retired uint64
}

func (d *drops) watch(iface *uct.Interface) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.open = append(d.open, iface)
}

func (d *drops) retire(iface *uct.Interface) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.open = slices.DeleteFunc(d.open, func(other *uct.Interface) bool { return other == iface })
	d.retired += iface.DroppedPackets()
}

// DroppedPackets is uct.Interface.DroppedPackets for all that the node has ever opened.
func (n *Node) DroppedPackets() uint64 {
	d := &n.drops
	d.mu.Lock()
	defer d.mu.Unlock()
	sum := d.retired
	for _, iface := range d.open {
		sum += iface.DroppedPackets()
	}
	return sum
}
