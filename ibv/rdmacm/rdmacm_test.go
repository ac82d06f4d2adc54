package rdmacm

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ibv"
)

// What needs a kernel is tested in test/verbs.

func TestAddressesAsTypedReachTheKernel(t *testing.T) {
	for typed, want := range map[string]string{
		" 10.0.0.1:7471\r\n": "10.0.0.1:7471", "[::ffff:10.0.0.1]:1": "10.0.0.1:1", "[FD00::1]:65535": "[fd00::1]:65535", "[fe80::1%lo]:2": "[fe80::1%1]:2",
	} {
		ips, port, err := lookup(t.Context(), typed)
		require.NoError(t, err)
		var sockaddr [128]byte
		_, err = putSockaddr(&sockaddr, netip.AddrPortFrom(ips[0], port))
		require.NoError(t, err)
		assert.Equal(t, want, parseSockaddr(&sockaddr).String())
	}
}

func TestOnlyAnMTURefusalIsRetried(t *testing.T) {
	reject := func(data []byte) error {
		return fmt.Errorf("wrapped: %w", &RejectError{ReasonApplication, append(data, make([]byte, MaxRejectData-len(data))...)})
	}
	assert.Equal(t, ibv.MTU2048, offeredMTU(reject(mtuRefusal(ibv.MTU2048))))
	assert.Zero(t, offeredMTU(reject([]byte("busy"))))
	assert.Zero(t, offeredMTU(nil))
}
