package devx_test

import (
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/devxtest"
)

// recorder keeps the state changes that pass through it.
type recorder struct {
	devx.Driver
	changes [][]byte
}

func (r *recorder) Modify(h devx.Handle, in, out []byte) error {
	r.changes = append(r.changes, slices.Clone(in))
	return r.Driver.Modify(h, in, out)
}

// words lists the words of a state change that are not 0: its optional
// parameters, and then its QP context by bit offset.
func words(in []byte) string {
	const optional, context = 16, 24
	list := []string{fmt.Sprintf("opt:%x", binary.BigEndian.Uint32(in[optional:]))}
	for at := context; at < len(in); at += 4 {
		if w := binary.BigEndian.Uint32(in[at:]); w != 0 {
			list = append(list, fmt.Sprintf("%x:%08x", (at-context)*8, w))
		}
	}
	return strings.Join(list, " ")
}

// No model minds a wrong traffic class or timer, so the words are compared with
// ones worked out from Linux's mlx5_ifc.h, independently of package mlx5ifc.
func TestAConnectionSetsEveryFieldOfItsContext(t *testing.T) {
	for _, link := range []struct {
		name  string
		roce  bool
		route string
	}{
		{"InfiniBand", false, "e0:00850123 100:00000009 120:068abcde 140:20010db8 1a0:00000007 1e0:03010000"},
		{"RoCE", true, "100:00000009 120:068abcde 140:20010db8 1a0:00000007 1c0:001afcf4 1e0:30010201 200:02030405"},
	} {
		t.Run(link.name, func(t *testing.T) {
			driver := &recorder{Driver: fixedMAC{must(newAdapter(t, mlx5sim.Config{RoCE: link.roce}).Open())}}
			r := devxtest.NewRig(t, must(devx.Open(driver)))
			r.Config.Local = must(r.Local(1, devx.PathOptions{
				MTU: 3, ReadDepth: 6, SL: 3, TrafficClass: 0x68, HopLimit: 9, AckTimeout: 60 * time.Millisecond,
				Retries: 5, RNRDelay: 640 * time.Microsecond, RNRRetries: 4,
			}))
			path := must(r.Config.Local.PathTo(r.Config.Local.Address))
			path.Global, path.DGID, path.HopLimit, path.TrafficClass = true, [16]byte{0x20, 0x01, 0x0d, 0xb8, 15: 7}, 9, 0x68
			path.DLID, path.SrcPathBits, path.FlowLabel = 0x123, 5, 0xabcde
			require.NoError(t, must(r.PD.CreateRC(r.Config)).Connect(devx.Peer{QPN: 0x654321, SendPSN: 0x111111, RecvPSN: 0x222222, Path: path}))

			route := strings.Replace(link.route, "100:0000", fmt.Sprintf("100:00%02x", path.SGIDIndex), 1)
			require.Len(t, driver.changes, 3)
			require.Equal(t, "opt:0 0:00001800 1e0:00010000 480:00004000", words(driver.changes[0]))
			require.Equal(t, "opt:e 0:00001800 40:7e000000 a0:00654321 "+route+" 480:0043e000 4a0:0c222222", words(driver.changes[1]))
			require.Equal(t, "opt:0 0:00001800 100:70000000 380:80458000 3c0:00111111", words(driver.changes[2]))
		})
	}
}

// newerCard adds a bond of two ports and out-of-order placement to the model's
// capabilities.
type newerCard struct{ *recorder }

func (c newerCard) Command(in, out []byte) error {
	const queryCaps, queryBond, caps = 0x100, 0x842, 16 * 8
	set := func(bits ...int) {
		for _, bit := range bits {
			out[bit/8] |= 0x80 >> (bit % 8)
		}
	}
	switch opcode, group := binary.BigEndian.Uint16(in), in[7]>>1; {
	case opcode == queryBond:
		set(0x5f)
	case opcode == queryCaps && group == 0x20:
		set(caps + 0x88)
	case opcode == queryCaps && group == 0:
		defer set(caps+0x20, caps+0x1ca, caps+0x1f8, caps+0x27e)
		fallthrough
	default:
		return c.Driver.Command(in, out)
	}
	return nil
}

// Modify keeps from the model the fields that it has not offered.
func (c newerCard) Modify(_ devx.Handle, in, _ []byte) error {
	c.changes = append(c.changes, slices.Clone(in))
	return nil
}

func TestQPsTakeTurnsOnABondAndInsistOnOrder(t *testing.T) {
	card := newerCard{&recorder{Driver: must(newAdapter(t, mlx5sim.Config{RoCE: true}).Open())}}
	r := devxtest.NewRig(t, must(devx.Open(card)))
	r.Connect(must(r.PD.CreateRC(r.Config)), must(r.PD.CreateRC(r.Config)))
	start := func(in []byte) string { return strings.Join(strings.Fields(words(in))[:3], " ") }
	require.ElementsMatch(t, []string{"opt:800e 0:01001800 20:01000000", "opt:800e 0:02001800 20:01000000"},
		[]string{start(card.changes[2]), start(card.changes[4])})
}

type fixedMAC struct{ devx.Driver }

func (fixedMAC) ResolveMAC(devx.Handle, devx.Route) ([6]byte, error) {
	return [6]byte{2, 1, 2, 3, 4, 5}, nil
}
