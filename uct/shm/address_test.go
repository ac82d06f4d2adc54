//go:build linux

package shm

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// Reachable would dial whatever the address names, so this stops at the parser.
func FuzzAddressAndKey(f *testing.F) {
	f.Add(address{name: name{1, 2}, anyUser: true}.interfaceBytes(), make([]byte, 8))
	f.Add([]byte{}, make([]byte, len(packedKey{})))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		if a, err := parseAddress(uct.Peer{Interface: first, Endpoint: second}); err == nil {
			require.Equal(t, first, a.interfaceBytes())
		} else {
			require.ErrorIs(t, err, ucs.ErrInvalid)
		}
		if binding, err := new(domain).UnpackKey(new(uct.RemoteKey), second); err == nil {
			require.Equal(t, second, binding.Handle.(*remoteRegion).key[:])
		} else {
			require.ErrorIs(t, err, ucs.ErrInvalid)
		}
	})
}
