package uct_test

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// The fuzzers get envelopes without their checksums and add right ones, so that
// their inputs reach the parsers behind.

func unsummed(b []byte) []byte { return b[:len(b)-crc32.Size] }

func summed(b []byte) []byte {
	return binary.LittleEndian.AppendUint32(slices.Clone(b), crc32.ChecksumIEEE(b))
}

func FuzzAddress(f *testing.F) {
	ep := connected(f)
	iface := ep.Interface()
	for _, address := range [][]byte{iface.Address(), ep.Address()} {
		require.NoError(f, iface.Reachable(summed(unsummed(address))))
		f.Add(unsummed(address))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		unreachable := iface.Reachable(summed(b))
		other, err := iface.Connect(summed(b), uct.EndpointConfig{})
		if unreachable == nil {
			require.NoError(t, err)
			require.NoError(t, other.Close())
		} else {
			require.ErrorContains(t, err, unreachable.Error())
		}
	})
}

// Whatever a key claims, no access with it leaves its region.
func FuzzKey(f *testing.F) {
	ep, memory := connected(f), make([]byte, 96)
	domain := ep.Interface().Domain()
	packed := must(must(domain.Register(memory[32:64], uct.RemoteAll)).PackKey())
	for _, offset := range []uint64{0, 25, 1<<64 - 8} {
		f.Add(unsummed(packed), offset)
	}
	f.Fuzz(func(t *testing.T, b []byte, offset uint64) {
		key, err := domain.UnpackKey(summed(b))
		if err != nil {
			require.ErrorIs(t, err, ucs.ErrInvalid)
			return
		}
		require.Positive(t, key.Len())
		_ = ep.PutShort([]byte("12345678"), key, offset)
		_ = ep.AtomicPost64(uct.AtomicAdd, 1, key, offset)
		require.NoError(t, key.Close())
		clear(memory[32:64])
		require.Equal(t, make([]byte, 96), memory)
	})
}

func TestMalformedEnvelopesAreExplained(t *testing.T) {
	domain := connected(t).Interface().Domain()
	good := unsummed(must(must(domain.Allocate(8, uct.RemoteAll)).PackKey()))
	const bounds = 10 + 2 + len("self") + 2
	for want, change := range map[string]func([]byte) []byte{
		"has version 2, not 1": func(b []byte) []byte { b[0] = 2; return b },
		"not a packed key":     func(b []byte) []byte { b[1] = 'i'; return b },
		"is malformed":         func(b []byte) []byte { return append(b, 0) },
		"runs past its end":    func(b []byte) []byte { b[11] = 1; return b },
		`for transport "Self"`: func(b []byte) []byte { b[12] = 'S'; return b },
		"an impossible region": func(b []byte) []byte { b[bounds+7] = 0x80; return b },
		"the key describes":    func(b []byte) []byte { b[bounds+8] = 0xff; return b },
	} {
		_, err := domain.UnpackKey(summed(change(slices.Clone(good))))
		require.ErrorIs(t, err, ucs.ErrInvalid)
		require.ErrorContains(t, err, want)
	}
}
