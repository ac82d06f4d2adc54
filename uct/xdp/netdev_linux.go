package xdp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/ucs"
)

// A netdev is a network interface, seen as a RoCE port.
type netdev struct {
	net.Interface
	id        netdevID
	local     *ibpath.Local
	ip        netip.Addr
	family    family
	frameSize int
	maxPacket int // that fills the MTU, or a frame
	linkState
}

type netdevID struct {
	namespace uint64
	index     int
}

const (
	smallFrame = 2048
	largeFrame = 4096 // the most that AF_XDP takes
	// frameOverhead is what a frame holds besides the IP packet: the kernel's
	// headroom, and the Ethernet header with VLAN tags.
	frameOverhead = 298
)

func isEthernet(iface net.Interface) bool {
	return len(iface.HardwareAddr) == len(mac{}) && iface.Flags&net.FlagLoopback == 0
}

// inspect returns an error if the interface cannot carry the transport.
func inspect(kernel *rtnetlink, iface net.Interface, s settings) (*netdev, error) {
	if !isEthernet(iface) {
		return nil, fmt.Errorf("%w: it is not an Ethernet interface", ucs.ErrInvalid)
	}
	if iface.Flags&net.FlagUp == 0 {
		return nil, fmt.Errorf("%w: bring it up with `ip link set %s up`", unix.ENETDOWN, iface.Name)
	}
	n := &netdev{Interface: iface, frameSize: largeFrame}
	if iface.MTU <= smallFrame-frameOverhead {
		n.frameSize = smallFrame
	}
	if err := n.chooseAddress(s); err != nil {
		return nil, fmt.Errorf("%w: %w", ucs.ErrInvalid, err)
	}
	var err error
	n.linkState, err = kernel.link(iface.Index)
	if err != nil {
		return nil, err
	}
	return n, n.askDriver()
}

func (n *netdev) chooseAddress(s settings) error {
	addresses, err := n.Addrs()
	if err != nil {
		return err
	}
	port := ibpath.PortAttr{Num: 1, State: ibpath.PortActive, Link: ibpath.Ethernet, Pkeys: []uint16{defaultPkey}}
	for i, a := range addresses {
		if prefix, ok := a.(*net.IPNet); ok {
			port.GIDs = append(port.GIDs, ibpath.GIDEntry{GID: ibpath.GID(prefix.IP.To16()), Index: uint8(i), Type: ibpath.GIDRoCEv2, Netdev: n.Name})
		}
	}
	if len(port.GIDs) == 0 {
		return errors.New("the interface has no IP address; give it one")
	}
	gid, err := port.ChooseGID(s.address)
	if err != nil {
		return err
	}
	n.ip = gid.GID.IP()
	n.family = familyOf(n.ip)
	n.maxPacket = (min(n.MTU, n.frameSize-frameOverhead) - n.family.overhead()) &^ 3 // so that it needs no pad
	for port.ActiveMTU = ibpath.MTU4096; port.ActiveMTU.Bytes() > n.maxPacket; port.ActiveMTU-- {
		if port.ActiveMTU == ibpath.MTU256 {
			return fmt.Errorf("the interface's MTU is %d, but the least is %d", n.MTU, ibpath.MTU256.Bytes()+n.family.overhead())
		}
	}
	n.local, err = ibpath.NewLocal(&port, 0, ibpath.Options{GID: s.address, TrafficClass: s.trafficClass})
	return err
}

// askDriver finds the interface's namespace, and how many of its queues are in use.
func (n *netdev) askDriver() error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer func() { _ = unix.Close(fd) }()
	// A driver that has no channels to set uses all the queues that it made.
	if channels, err := receiveChannels(fd, n.Name); err == nil && channels > 0 {
		n.queues = channels
	}
	n.id.index = n.Index
	n.id.namespace, err = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	if err != nil {
		return fmt.Errorf("identify the network namespace, which needs Linux 5.18: %w", err)
	}
	return nil
}

func (n *netdev) String() string {
	return fmt.Sprintf("RoCE v2 from %v through AF_XDP, MTU %v, receive queues: %d", n.ip, n.local.Address.MTU, n.queues)
}

// checkCapabilities names those that the process lacks.
func checkCapabilities() error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return os.NewSyscallError("capget", err)
	}
	has := func(c int) bool { return sets[c/32].Effective&(1<<(c%32)) != 0 }
	var missing []string
	if !has(unix.CAP_NET_RAW) {
		missing = append(missing, "CAP_NET_RAW")
	}
	if !has(unix.CAP_NET_ADMIN) {
		missing = append(missing, "CAP_NET_ADMIN")
	}
	if !has(unix.CAP_BPF) && !has(unix.CAP_SYS_ADMIN) {
		missing = append(missing, "CAP_BPF")
	}
	if missing == nil {
		return nil
	}
	return fmt.Errorf("%w: the process lacks %s; run it as root, or grant them with `setcap cap_net_raw,cap_net_admin,cap_bpf=ep PROGRAM`",
		unix.EPERM, strings.Join(missing, ", "))
}
