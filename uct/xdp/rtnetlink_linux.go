package xdp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// An rtnetlink asks the kernel about links, routes and neighbours. No call waits
// for the network. It is safe for any number of goroutines.
type rtnetlink struct{ *netlink.Conn }

func dialRTNetlink() (*rtnetlink, error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	return &rtnetlink{conn}, err
}

// attributes holds the values of a reply's attributes, by type.
type attributes map[uint16][]byte

func parseAttributes(b []byte) (attributes, error) {
	list, err := netlink.UnmarshalAttributes(b)
	found := attributes{}
	for _, a := range list {
		found[a.Type&^unix.NLA_F_NESTED] = a.Data
	}
	return found, err
}

func (a attributes) uint32(kind uint16) uint32 {
	if len(a[kind]) != 4 {
		return 0
	}
	return binary.NativeEndian.Uint32(a[kind])
}

func request[H unix.IfInfomsg | unix.RtMsg | unix.NdMsg](kind netlink.HeaderType, flags netlink.HeaderFlags, header *H, with []netlink.Attribute) (netlink.Message, error) {
	body, err := netlink.MarshalAttributes(with)
	fixed, _ := binary.Append(nil, binary.NativeEndian, header) // these types have a size
	return netlink.Message{Header: netlink.Header{Type: kind, Flags: netlink.Request | flags}, Data: append(fixed, body...)}, err
}

// get asks for one object, and replaces header with the reply's.
func get[H unix.IfInfomsg | unix.RtMsg | unix.NdMsg](k *rtnetlink, kind netlink.HeaderType, header *H, with ...netlink.Attribute) (attributes, error) {
	message, err := request(kind, 0, header, with)
	if err != nil {
		return nil, err
	}
	replies, err := k.Execute(message)
	if err != nil {
		return nil, err
	}
	if len(replies) != 1 {
		return nil, fmt.Errorf("%w: netlink gave %d replies to one question", unix.EPROTO, len(replies))
	}
	n, err := binary.Decode(replies[0].Data, binary.NativeEndian, header)
	if err != nil {
		return nil, err
	}
	return parseAttributes(replies[0].Data[n:])
}

// A linkState is what package net does not say of an interface.
type linkState struct {
	queues     int    // that receive
	kind       string // of a virtual interface
	hasProgram bool
}

func (k *rtnetlink) link(index int) (linkState, error) {
	link, err := get(k, unix.RTM_GETLINK, &unix.IfInfomsg{Index: int32(index)})
	if err != nil {
		return linkState{}, fmt.Errorf("query the interface: %w", err)
	}
	xdp, xdpErr := parseAttributes(link[unix.IFLA_XDP])
	info, infoErr := parseAttributes(link[unix.IFLA_LINKINFO])
	mode := xdp[unix.IFLA_XDP_ATTACHED]
	return linkState{
		queues:     max(int(link.uint32(unix.IFLA_NUM_RX_QUEUES)), 1),
		kind:       unix.ByteSliceToString(info[unix.IFLA_INFO_KIND]),
		hasProgram: len(mode) > 0 && mode[0] != 0,
	}, errors.Join(xdpErr, infoErr)
}

func addressFamily(ip netip.Addr) uint8 {
	if ip.Is4() {
		return unix.AF_INET
	}
	return unix.AF_INET6
}

// nextHop returns the neighbour through which n reaches to: a gateway, or to itself.
func (k *rtnetlink) nextHop(n *netdev, to netip.Addr) (netip.Addr, error) {
	bits := uint8(to.BitLen())
	route, err := get(k, unix.RTM_GETROUTE, &unix.RtMsg{Family: addressFamily(to), Dst_len: bits, Src_len: bits},
		netlink.Attribute{Type: unix.RTA_DST, Data: to.AsSlice()},
		netlink.Attribute{Type: unix.RTA_SRC, Data: n.ip.AsSlice()},
		netlink.Attribute{Type: unix.RTA_OIF, Data: binary.NativeEndian.AppendUint32(nil, uint32(n.Index))})
	if err == nil && int(route.uint32(unix.RTA_OIF)) != n.Index {
		err = unix.ENETUNREACH
	}
	if err != nil {
		return to, fmt.Errorf("no route to %v through %s: %w", to, n.Name, err)
	}
	gateway := route[unix.RTA_GATEWAY]
	if via := route[unix.RTA_VIA]; len(via) > 2 {
		gateway = via[2:] // of another family, which comes first
	}
	if ip, ok := netip.AddrFromSlice(gateway); ok {
		return ip, nil
	}
	return to, nil
}

// neighbour returns the MAC address of ip, if the kernel knows it. Since our own
// frames pass the kernel by, it also tells the kernel that a missing or stale
// entry is in use, which starts ARP or neighbour discovery.
func (k *rtnetlink) neighbour(n *netdev, ip netip.Addr) (address mac, known bool, err error) {
	key, name := unix.NdMsg{Family: addressFamily(ip), Ifindex: int32(n.Index)}, netlink.Attribute{Type: unix.NDA_DST, Data: ip.AsSlice()}
	entry := key
	found, err := get(k, unix.RTM_GETNEIGH, &entry, name)
	// Use would turn an administrator's or a routing daemon's entry into a plain one.
	if entry.State&^(unix.NUD_STALE|unix.NUD_FAILED) == 0 && entry.Flags&unix.NTF_EXT_LEARNED == 0 {
		use := key
		use.Flags = unix.NTF_USE
		message, _ := request(unix.RTM_NEWNEIGH, netlink.Create|netlink.Acknowledge, &use, []netlink.Attribute{name}) // get has encoded the same
		_, err = k.Execute(message)
		if err == nil {
			found, err = get(k, unix.RTM_GETNEIGH, &key, name)
		}
	}
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return mac{}, false, fmt.Errorf("resolve %v on %s: %w", ip, n.Name, err)
	}
	known = copy(address[:], found[unix.NDA_LLADDR]) == len(address)
	return address, known, nil
}
