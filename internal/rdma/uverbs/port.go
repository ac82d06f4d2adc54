package uverbs

import (
	"bytes"
	"cmp"
	"fmt"
	"math"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"sync"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// QueryPort returns a port's present state, with its GID and partition tables.
func (c *Context) QueryPort(num uint8) (ibpath.PortAttr, error) {
	const grhRequired = 1
	var resp abi.QueryPortRespEx
	if err := c.Call(objectDevice, methodQueryPort, Uint64(0, uint64(num)), Out(1, abi.Bytes(&resp))); err != nil {
		return ibpath.PortAttr{}, fmt.Errorf("query port %d: %w", num, err)
	}
	r := &resp.LegacyResp
	port := ibpath.PortAttr{
		Num:         num,
		State:       ibpath.PortState(r.State),
		Link:        cmp.Or(ibpath.LinkLayer(r.LinkLayer), ibpath.InfiniBand),
		ActiveMTU:   ibpath.MTU(r.ActiveMTU),
		MaxMTU:      ibpath.MTU(r.MaxMTU),
		MaxMessage:  r.MaxMsgSz,
		LID:         r.LID,
		LMC:         r.LMC,
		GRHRequired: r.Flags&grhRequired != 0,
		Gbps:        lanes[r.ActiveWidth] * laneGbps[cmp.Or(resp.ActiveSpeedEx, uint32(r.ActiveSpeed))],
	}
	port.NUMANode = c.Device.numaNode()
	port.TrafficClass, port.HasTrafficClass = c.Device.trafficClass(num)

	c.ports.Lock()
	defer c.ports.Unlock()
	var err error
	port.GIDs, err = c.queryGIDs(num)
	if err != nil {
		return ibpath.PortAttr{}, fmt.Errorf("query GIDs of port %d: %w", num, err)
	}
	if port.Link == ibpath.InfiniBand {
		err = c.queryInfiniBand(&port, int(r.PkeyTblLen))
	} else {
		port.Pkeys, err = c.Device.readPkeys(num, int(r.PkeyTblLen))
	}
	if err != nil {
		return ibpath.PortAttr{}, fmt.Errorf("query partitions of port %d: %w", num, err)
	}
	return port, nil
}

// portCache keeps what is slow to learn of the ports, since the transports query
// theirs for each new connection.
type portCache struct {
	sync.Mutex
	table   []byte            // room for the kernel's GID table
	rows    []byte            // that table when netdevs were looked up
	netdevs map[uint32]netdev // by index

	events     *EventFile                // any of which empties infiniBand
	infiniBand map[uint8]ibpath.PortAttr // with only Pkeys and IPoIB
}

// queryInfiniBand fills in what changes only with an event. Each entry of the
// partition table costs a firmware command.
func (c *Context) queryInfiniBand(port *ibpath.PortAttr, pkeys int) (err error) {
	cache := &c.ports
	if cache.events == nil {
		cache.events, err = c.OpenAsyncEvents()
		if err != nil {
			return err
		}
		cache.infiniBand = map[uint8]ibpath.PortAttr{}
	}
	for n := 1; n > 0; {
		n, err = cache.events.TryRead(abi.Bytes(new(abi.AsyncEventDesc)))
		if err != nil {
			return err
		} else if n > 0 {
			clear(cache.infiniBand)
		}
	}
	known, ok := cache.infiniBand[port.Num]
	if !ok {
		known.Pkeys, err = c.Device.readPkeys(port.Num, pkeys)
		if err != nil {
			return err
		}
		known.IPoIB = c.Device.ipoibAddresses(port.Num)
		cache.infiniBand[port.Num] = known
	}
	port.Pkeys, port.IPoIB = slices.Clone(known.Pkeys), slices.Clone(known.IPoIB)
	return nil
}

// numaNode returns -1 if the device belongs to no node.
func (d *Device) numaNode() int {
	text, _ := readAttr(d.sysfs, "device/numa_node") // a virtual device has none
	node, err := strconv.Atoi(text)
	if err != nil {
		return -1
	}
	return node
}

// trafficClass reads the setting that NVIDIA's own drivers offer administrators.
func (d *Device) trafficClass(port uint8) (class uint8, isSet bool) {
	text, _ := readAttr(d.sysfs, "tc", strconv.Itoa(int(port)), "traffic_class") // Linux's drivers have none
	_, err := fmt.Sscanf(text, "Global tclass=%d", &class)
	return class, err == nil
}

// ipoibAddresses returns the addresses of the port's network interfaces.
func (d *Device) ipoibAddresses(port uint8) (addresses []netip.Prefix) {
	dir := filepath.Join(d.sysfs, "device/net")
	entries, _ := os.ReadDir(dir) // there is none without IPoIB
	for _, e := range entries {
		index, _ := readAttr(dir, e.Name(), "dev_port")
		if ifi, err := net.InterfaceByName(e.Name()); err == nil && index == strconv.Itoa(int(port)-1) {
			addresses = append(addresses, describeNetdev(ifi).addrs...)
		}
	}
	return addresses
}

// The kernel's codes for link width, and for speed from SDR to XDR with the
// rate that is left after line coding.
var (
	lanes    = map[uint8]float64{1: 1, 16: 2, 2: 4, 4: 8, 8: 12}
	laneGbps = map[uint32]float64{1: 2, 2: 4, 4: 8, 8: 10, 16: 13.64, 32: 25, 64: 50, 128: 100, 256: 200}
)

func (d *Device) readPkeys(port uint8, count int) ([]uint16, error) {
	pkeys := make([]uint16, count)
	for i := range pkeys {
		text, err := readAttr(d.sysfs, "ports", strconv.Itoa(int(port)), "pkeys", strconv.Itoa(i))
		if err != nil {
			return nil, err
		}
		pkey, err := strconv.ParseUint(text, 0, 16)
		if err != nil {
			return nil, err
		}
		pkeys[i] = uint16(pkey)
	}
	return pkeys, nil
}

func (c *Context) queryGIDs(port uint8) ([]ibpath.GIDEntry, error) {
	size := abi.Size[abi.GIDEntry]()
	cache := &c.ports
	if cache.table == nil {
		cache.table = make([]byte, math.MaxUint16/size*size) // the kernel lists every port's at once
	}
	var count uint64
	if err := c.Call(objectDevice, methodQueryGIDTable, Uint64(0, uint64(size)), Out(2, cache.table), Out(3, abi.Bytes(&count))); err != nil {
		return nil, err
	}
	var gids []ibpath.GIDEntry
	if rows := cache.table[:int(count)*size]; !bytes.Equal(rows, cache.rows) {
		cache.rows, cache.netdevs = bytes.Clone(rows), map[uint32]netdev{0: {}}
	}
	for row := range slices.Chunk(cache.rows, size) {
		e := abi.View[abi.GIDEntry](row)
		if e.PortNum != uint32(port) || e.GIDIndex > math.MaxUint8 { // a route names its GID in one byte
			continue
		}
		dev, ok := cache.netdevs[e.NetdevIfindex]
		if !ok {
			dev = lookupNetdev(int(e.NetdevIfindex))
			cache.netdevs[e.NetdevIfindex] = dev
		}
		gids = append(gids, ibpath.GIDEntry{
			GID: e.GID, Index: uint8(e.GIDIndex), Type: ibpath.GIDType(e.GIDType),
			Netdev: dev.nameIfOwner(e.GID), PrefixLen: dev.prefixLen(e.GID),
		})
	}
	return gids, nil
}

// netdev is a network interface in this process's namespace.
type netdev struct {
	name  string
	mac   net.HardwareAddr
	addrs []netip.Prefix
}

// lookupNetdev returns the zero netdev if the index means nothing here.
func lookupNetdev(index int) netdev {
	ifi, err := net.InterfaceByIndex(index)
	if err != nil {
		return netdev{}
	}
	return describeNetdev(ifi)
}

func describeNetdev(ifi *net.Interface) netdev {
	dev := netdev{name: ifi.Name, mac: ifi.HardwareAddr}
	addrs, _ := ifi.Addrs() // an interface that has just gone owns nothing
	for _, a := range addrs {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			dev.addrs = append(dev.addrs, prefix)
		}
	}
	return dev
}

// nameIfOwner returns the interface's name if the GID is one of its addresses.
// The index alone proves nothing: the GID table spans all network namespaces,
// and each numbers its interfaces afresh.
func (d netdev) nameIfOwner(gid ibpath.GID) string {
	m := d.mac
	if d.index(gid) >= 0 ||
		len(m) == 6 && gid == (ibpath.GID{0xfe, 0x80, 8: m[0] ^ 2, m[1], m[2], 0xff, 0xfe, m[3], m[4], m[5]}) {
		return d.name
	}
	return ""
}

func (d netdev) index(gid ibpath.GID) int {
	return slices.IndexFunc(d.addrs, func(p netip.Prefix) bool { return p.Addr() == gid.IP() })
}

func (d netdev) prefixLen(gid ibpath.GID) uint8 {
	if i := d.index(gid); i >= 0 {
		return uint8(d.addrs[i].Bits())
	}
	return 0
}
