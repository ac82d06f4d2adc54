package tcp

import (
	"fmt"
	"hash/fnv"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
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
	zone   string // of a link-local address: its interface's index
}

func (a localAddress) ip() netip.Addr { return a.prefix.Addr().WithZone(a.zone) }

func (a localAddress) linkLocal() bool { return a.zone != "" }

// isLinkLocal is for IPv6, where such an address is all that an unconfigured link has.
func isLinkLocal(ip netip.Addr) bool { return ip.Is6() && ip.IsLinkLocalUnicast() }

// A netDevice is a network interface. It has addresses only while it is up.
type netDevice struct {
	name      string
	class     class
	addresses []localAddress
}

var errNoAddress = fmt.Errorf("%w: the network interface is down, or has no address", ucs.ErrDevice)

// places returns where to listen. Nearly every interface has a link-local address, so
// those are used only if no other reaches beyond this host.
func (d netDevice) places() []localAddress {
	if !slices.ContainsFunc(d.addresses, func(a localAddress) bool { return a.prefix.Addr().IsGlobalUnicast() }) {
		return d.addresses
	}
	return slices.DeleteFunc(slices.Clone(d.addresses), localAddress.linkLocal)
}

func (d netDevice) describe() uct.Device {
	if len(d.addresses) == 0 {
		return uct.Device{Name: d.name, Description: "TCP", Unusable: errNoAddress}
	}
	var texts []string
	for _, a := range d.places() {
		texts = append(texts, a.prefix.Addr().String())
	}
	return uct.Device{Name: d.name, Description: "TCP on " + strings.Join(texts, ", ")}
}

// fitting returns as many addresses as fit an advert. Link-local ones give way.
func fitting(all []localAddress) []localAddress {
	others := slices.DeleteFunc(slices.Clone(all), localAddress.linkLocal)
	all = append(others, slices.DeleteFunc(slices.Clone(all), func(a localAddress) bool { return !a.linkLocal() })...)
	return all[:min(len(all), maxCandidates)]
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
			switch p, _ := netip.ParsePrefix(a.String()); { // the zero value is of no kind
			case p.Addr().IsGlobalUnicast() || p.Addr().IsLoopback():
				d.addresses = append(d.addresses, localAddress{prefix: p, class: d.class})
			case isLinkLocal(p.Addr()):
				d.addresses = append(d.addresses, localAddress{p, d.class, strconv.Itoa(in.Index)})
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
