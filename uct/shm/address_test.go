//go:build linux

package shm

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// Reachable would dial whatever the address names, so this stops at the parser.
func FuzzAddressAndKey(f *testing.F) {
	f.Add(address{name: name{1, 2}, anyUser: true}.interfaceBytes(0), make([]byte, 8))
	f.Add([]byte{}, make([]byte, len(packedKey{})))
	f.Fuzz(func(t *testing.T, first, second []byte) {
		if a, err := parseAddress(driver.Peer{Interface: first, Endpoint: second}); err == nil {
			require.Equal(t, first, a.interfaceBytes(0))
		} else {
			require.ErrorIs(t, err, ucs.ErrInvalid)
		}
		if binding, err := new(domain).UnpackKey(new(uct.RemoteKey), second); err == nil {
			require.Equal(t, second, binding.Handle.(*packedKey)[:])
		} else {
			require.ErrorIs(t, err, ucs.ErrInvalid)
		}
	})
}

func TestChangedAddressIsRefusedBeforeDialing(t *testing.T) {
	const domain = 7
	good := address{name: name{1, 2}}.interfaceBytes(domain)
	parse := func(domain uint64, b []byte) error {
		_, err := parseAddress(driver.Peer{Domain: domain, Interface: b})
		return err
	}
	require.NoError(t, parse(domain, good))
	require.ErrorIs(t, parse(domain+1, good), ucs.ErrInvalid)
	for at := range good {
		require.ErrorIs(t, parse(domain, good[:at]), ucs.ErrInvalid)
		for flip := 1; flip < 256; flip++ {
			changed := bytes.Clone(good)
			changed[at] ^= byte(flip)
			require.ErrorIs(t, parse(domain, changed), ucs.ErrInvalid)
		}
	}
}
