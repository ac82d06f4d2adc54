package xdp

import (
	"bytes"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/rdma/ibpath"
)

func frameOf(source, destination string, qpn uint32, packet []byte) []byte {
	route := ibpath.Route{DGID: netip.MustParseAddr(destination).As16(), HopLimit: 64, FlowLabel: 5}
	t := newTemplate(mac{2, 0, 0, 0, 0, 1}, netip.MustParseAddr(source), 0x123, route)
	t.setNextHop(mac{2, 0, 0, 0, 0, 2})
	frame := bytes.Repeat([]byte{0xee}, 2048)
	return frame[:t.encode(frame, qpn, packet)]
}

var families = map[family][2]string{ipv4: {"10.0.0.1", "10.0.0.2"}, ipv6: {"fd00::1", "fd00::2"}}

func TestICRCCoversAllButWhatRoutersChange(t *testing.T) {
	variant := map[family][]int{ipv4: {1, 8, 10, 11}, ipv6: {0, 1, 2, 3, 7}}
	for f, ends := range families {
		frame := frameOf(ends[0], ends[1], 7, []byte("a packet!"))
		free := map[int]bool{f.udpAt() + udpSumAt: true, f.udpAt() + udpSumAt + 1: true, f.udpAt() + qpnAt: true}
		for _, at := range variant[f] {
			free[etherSize+at] = true
		}
		for at := range frame {
			frame[at] ^= 1
			packet, qpn, ok := f.decode(frame)
			if assert.Equal(t, at < etherSize || free[at], ok, "byte %d of IP header size %d", at, f) && ok {
				assert.Equal(t, "a packet!", string(packet))
				assert.EqualValues(t, 7, qpn)
			}
			frame[at] ^= 1
		}
	}
}

// FuzzFrame decodes its input as a frame, and then sends it as a packet.
func FuzzFrame(f *testing.F) {
	for _, ends := range families {
		for size := range 5 {
			frame := frameOf(ends[0], ends[1], firstQPN, make([]byte, size))
			f.Add(frame)
			f.Add(frame[:len(frame)-1])
			f.Add(append(frame, make([]byte, size)...)) // as Ethernet pads
		}
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		for f, ends := range families {
			frame := bytes.Clone(input)
			f.decode(frame)
			require.Equal(t, input, frame, "decoding must leave the frame as it was")

			want := input[:min(len(input), 1024)]
			packet, _, ok := f.decode(frameOf(ends[0], ends[1], firstQPN, want))
			require.True(t, ok)
			require.Equal(t, string(want), string(packet))
		}
	})
}
