package mlx5ifc

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestFieldsTouchOnlyTheirOwnBits(t *testing.T) {
	b := []byte{0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0, 0, 0, 0, 0, 0, 0, 0}
	Field{b, 4, 12}.Set(0x123)
	Flag{b, 17}.Set(false)
	Field{b, 32, 32}.Set(0x89abcdef)
	Field64{b, 64}.Set(0x0102030405060708)
	require.Equal(t, []byte{0xf1, 0x23, 0xbf, 0xff, 0x89, 0xab, 0xcd, 0xef, 1, 2, 3, 4, 5, 6, 7, 8}, b)

	require.Equal(t, uint32(0x123), Field{b, 4, 12}.Get())
	require.Equal(t, uint32(0x89abcdef), Field{b, 32, 32}.Get())
	require.Equal(t, uint64(0x0102030405060708), Field64{b, 64}.Get())
	require.True(t, Flag{b, 16}.Get())
	require.False(t, Flag{b, 17}.Get())
}

func TestAValueTooWideIsNotTruncated(t *testing.T) {
	require.Panics(t, func() { Field{make([]byte, 4), 8, 3}.Set(8) })
}
