package udproto

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSerialNumbersWrap(t *testing.T) {
	require.Equal(t, 3, serialLead[uint16](1, 0xfffe))
	require.Equal(t, -3, serialLead[uint16](0xfffe, 1))
	require.Equal(t, 0x7fff, serialLead[uint16](0x7fff, 0))
	require.Equal(t, -1<<31, serialLead[uint32](1<<31, 0))
	require.Zero(t, serialLead[uint32](9, 9))
}
