package mlx5sim

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math/bits"

	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// Config describes an [Adapter]. The zero value is an InfiniBand card with an
// MTU of 4096 and every feature.
type Config struct {
	// RoCE makes the port Ethernet rather than InfiniBand.
	RoCE bool
	// MTU is the port's largest packet: a power of two from 256 to 4096.
	MTU int
	// BigEndianAtomics returns the old value of a 64-bit atomic in big-endian
	// rather than host order. That of a 32-bit one is always big-endian.
	BigEndianAtomics bool
	// PlainCQEReplies picks one of two readings of how an atomic's reply arrives
	// inside a CQE. By default it is big-endian in every mode, as UCX expects, and
	// the CQE's byte count is 0, since no driver reads it. With this set, it is the
	// bytes that its buffer would have got, as rdma-core expects, and is counted.
	PlainCQEReplies bool

	// AdaptiveRouting lets a write be overtaken by later writes, reads and atomics,
	// unless they carry a strong-order fence or their queue pair forces order.
	// NoForcedOrder takes the second remedy away, as older firmware does.
	AdaptiveRouting, NoForcedOrder bool
	// RelaxedKeysOnly refuses memory keys without relaxed PCIe ordering. Writes
	// then reach memory in any order, until a read, an atomic or a message follows.
	RelaxedKeysOnly bool

	// Ports is 1 or 2, and 0 means 1. Two RoCE ports are announced as a card does
	// that joins two PCI functions into one device.
	Ports int
	// Networks says which network of the fabric each port is plugged into. Ports
	// on different networks do not reach each other.
	Networks [MaxPorts]uint8
	// Bonded puts two physical links under a RoCE port: see [Stats.BondedQPs].
	Bonded bool
	// Gbps and NUMANode are what the ports report. A Gbps of 0 means 100.
	Gbps     float64
	NUMANode int

	// Each of these takes a feature out of the capabilities, and refuses its use.
	NoDEVX, NoBlueFlame, NoMaskedAtomics, NoDeviceMemory, NoTagMatching bool
	NoDC, NoODP, NoWindows, NoECE, NoMultiPacket                        bool

	// ECE is the word that the adapter offers in enhanced connection establishment:
	// a version in the top four bits, and a bit for each option. 0 means 0x30000002.
	ECE uint32

	// CQCounter and WQCounter are where the counters of new completion queues
	// and of new send and receive queues start, to bring their wrap near. A
	// card starts at 0, so package devx learns them as a [devx.AgedDriver].
	CQCounter uint32
	WQCounter uint16

	// Log, if not nil, gets a line for each firmware command, failed request and
	// violation.
	Log io.Writer
}

// Adapter is one model ConnectX. It is safe for concurrent use.
type Adapter struct {
	fabric *Fabric
	cfg    Config
	host   host
	ports  []*port
	*port  // the first, and the only one of a PCI function

	unplugged bool
	faults    Faults
	failure   *Failure
	stats     Stats

	tables
	watchedCQs []*cq
	memic      memic
	pageFaults pageFaults
	groups     map[ibpath.GID][]*qp // multicast members
	uncounted  responderCounts
	gsi        *qp // the management queue pair, if Linux made one

	ethernetObjects uint32 // made so far
}

// host is the computer that an adapter is plugged into: this process, or a
// virtual machine.
type host interface {
	bus
	// trapsDoorbells reports whether the adapter hears of writes to its
	// registers, rather than having to poll the doorbell records.
	trapsDoorbells() bool
	raise(event)
	// requestPages reports whether the host will answer a fault.
	requestPages(pageFault) bool
	// serve does the host's part of a pass, and reports whether there was any.
	serve() bool
}

const (
	minMTU = 256
	maxMTU = 4096
	maxLID = 0xbfff
)

// NewAdapter adds an adapter to the fabric, for use in this process through
// [Adapter.Open].
func (f *Fabric) NewAdapter(cfg Config) (*Adapter, error) {
	return f.attach(cfg, &process{})
}

func (f *Fabric) attach(cfg Config, h host) (*Adapter, error) {
	mtu := cmp.Or(cfg.MTU, maxMTU)
	if mtu < minMTU || mtu > maxMTU || mtu&(mtu-1) != 0 {
		return nil, fmt.Errorf("mlx5sim: MTU %d is not 256, 512, 1024, 2048 or 4096", mtu)
	}
	ports := cmp.Or(cfg.Ports, 1)
	switch {
	case ports < 1 || ports > MaxPorts:
		return nil, fmt.Errorf("mlx5sim: an adapter has 1 to %d ports, not %d", MaxPorts, ports)
	case cfg.Bonded && (!cfg.RoCE || ports > 1):
		return nil, errors.New("mlx5sim: a bond is a single RoCE port")
	case h.trapsDoorbells() && (ports > 1 || cfg.Bonded || cfg.RelaxedKeysOnly):
		return nil, errors.New("mlx5sim: a PCI function has one port, no bond and ordinary keys")
	}
	f.lock()
	defer f.unlock()
	if len(f.ports)+ports > maxLID {
		return nil, fmt.Errorf("mlx5sim: a fabric has at most %d ports", maxLID)
	}
	a := &Adapter{fabric: f, cfg: cfg, host: h}
	a.forgetAll()
	for range ports {
		a.addPort(ibpath.MTU(bits.Len(uint(mtu / minMTU))))
	}
	a.port = a.ports[0]
	f.adapters = append(f.adapters, a)
	return a, nil
}

// forgetAll leaves the firmware as it is at power-on.
func (a *Adapter) forgetAll() {
	a.tables, a.watchedCQs, a.memic, a.gsi = newTables(), nil, memic{}, nil
	a.pageFaults, a.groups = newPageFaults(), map[ibpath.GID][]*qp{}
}

func (a *Adapter) logf(format string, args ...any) {
	if a.cfg.Log != nil {
		_, _ = fmt.Fprintf(a.cfg.Log, format+"\n", args...) // the model outlives a broken log
	}
}

// Stats counts what an adapter has done.
type Stats struct {
	// Requests carried out for this adapter's queue pairs. Sends include
	// datagrams.
	Sends, Writes, Reads, Atomics, NOPs uint64
	Fenced                              uint64 // requests that carried a fence
	FromDeviceMemory                    uint64 // uses of a key to device memory
	PageFaults                          uint64 // requests to the host for on-demand pages
	Retired                             uint64 // entries skipped under [Faults.RetireOnly]
	// Timeouts counts the requests that were sent again after an acknowledgement
	// timeout, because the peer's queue pair had not been ready and dropped them.
	Timeouts uint64
	// BondedQPs counts the queue pairs that asked for each link of a bond.
	BondedQPs [bondedLinks]uint64

	Receives         uint64 // receive entries used
	RNRs             uint64 // "receiver not ready" answers given
	DroppedDatagrams uint64 // that this adapter sent and nobody received

	Completions      uint64 // CQEs, errors included
	ErrorCompletions uint64
	ScatteredToCQE   uint64 // CQEs that carry the data
	CompletionEvents uint64
	Migrations       uint64 // moves to an alternate path

	TagMatches    uint64 // messages matched with a posted tag
	TagRendezvous uint64 // of those, the ones whose data the device fetched
	TagUnexpected uint64 // tagged messages left to software
}

// Stats returns the adapter's counters.
func (a *Adapter) Stats() Stats {
	a.fabric.lock()
	defer a.fabric.unlock()
	return a.stats
}

// Objects counts what exists on an adapter. Once software has released all that
// it made, only Contexts may be above zero.
type Objects struct {
	Contexts, PDs, UARs, UMEMs, MemoryKeys, CQs, SharedQueues, QPs int
	DeviceMemory                                                   int // bytes
}

// Objects returns how many objects of each kind exist.
func (a *Adapter) Objects() Objects {
	a.fabric.lock()
	defer a.fabric.unlock()
	return Objects{
		Contexts: a.contexts.live, PDs: a.pds.live, UARs: a.uars.live, UMEMs: a.umems.live,
		MemoryKeys: a.mkeys.live, CQs: a.cqs.live, SharedQueues: a.srqs.live, QPs: a.qps.live,
		DeviceMemory: a.memic.used,
	}
}
