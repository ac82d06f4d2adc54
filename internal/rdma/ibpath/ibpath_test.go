package ibpath

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
)

func gid(ip string) GID { return netip.MustParseAddr(ip).As16() }

// pairs lists each address as v1 and v2, as Linux does. "" leaves a hole.
func pairs(netdev string, first uint8, ips ...string) []GIDEntry {
	var table []GIDEntry
	for i, ip := range ips {
		if ip != "" {
			index := first + uint8(2*i)
			table = append(table,
				GIDEntry{GID: gid(ip), Index: index, Type: GIDRoCEv1, Netdev: netdev},
				GIDEntry{GID: gid(ip), Index: index + 1, Type: GIDRoCEv2, Netdev: netdev})
		}
	}
	return table
}

func rocePort(mtu MTU, gids []GIDEntry) *PortAttr {
	return &PortAttr{Num: 1, State: PortActive, Link: Ethernet, ActiveMTU: mtu, GIDs: gids, Pkeys: []uint16{0xffff}}
}

func ibPort(lid uint16, pkeys ...uint16) *PortAttr {
	return &PortAttr{Num: 2, State: PortActive, Link: InfiniBand, ActiveMTU: MTU4096, LID: lid,
		GIDs: []GIDEntry{{GID: gid("fe80::1")}}, Pkeys: pkeys}
}

func mustLocal(t *testing.T, p *PortAttr, depth int, o Options) *Local {
	t.Helper()
	l, err := NewLocal(p, depth, o)
	require.NoError(t, err)
	return l
}

func TestGIDChoicePrefersRoutableRoCEv2OnVisibleInterface(t *testing.T) {
	mixed := append(pairs("eth0", 0, "fe80::1", "10.0.0.1"), pairs("eth0.7", 4, "2001:db8::7")...)
	for name, c := range map[string]struct {
		table    []GIDEntry
		selector string
		want     uint8
	}{
		"private IPv4":         {pairs("eth0", 0, "fe80::1", "192.168.1.2"), "", 3},
		"holes":                {pairs("eth0", 0, "fe80::1", "", "", "10.0.0.1"), "", 7},
		"zeroed entries":       {pairs("eth0", 0, "::", "fe80::1"), "", 3},
		"IPv6 only":            {pairs("eth0", 0, "fe80::1", "fd00::1"), "", 3},
		"IPv4 before IPv6":     {pairs("eth0", 0, "2001:db8::1", "10.0.0.1"), "", 3},
		"link-local IPv4":      {pairs("eth0", 0, "169.254.0.1", "2001:db8::1"), "", 3},
		"only link-local":      {pairs("eth0", 0, "fe80::1"), "", 1},
		"another namespace":    {append(pairs("", 0, "10.0.0.1"), pairs("eth0", 2, "fe80::1", "fd00::2")...), "", 5},
		"by index":             {mixed, " 0\r\n", 0},
		"by address":           {mixed, "2001:DB8::7", 5},
		"by mapped address":    {mixed, "::ffff:10.0.0.1", 3},
		"by address with zone": {mixed, "fe80::1%eth0", 1},
		"by interface":         {mixed, "eth0.7", 5},
	} {
		got, err := rocePort(MTU1024, c.table).ChooseGID(c.selector)
		require.NoError(t, err, name)
		assert.Equal(t, c.want, got.Index, name)
	}
	assert.Equal(t, "port 1, GID 3: 10.0.0.1, RoCE v2 on eth0, pkey 0xffff, MTU 1024",
		mustLocal(t, rocePort(MTU1024, mixed), 1, Options{}).String())
}

func TestUnusablePortOrOptionIsExplained(t *testing.T) {
	good := rocePort(MTU1024, pairs("eth0", 0, "10.0.0.1"))
	for want, c := range map[string]struct {
		port *PortAttr
		opts Options
	}{
		"ip link set":           {&PortAttr{State: PortDown, Link: Ethernet}, Options{}},
		"opensm":                {&PortAttr{State: PortInit, Link: InfiniBand}, Options{}},
		"network namespace":     {rocePort(MTU1024, pairs("", 0, "10.0.0.1")), Options{}},
		"it has GID 0: 10.0.0.": {good, Options{GID: "9"}},
		"not in partition":      {good, Options{Pkey: 5}},
		"in no partition":       {ibPort(1, 0, 0x8000), Options{}},
		"option SL":             {good, Options{SL: 8}},
		"option MTU":            {good, Options{MTU: 9}},
		"option Retries":        {good, Options{Retries: 8}},
		"option RNRRetries":     {good, Options{RNRRetries: 7}},
		"option RNRDelay":       {good, Options{RNRDelay: time.Second}},
		"option AckTimeout":     {good, Options{AckTimeout: -1}},
	} {
		_, err := NewLocal(c.port, 1, c.opts)
		assert.ErrorContains(t, err, want)
	}
}

func TestBothEndsTakeTheSmallerMTUAndReadDepth(t *testing.T) {
	a := mustLocal(t, rocePort(MTU4096, pairs("eth0", 0, "fe80::1", "10.0.0.1")), 4, Options{SL: 3, TrafficClass: 106})
	b := mustLocal(t, rocePort(MTU1024, pairs("eth0", 0, "10.0.0.2")), 1024, Options{Retries: -1, RNRRetries: 2})
	ab, err := a.PathTo(b.Address)
	require.NoError(t, err)
	assert.Equal(t, Path{
		Route: Route{Port: 1, SL: 3, Global: true, DGID: gid("10.0.0.2"), SGIDIndex: 3, HopLimit: 255, TrafficClass: 106, FlowLabel: ab.FlowLabel},
		MTU:   MTU1024, ReadDepth: 4, AckTimeout: 18, Retries: 7, RNRTimer: 12, RNRRetries: 7,
	}, ab)
	assert.NotZero(t, ab.FlowLabel)
	ba, err := b.PathTo(a.Address)
	require.NoError(t, err)
	assert.Equal(t, []uint8{uint8(MTU1024), 4, 0, 2}, []uint8{uint8(ba.MTU), ba.ReadDepth, ba.Retries, ba.RNRRetries})
	assert.Equal(t, uint16(0xc000|0x3cde^0x2a), (&Route{FlowLabel: 0xabcde}).UDPSourcePort())
}

func TestInfiniBandRoutesByLIDInAFullPartition(t *testing.T) {
	a := mustLocal(t, ibPort(1, 0x7fff, 0, 0x8005), 16, Options{})
	b := mustLocal(t, ibPort(9, 0xffff, 0x0005), 16, Options{Pkey: 0x8005})
	p, err := a.PathTo(b.Address)
	require.NoError(t, err)
	assert.Equal(t, Route{Port: 2, DLID: 9}, p.Route)
	assert.Equal(t, uint16(2), p.PkeyIndex)

	b.Address.GRHRequired = true
	p, err = a.PathTo(b.Address)
	require.NoError(t, err)
	assert.Equal(t, Route{Port: 2, DLID: 9, Global: true, DGID: gid("fe80::1"), HopLimit: 255}, p.Route)
}

func TestUnreachablePeerIsExplained(t *testing.T) {
	roce := func(typ GIDType, ip string) Address {
		return Address{Type: typ, GID: gid(ip), MTU: MTU1024, Pkey: 0xffff}
	}
	ib := func(ip string, pkey uint16) Address { return Address{GID: gid(ip), LID: 1, MTU: MTU1024, Pkey: pkey} }
	for want, c := range map[string][2]Address{
		"protocols":  {roce(GIDRoCEv1, "10.0.0.1"), roce(GIDRoCEv2, "10.0.0.2")},
		"IPv6":       {roce(GIDRoCEv2, "10.0.0.1"), roce(GIDRoCEv2, "fd00::1")},
		"subnets":    {ib("fe80::1", 0xffff), ib("fec0::1", 0xffff)},
		"partitions": {ib("fe80::1", 0xffff), ib("fe80::2", 0x8001)},
		"limited":    {ib("fe80::1", 0x7fff), ib("fe80::2", 0x7fff)},
	} {
		err := c[0].Reach(c[1])
		assert.ErrorIs(t, err, ucs.ErrUnreachable)
		assert.ErrorContains(t, err, want)
	}
}

func TestTimerCodes(t *testing.T) {
	for code, micros := range map[RNRTimer]time.Duration{0: 655360, 1: 10, 2: 20, 3: 30, 5: 60, 12: 640, 13: 960, 31: 491520} {
		assert.Equal(t, micros*time.Microsecond, code.Duration())
		assert.Equal(t, code, RNRTimerFor(micros*time.Microsecond))
	}
	assert.Equal(t, AckTimeout(14), AckTimeoutFor(67*time.Millisecond))
	assert.Equal(t, AckTimeout(1), AckTimeoutFor(1))
}

func FuzzParseAddress(f *testing.F) {
	whole := Address{Type: GIDRoCEv2, GID: gid("10.0.0.1"), Pkey: 0xffff, MTU: MTU2048, ReadDepth: 16, GRHRequired: true}.Append(nil)
	_, err := ParseAddress(whole)
	require.NoError(f, err)
	for i := range whole {
		f.Add(whole[:i])
		f.Add(append(append(whole[:i:i], ^whole[i]), whole[i+1:]...))
	}
	f.Add(append(whole, 0))
	f.Fuzz(func(t *testing.T, b []byte) {
		a, err := ParseAddress(b)
		if err != nil {
			require.ErrorIs(t, err, errBadAddress)
			return
		}
		require.Equal(t, b, a.Append(nil))
	})
}
