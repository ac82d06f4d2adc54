package uverbs

import (
	"cmp"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"
	"strconv"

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
	var err error
	if port.GIDs, err = c.queryGIDs(num); err != nil {
		return ibpath.PortAttr{}, fmt.Errorf("query GIDs of port %d: %w", num, err)
	}
	if port.Pkeys, err = c.Device.readPkeys(num, int(r.PkeyTblLen)); err != nil {
		return ibpath.PortAttr{}, fmt.Errorf("query partitions of port %d: %w", num, err)
	}
	return port, nil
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
	table := make([]byte, math.MaxUint16/size*size) // the kernel lists every port's at once
	var count uint64
	if err := c.Call(objectDevice, methodQueryGIDTable, Uint64(0, uint64(size)), Out(2, table), Out(3, abi.Bytes(&count))); err != nil {
		return nil, err
	}
	var gids []ibpath.GIDEntry
	netdevs := map[uint32]netdev{0: {}}
	for row := range slices.Chunk(table[:int(count)*size], size) {
		e := abi.View[abi.GIDEntry](row)
		if e.PortNum != uint32(port) || e.GIDIndex > math.MaxUint8 { // a route names its GID in one byte
			continue
		}
		dev, ok := netdevs[e.NetdevIfindex]
		if !ok {
			dev = lookupNetdev(int(e.NetdevIfindex))
			netdevs[e.NetdevIfindex] = dev
		}
		gids = append(gids, ibpath.GIDEntry{GID: e.GID, Index: uint8(e.GIDIndex), Type: ibpath.GIDType(e.GIDType), Netdev: dev.nameIfOwner(e.GID)})
	}
	return gids, nil
}

// netdev is a network interface in this process's namespace.
type netdev struct {
	name  string
	mac   net.HardwareAddr
	addrs []netip.Addr
}

// lookupNetdev returns the zero netdev if the index means nothing here.
func lookupNetdev(index int) netdev {
	ifi, err := net.InterfaceByIndex(index)
	if err != nil {
		return netdev{}
	}
	dev := netdev{name: ifi.Name, mac: ifi.HardwareAddr}
	addrs, _ := ifi.Addrs() // an interface that has just gone owns nothing
	for _, a := range addrs {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			dev.addrs = append(dev.addrs, prefix.Addr())
		}
	}
	return dev
}

// nameIfOwner returns the interface's name if the GID is one of its addresses.
// The index alone proves nothing: the GID table spans all network namespaces,
// and each numbers its interfaces afresh.
func (d netdev) nameIfOwner(gid ibpath.GID) string {
	m := d.mac
	if slices.Contains(d.addrs, gid.IP()) ||
		len(m) == 6 && gid == (ibpath.GID{0xfe, 0x80, 8: m[0] ^ 2, m[1], m[2], 0xff, 0xfe, m[3], m[4], m[5]}) {
		return d.name
	}
	return ""
}
