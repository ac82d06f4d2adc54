package mem

import (
	"encoding/binary"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestMapIsZeroedAlignedAndCounted(t *testing.T) {
	before := Live()
	b, err := Map(100)
	require.NoError(t, err)
	require.Equal(t, make([]byte, 100), b)
	require.Zero(t, Addr(b)%uint64(os.Getpagesize()))
	require.Equal(t, before+1, Live())

	copy(At(Addr(b)+8, 8), "abcdefgh")
	require.Equal(t, binary.NativeEndian.Uint64([]byte("abcdefgh")), *Uint64(b[8:]))
	require.Equal(t, []byte("efgh"), BytesOf(Uint32(b[12:])))
	require.Panics(t, func() { Uint64(b[93:]) })

	require.NoError(t, Unmap(b))
	require.Error(t, Unmap(b))
	_, err = Map(1 << 62)
	require.Error(t, err)
	require.Equal(t, before, Live())
}

// opaque is a call that escape analysis cannot see into. It recurses first, so
// that the stack moves under what was borrowed.
var opaque func(depth int, b []byte, words []int, f func([]byte) int) int

func TestBorrowedArgumentsStayOnAStackThatMoves(t *testing.T) {
	opaque = func(depth int, b []byte, words []int, f func([]byte) int) int {
		if depth > 0 {
			return opaque(depth-1, b, words, f)
		}
		words[0] = 7
		return f(b)
	}
	var got [4]byte
	var word int
	lend := func() {
		var buf [4]byte
		var words [1]int
		source := [...]byte{1, 2, 3, 4}
		opaque(10_000, BorrowBytes(buf[:]), Borrow(words[:]), BorrowFunc(func(dst []byte) int { return copy(dst, source[:]) }))
		got, word = buf, words[0]
	}
	lend()
	require.Equal(t, [...]byte{1, 2, 3, 4}, got)
	require.Equal(t, 7, word)
	require.Zero(t, testing.AllocsPerRun(10, lend))
}
