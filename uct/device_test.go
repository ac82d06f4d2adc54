package uct

import (
	"errors"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
)

func addressed(name string, prefixes ...string) Device {
	d := Device{Name: name}
	for i, prefix := range prefixes {
		a := DeviceAddress{netip.MustParsePrefix(prefix), name}
		if i > 0 {
			a.Name += "@" + a.Prefix.Addr().String()
		}
		d.Addresses = append(d.Addresses, a)
	}
	return d
}

func namesOf(devices []Device) (names []string) {
	for _, d := range devices {
		names = append(names, d.Name)
	}
	return names
}

func TestDevicesRankByRouteThenNodeThenSpeed(t *testing.T) {
	placed := func(d Device, node int, gbps float64) Device {
		d.HasNUMANode, d.NUMANode, d.Gbps = true, node, gbps
		return d
	}
	devices := []Device{
		placed(addressed("link-local", "fe80::1/64"), 0, 800),
		{Name: "down", Unusable: errors.New("the port is down")},
		placed(addressed("far", "10.1.0.1/24"), 1, 400),
		placed(addressed("slow", "10.2.0.1/24"), 0, 25),
		placed(addressed("InfiniBand"), 0, 200),
		placed(addressed("subnet", "10.9.0.2/24"), 0, 100),
		placed(addressed("route", "10.3.0.1/24", "10.9.0.1/24"), 1, 10),
	}
	rank := func(peer, source netip.Addr) []string {
		return namesOf(rankDevices(devices, peer, source, func(node int) bool { return node == 0 }))
	}
	require.Equal(t, []string{"route@10.9.0.1", "subnet", "InfiniBand", "slow", "far", "link-local"},
		rank(netip.MustParseAddr("10.9.0.7"), netip.MustParseAddr("10.9.0.1")))
	require.Equal(t, []string{"InfiniBand", "subnet", "slow", "far", "route", "link-local"}, rank(netip.Addr{}, netip.Addr{}))
	require.Equal(t, "route", devices[6].Name, "the argument has changed")
}

func TestRankingAsksTheHostForItsRoute(t *testing.T) {
	devices := []Device{addressed("other", "192.0.2.1/24"), addressed("loopback", "127.0.0.1/32")}
	for _, peer := range []string{"127.0.0.9", "::ffff:127.0.0.9"} {
		require.Equal(t, []string{"loopback", "other"}, namesOf(RankDevices(devices, netip.MustParseAddr(peer))))
	}
}
