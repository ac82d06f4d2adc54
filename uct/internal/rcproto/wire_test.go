package rcproto

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// The protocol is tested on its back ends, in uct/mlx5 and test/verbs.

func FuzzEndpointAddress(f *testing.F) {
	valid := endpointAddress{qpn: 0xabcdef, psn: 5, window: 128, probe: Remote{0x1000, 7}}.encode()
	for n := range len(valid) + 1 {
		f.Add(valid[:n])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		address, err := parseEndpointAddress(b)
		if err != nil {
			require.ErrorIs(t, err, ucs.ErrInvalid)
			return
		}
		require.Equal(t, b, address.encode())
	})
}

func FuzzKey(f *testing.F) {
	valid := PackKey(Remote{0x1000, 7})
	for n := range len(valid) + 1 {
		f.Add(valid[:n])
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		binding, err := UnpackKey(new(uct.RemoteKey), b)
		if err != nil {
			require.ErrorIs(t, err, ucs.ErrInvalid)
			return
		}
		require.Equal(t, b, PackKey(Remote{binding.Base, binding.Key}))
	})
}
