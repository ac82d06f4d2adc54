package mlx5sim

import (
	"errors"
	"maps"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// On-demand paging lets a key cover pages that it does not map yet. A request
// that meets one waits while the host is asked for it. Of a card's two ways of
// asking, the model has the newer, which names a key and an address rather than
// a queue entry, and so serves the queues of DEVX too.

// errPageFault says that the host has been asked for the memory.
var errPageFault = errors.New("a page fault is outstanding")

// The permissions in the low bits of an entry of a key's page list.
const (
	pageReadable = 1 << 0
	pageWritable = 1 << 1
)

// missingPage is the first page that a request lacks.
type missingPage struct {
	key   *mkey
	addr  uint64
	write bool
}

// pageFault asks for pages, from a missing one to the end of its request.
type pageFault struct {
	missingPage
	pages uint64
	token uint32
}

// pageFaults are an adapter's faults that requests may be waiting for.
type pageFaults struct {
	lastToken   uint32
	outstanding map[missingPage]bool
	byToken     map[uint32]missingPage
	// A refusal holds for one pass, in which all that wait for it try again. The
	// memory may be there by the time that a later request needs it.
	refusedUntil map[missingPage]uint64
}

func newPageFaults() pageFaults {
	return pageFaults{outstanding: map[missingPage]bool{}, byToken: map[uint32]missingPage{}, refusedUntil: map[missingPage]uint64{}}
}

// fault asks the host for the addresses of a key from addr up to end, unless it
// has been asked already or has just refused.
func (a *Adapter) fault(k *mkey, addr, end uint64, write bool) error {
	p, page := &a.pageFaults, missingPage{k, addr &^ (pageSize - 1), write}
	if p.outstanding[page] {
		return errPageFault
	}
	maps.DeleteFunc(p.refusedUntil, func(_ missingPage, pass uint64) bool { return pass < a.fabric.pass })
	p.lastToken++
	if p.refusedUntil[page] != 0 || a.cfg.NoODP || !a.host.requestPages(pageFault{page, (end-page.addr-1)/pageSize + 1, p.lastToken}) {
		return errUnmapped
	}
	p.outstanding[page], p.byToken[p.lastToken] = true, page
	a.stats.PageFaults++
	return errPageFault
}

// resume takes the host's answer to a fault, and reports whether there was one.
func (a *Adapter) resume(token uint32, refused bool) bool {
	p := &a.pageFaults
	page, known := p.byToken[token]
	delete(p.byToken, token)
	delete(p.outstanding, page)
	if known && refused {
		p.refusedUntil[page] = a.fabric.pass + 1
	}
	return known
}

// requirePages checks that a key with a page list maps the n bytes at off. A fault
// names the implicit key above it, if there is one: Linux forgets the keys below
// as soon as they are empty, before it tells the device, and refuses their faults.
func (k *mkey) requirePages(off uint64, n int, write bool, named *mkey) error {
	need := uint64(pageReadable)
	if write {
		need = pageWritable
	}
	firstPage := k.start &^ (1<<k.logPage - 1)
	from, to := k.start+off-firstPage, k.start+off-firstPage+uint64(n)
	if (to-1)>>k.logPage >= 2*k.capacity {
		return errUnmapped
	}
	for page := from >> k.logPage; page <= (to-1)>>k.logPage; page++ {
		if page >= uint64(len(k.pages)) || k.pages[page]&need == 0 {
			return k.adapter.fault(named, firstPage+max(from, page<<k.logPage), firstPage+to, write)
		}
	}
	return nil
}

func (a *Adapter) resumeCommand(c *command) {
	info := mlx5ifc.MemPageFaultInfo(mlx5ifc.PageFaultResumeIn(c.in).PageFaultInfo())
	token, refused := info.FaultToken310().Get(), info.Error().Get()
	c.require(c.fromKernel() && a.resume(token, refused), "no page fault %#x", token)
	if refused {
		c.note = " refused"
	}
}

// querySpecialKeys names a null key, without which Linux offers no implicit
// paging. With this way of faulting it never uses that key.
func (a *Adapter) querySpecialKeys(c *command) {
	const nullKey = 0x700
	mlx5ifc.QuerySpecialContextsOut(c.out).NullMkey().Set(nullKey)
}

func (a *Adapter) pagesOnDemand() bool {
	return !a.cfg.NoODP && (a.host.trapsDoorbells() || canPopulate())
}

func (a *Adapter) pagingCaps(c mlx5ifc.OdpCap) {
	c.MemPageFault().Set(true)
	a.pagedOperations(c.MemoryPageFaultSchemeCap())
	a.pagedOperations(c.TransportPageFaultSchemeCap()) // where rdma-core looks for DC, whichever is in use
}

func (a *Adapter) pagedOperations(scheme mlx5ifc.OdpSchemeCap) {
	scheme.UDOdpCaps().Send().Set(true) // a datagram cannot wait for its receiver's pages
	reliable := []mlx5ifc.OdpPerTransportServiceCap{scheme.RCOdpCaps(), scheme.XRCOdpCaps()}
	if !a.cfg.NoDC {
		reliable = append(reliable, scheme.DCOdpCaps())
	}
	for _, t := range reliable {
		setFlags(true, t.Send(), t.Receive(), t.Write(), t.Read(), t.Atomic(), t.SRQReceive())
	}
}
