package ibv

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/ucs"
)

// What needs a kernel is tested in test/verbs.

func TestOtherDriverIsUnsupportedByName(t *testing.T) {
	_, err := open(uverbs.Device{Name: "rocep1s0", Driver: "bnxt_en"})
	assert.ErrorIs(t, err, errors.ErrUnsupported)
	assert.ErrorContains(t, err, "rocep1s0: unsupported operation: its driver is bnxt_en")
}

func TestStatusMatchesItsKindOfError(t *testing.T) {
	assert.NoError(t, (&WC{}).Err())
	for status, want := range map[Status]error{
		StatusRetryExceeded: ucs.ErrPeerFailed, StatusFlushed: ucs.ErrCanceled, StatusRemoteAccess: ucs.ErrRemoteAccess, 200: ucs.ErrDevice,
	} {
		err := (&WC{Status: status}).Err()
		assert.ErrorIs(t, err, want)
		assert.ErrorIs(t, err, status)
	}
}

func FuzzParseQPAddress(f *testing.F) {
	address := QPAddress{Port: PortAddress{LID: 7, MTU: MTU4096, Pkey: 0xffff}, QPN: 0x123456, PSN: max24}
	whole := address.Bytes()
	parsed, err := ParseQPAddress(whole)
	require.NoError(f, err)
	require.Equal(f, address, parsed)
	for i := range whole {
		f.Add(whole[:i])
		f.Add(append(append(whole[:i:i], ^whole[i]), whole[i+1:]...))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		a, err := ParseQPAddress(b)
		if err != nil {
			require.ErrorIs(t, err, ucs.ErrInvalid)
			return
		}
		require.Equal(t, b, a.Bytes())
		require.LessOrEqual(t, max(a.QPN, a.PSN), uint32(max24))
	})
}
