package mlx5sim

import (
	"slices"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// The adapter's PCI window holds registers, then doorbell pages from firstUAR
// on, then its own memory.
const (
	firstUAR    = 16
	memicOffset = 16 << 20
	memicSize   = 128 << 10
	memicUnit   = 64
)

// umem is memory that a context has locked for its queues.
type umem struct {
	object
	region
}

func (a *Adapter) createContext(c *command) {
	if a.cfg.NoDEVX {
		c.refuse(mlx5ifc.StatusBadOpErr, "DEVX is turned off")
	}
	a.contexts.add(c, &object{})
}

func (a *Adapter) createUMEM(c *command) {
	in, list := mlx5ifc.CreateUMEMIn(c.in).UMEM(), c.in[mlx5ifc.CreateUMEMInSize:]
	count, offset := in.NumOfMTT().Get(), uint64(in.PageOffset().Get())
	logPage := uint8(logPageSize + in.LogPageSize().Get())
	c.require(count > 0 && count <= uint64(len(list)/8), "%d pages, and a list of %d", count, len(list)/8)
	c.require(offset < 1<<logPage, "an offset of %#x in a page of 2^%d bytes", offset, logPage)
	if c.ok() {
		a.umems.add(c, &umem{region: region{a.host, pageList(list, int(count)), logPage, offset, count<<logPage - offset}})
	}
}

// ringLocation is where a command says that a queue lies: in a UMEM, or in a
// list of pages.
type ringLocation struct {
	inUMEM     bool
	umemID     uint32
	umemOffset uint64

	pages      []byte
	logPage    uint32 // above 4 KiB
	pageOffset uint32 // in 64ths of a page
}

// recordLocation is where a command says that a doorbell record lies.
type recordLocation struct {
	inUMEM bool
	umemID uint32
	addr   uint64 // or offset in the UMEM
}

func ringOf(wq mlx5ifc.WQ) ringLocation {
	return ringLocation{
		wq.WQUMEMValid().Get(), wq.WQUMEMID().Get(), wq.WQUMEMOffset().Get(),
		wq.PAS(), wq.LogWQPgSz().Get(), wq.PageOffset().Get(),
	}
}

func recordOf(wq mlx5ifc.WQ) recordLocation {
	return recordLocation{wq.DBRUMEMValid().Get(), wq.DBRUMEMID().Get(), wq.DBRAddr().Get()}
}

// useUAR finds a queue's doorbell page. Only a queue of DEVX depends on it, since
// closing a verbs context frees the pages first, whatever queues are left.
func (c *command) useUAR(num uint32, devx bool) {
	if devx {
		c.adapter.uars.use(c, num)
	} else {
		c.adapter.uars.find(c, num)
	}
}

// ring checks and returns the memory of a queue.
func (c *command) ring(at ringLocation, size uint64) region {
	a := c.adapter
	logPage := uint8(logPageSize + at.logPage)
	offset := uint64(at.pageOffset) << (logPage - 6)
	all := region{a.host, pageList(at.pages, len(at.pages)/8), logPage, 0, uint64(len(at.pages)/8) << logPage}
	if at.inUMEM {
		u := a.umems.use(c, at.umemID)
		if !c.ok() {
			return region{}
		}
		all, offset, c.note = u.region, at.umemOffset, " devx" // since nothing else has UMEMs
		c.require((all.offset+offset)%pageSize == 0, "a queue at offset %#x of its UMEM does not start a page", offset)
	}
	c.require(all.contains(offset, size), "a queue of %d bytes at offset %d of %d", size, offset, all.size)
	c.require(!c.ok() || all.each(offset, int(size), func([]byte) {}), "part of the queue is not in memory")
	return all.slice(offset, size)
}

// record checks a doorbell record and returns its two words.
func (c *command) record(at recordLocation) (first, second word) {
	const size = 8
	all := region{bus: c.adapter.host, size: ^uint64(0)}
	if at.inUMEM {
		if u := c.adapter.umems.use(c, at.umemID); c.ok() {
			all = u.region
		}
	}
	c.require(all.contains(at.addr, size) && (all.offset+at.addr)%size == 0, "a doorbell record at %#x is misaligned or out of range", at.addr)
	if !c.ok() {
		return first, second
	}
	b := all.at(at.addr, size)
	c.require(len(b) == size, "the doorbell record at %#x is not in memory", at.addr)
	if !c.ok() {
		return first, second
	}
	return wordAt(b), wordAt(b[4:])
}

func keyMode(mkc mlx5ifc.MKC) uint32 { return mkc.AccessMode42().Get()<<2 | mkc.AccessMode10().Get() }

func (a *Adapter) createKey(c *command) {
	in := mlx5ifc.CreateMkeyIn(c.in)
	mkc := in.MemoryKeyMkeyEntry()
	k := &mkey{
		adapter: a, mode: keyMode(mkc),
		umrEnabled: mkc.UMREn().Get(),
		// Lists come in units of 64 bytes, to which Linux pads what it loads.
		capacity: (uint64(mkc.TranslationsOctwordSize().Get()) + 3) &^ 3,
	}
	k.update(^uint64(0), mkc)
	if k.umrEnabled { // which may move to another PD
		a.pds.find(c, k.pd)
	} else {
		a.pds.use(c, k.pd)
	}
	c.require(!a.cfg.NoWindows || !k.invalidatable || !k.indirect(), "the adapter has no memory windows")
	c.require(!in.MkeyUMEMValid().Get(), "keys over a UMEM are not supported")
	c.require(k.access&(remoteWrite|remoteAtomic) == 0 || k.access&localWrite != 0, "remote writes need local ones")
	c.require(k.everywhere || k.start+k.length >= k.start, "the range wraps")
	switch k.mode {
	case mlx5ifc.KeyModePa:
		c.require(!a.cfg.RelaxedKeysOnly || mkc.RelaxedOrderingWrite().Get(), "keys must have relaxed ordering")
	case mlx5ifc.KeyModeMemic:
		c.require(a.memic.holds(k.start, k.length), "%d bytes at %#x are not allocated device memory", k.length, k.start)
	case mlx5ifc.KeyModeMTT, mlx5ifc.KeyModeKlms, mlx5ifc.KeyModeKSM:
		list, size := in.KLMPASMTT(), int(in.TranslationsOctwordActualSize().Get())*octword
		c.require(!k.indirect() || k.capacity <= 1<<logMaxKeyList || k.mode == mlx5ifc.KeyModeKSM && k.capacity <= maxFixedKeyList,
			"a list of %d keys", k.capacity)
		c.require(k.free || size <= len(list) && k.setList(0, list[:size]), "the list does not fit the command or the key")
		if !in.PgAccess().Get() { // then the list has no permissions of its own
			for i := range k.pages {
				k.pages[i] |= pageReadable | pageWritable
			}
		}
	default:
		c.refuse(mlx5ifc.StatusBadParamErr, "the model has no access mode %d", k.mode)
	}
	a.mkeys.add(c, k)
}

// memic is the adapter's own memory, and the parts of it in use.
type memic struct {
	bytes  deviceMemory
	blocks []memicBlock
	used   int
}

// memicBlock is a range of the PCI window.
type memicBlock struct{ start, end uint64 }

func (m *memic) holds(start, length uint64) bool {
	return slices.ContainsFunc(m.blocks, func(b memicBlock) bool {
		return start >= b.start && start <= b.end && length <= b.end-start
	})
}

func (m *memic) overlaps(with memicBlock) bool {
	return slices.ContainsFunc(m.blocks, func(b memicBlock) bool { return b.start < with.end && with.start < b.end })
}

// allocMemic takes the start of the range that the caller offers.
func (a *Adapter) allocMemic(c *command) {
	in, m := mlx5ifc.AllocMemicIn(c.in), &a.memic
	start, size := in.RangeStartAddr().Get(), uint64(in.MemicSize().Get())
	block := memicBlock{start, start + size}
	c.require(!a.cfg.NoDeviceMemory, "there is no device memory")
	c.require(size > 0 && size%memicUnit == 0 && size <= uint64(in.RangeSize().Get()), "%d bytes of device memory", size)
	if start < memicOffset || start-memicOffset > memicSize || block.end > memicOffset+memicSize || m.overlaps(block) {
		c.refuse(mlx5ifc.StatusNoResErr, "%d bytes of device memory at %#x are not free", size, start)
	}
	if !c.ok() {
		return
	}
	if m.bytes == nil {
		m.bytes = make([]byte, memicSize)
	}
	m.blocks, m.used = append(m.blocks, block), m.used+int(size)
	mlx5ifc.AllocMemicOut(c.out).MemicStartAddr().Set(start)
}

func (a *Adapter) freeMemic(c *command) {
	c.require(len(c.in) >= mlx5ifc.DeallocMemicInSize, "the input is too short")
	if !c.ok() {
		return
	}
	in, m := mlx5ifc.DeallocMemicIn(c.in), &a.memic
	start, size := in.MemicStartAddr().Get(), in.MemicSize().Get()
	block := memicBlock{start, start + uint64(size)}
	c.require(slices.Contains(m.blocks, block), "%d bytes at %#x were not allocated", size, start)
	if c.ok() {
		m.blocks, m.used = remove(m.blocks, block), m.used-int(size)
	}
}
