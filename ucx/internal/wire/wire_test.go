package wire

import (
	"bytes"
	"encoding/hex"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/rdma/ibpath"
)

// test/ucx checks the formats against UCX. Here the parsers meet any bytes, and must
// read back what is written from their result.

var sample = Address{UUID: 7, Devices: []Device{
	{Address: TCPDevice{IP: netip.MustParseAddr("10.0.0.1")}.Bytes(), Interfaces: []Interface{{Transport: TCP, MaxFrame: 8192, Address: TCPPort(80)}}},
	{Domain: 200, Address: make([]byte, 40), Interfaces: []Interface{
		{Transport: RCMlx5, Address: []byte{0}, Endpoints: []Endpoint{{1, RCEndpoint(RCMlx5, 5)}, {2, RCEndpoint(RCMlx5, 6)}}},
		{Transport: RCVerbs, Address: make([]byte, 70)},
	}},
}}

func TestLongFieldsOfAnAddress(t *testing.T) {
	got, err := ParseAddress(sample.Append(nil, WithUUID), WithUUID)
	require.NoError(t, err)
	require.Equal(t, sample, got)
}

func TestOldReleasesKeepFlagsInTheDomain(t *testing.T) {
	device := "6300" + "cf19" + "00000000000000000000000000000000" + "80"
	for trailer, domain := range map[string]uint8{"8280": 3, "8680": 0x63} {
		b, err := hex.DecodeString("20" + "0100000000000000" + device + trailer)
		require.NoError(t, err)
		a, err := ParseAddress(b, WithUUID)
		require.NoError(t, err)
		require.Equal(t, domain, a.Devices[0].Domain)
	}
}

func TestAnIntroductionsLayoutIsRecognisedAtEveryPort(t *testing.T) {
	for port := range uint16(256) {
		for _, final := range []bool{false, true} {
			endpoints := []Endpoint{{1, TCPEndpoint(port<<8, 2)}}
			want := Introduction{From: 1, Final: final, Address: Address{Devices: []Device{
				{Address: []byte{}, Interfaces: []Interface{{Transport: TCP, Address: TCPPort(port << 8), Endpoints: endpoints}}},
			}}}
			got, err := ParseIntroduction(want.Bytes())
			require.NoError(t, err)
			require.Equal(t, want, got)
		}
	}
}

func FuzzAddress(f *testing.F) {
	for layout := range Layout(4) {
		f.Add(sample.Append(nil, layout), uint8(layout))
	}
	f.Fuzz(func(t *testing.T, b []byte, bits uint8) {
		layout := Layout(bits) | WithUUID
		if a, err := ParseAddress(b, Layout(bits)); err == nil {
			again, err := ParseAddress(a.Append(nil, layout), layout)
			require.NoError(t, err)
			require.Equal(t, a, again)
		}
	})
}

func FuzzFrame(f *testing.F) {
	for id := range Keepalive + 1 {
		f.Add(uint8(id), append([]byte{1, 0, 1, 0, 2, 0, 0, 0}, bytes.Repeat([]byte{1}, 50)...))
	}
	f.Fuzz(func(t *testing.T, id uint8, payload []byte) {
		var frame, again Frame
		if frame.Parse(ID(id), payload) != nil {
			return
		}
		require.Equal(t, len(payload), FieldsLen(frame.ID)+len(frame.Data)+len(frame.Header))
		require.LessOrEqual(t, FieldsLen(frame.ID), MaxFields)
		require.NoError(t, again.Parse(ID(id), frame.Append(nil)[HeaderLen:]))
		require.Equal(t, frame, again)
	})
}

func FuzzKey(f *testing.F) {
	f.Add(Key{}.Append(nil))
	f.Add(Key{CUDAMemory, []DomainKey{{1, 2}, {63, 4}}}.Append(nil))
	f.Fuzz(func(t *testing.T, b []byte) {
		if k, err := ParseKey(b); err == nil {
			again, err := ParseKey(k.Append(nil))
			require.NoError(t, err)
			require.Equal(t, k, again)
		}
	})
}

func FuzzWireup(f *testing.F) {
	f.Add((&WireupMessage{Request, ErrorsPeer, 1, 2, 3, sample}).Append(nil)[HeaderLen:])
	f.Fuzz(func(t *testing.T, b []byte) {
		if m, err := ParseWireup(b); err == nil {
			again, err := ParseWireup(m.Append(nil)[HeaderLen:])
			require.NoError(t, err)
			require.Equal(t, m, again)
		}
	})
}

func FuzzIntroduction(f *testing.F) {
	for _, final := range []bool{false, true} {
		var b bytes.Buffer
		require.NoError(f, WriteControl(&b, StatusOK, (&Introduction{1, ErrorsPeer, sample, final}).Bytes()))
		f.Add(b.Bytes())
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		_, data, _ := ReadControl(bytes.NewReader(b))
		if i, err := ParseIntroduction(data); err == nil {
			again, err := ParseIntroduction(i.Bytes())
			require.NoError(t, err)
			require.Equal(t, i.From, again.From)
			require.Equal(t, i.Mode, again.Mode)
		}
	})
}

func FuzzTransportAddresses(f *testing.F) {
	f.Add(TCPDevice{netip.IPv6Loopback(), Host{inNamespace | 1, 2}}.Bytes())
	f.Add(sample.Devices[0].Address)
	f.Add(TCPEndpoint(1, 2))
	f.Add(Greeting{true, 3}.Append(nil, netip.MustParseAddrPort("[::1]:4"))[HeaderLen:])
	f.Add(RDMAPort(ibpath.Address{LID: 1, GID: ibpath.GID{0xfe, 0xc0, 15: 1}, GRHRequired: true, MTU: ibpath.MTU1024, Pkey: 0x8001}))
	f.Add(RDMAPort(ibpath.Address{Type: ibpath.GIDRoCEv2, GID: ibpath.GID{0xfd, 15: 1}, MTU: ibpath.MTU4096, Pkey: defaultPkey}))
	f.Fuzz(func(t *testing.T, b []byte) {
		if d, err := ParseTCPDevice(b); err == nil {
			again, err := ParseTCPDevice(d.Bytes())
			require.NoError(t, err)
			require.True(t, d == again || d.IP.IsLoopback() && again.IP.IsLoopback())
		}
		if port, key, err := ParseTCPEndpoint(b); err == nil {
			require.Equal(t, b, TCPEndpoint(port, key)[:len(b)])
		}
		if g, err := ParseGreeting(b); err == nil {
			again, err := ParseGreeting(g.Append(nil, netip.MustParseAddrPort("127.0.0.1:1"))[HeaderLen:])
			require.NoError(t, err)
			require.Equal(t, g, again)
		}
		if a, err := ParseRDMAPort(b); err == nil {
			again, err := ParseRDMAPort(RDMAPort(a))
			require.NoError(t, err)
			require.Equal(t, a, again)
		}
		for _, transport := range []Transport{RCMlx5, RCVerbs} {
			if qpn, err := ParseRCEndpoint(transport, b); err == nil {
				again, err := ParseRCEndpoint(transport, RCEndpoint(transport, qpn))
				require.NoError(t, err)
				require.Equal(t, qpn, again)
			}
		}
	})
}
