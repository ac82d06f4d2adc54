package tcp

import (
	"fmt"
	"hash/fnv"
	"net"
	"net/netip"
	"os"
	"strings"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A class says how likely another host is to reach a network interface.
type class uint8

const (
	classPreferred class = iota // holds a default route, or was named by the user
	classHardware
	classVirtual // a bridge, an overlay, a tunnel
	classLoopback
)

type localAddress struct {
	prefix netip.Prefix
	class  class
}

// A netDevice is a network interface. It has addresses only while it is up.
type netDevice struct {
	name      string
	class     class
	addresses []localAddress
}

var errNoAddress = fmt.Errorf("%w: the network interface is down, or has no address but link-local ones", ucs.ErrDevice)

func (d netDevice) describe() uct.Device {
	if len(d.addresses) == 0 {
		return uct.Device{Name: d.name, Description: "TCP", Unusable: errNoAddress}
	}
	var texts []string
	for _, a := range d.addresses {
		texts = append(texts, a.prefix.Addr().String())
	}
	return uct.Device{Name: d.name, Description: "TCP on " + strings.Join(texts, ", ")}
}

func scanNetwork() ([]netDevice, error) {
	all, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	routed := defaultRoutes()
	devices := make([]netDevice, len(all))
	for i, in := range all {
		d := &devices[i]
		d.name, d.class = in.Name, classify(in, routed[in.Name])
		if in.Flags&net.FlagUp == 0 {
			continue
		}
		addresses, err := in.Addrs()
		if err != nil {
			return nil, err
		}
		for _, a := range addresses {
			if p, err := netip.ParsePrefix(a.String()); err == nil && (p.Addr().IsGlobalUnicast() || p.Addr().IsLoopback()) {
				d.addresses = append(d.addresses, localAddress{p, d.class})
			}
		}
	}
	return devices, nil
}

func classify(in net.Interface, hasDefaultRoute bool) class {
	if in.Flags&net.FlagLoopback != 0 {
		return classLoopback
	}
	if hasDefaultRoute {
		return classPreferred
	}
	if _, err := os.Stat("/sys/class/net/" + in.Name + "/device"); err == nil {
		return classHardware
	}
	return classVirtual
}

// defaultRoutes names the interfaces that hold a default route. It only ranks
// addresses, so a missing /proc does no harm.
func defaultRoutes() map[string]bool {
	names := map[string]bool{}
	v4, _ := os.ReadFile("/proc/net/route")
	for line := range strings.Lines(string(v4)) {
		if f := strings.Fields(line); len(f) > 7 && f[7] == "00000000" { // the mask
			names[f[0]] = true
		}
	}
	v6, _ := os.ReadFile("/proc/net/ipv6_route")
	for line := range strings.Lines(string(v6)) {
		if f := strings.Fields(line); len(f) > 9 && f[1] == "00" { // the prefix length
			names[f[9]] = true
		}
	}
	return names
}

// networkStack returns a number that processes share if they share a loopback
// interface, or zero if that cannot be told.
func networkStack() uint64 {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return 0
	}
	namespace, err := os.Readlink("/proc/self/ns/net")
	if err != nil {
		return 0
	}
	h := fnv.New64a()
	_, _ = h.Write(append(boot, namespace...)) // never fails
	return h.Sum64()
}
