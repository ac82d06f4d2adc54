package buffers_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gouct/gouct/internal/buffers"
)

func TestABufferIsAtMostTwiceWhatWasAskedFor(t *testing.T) {
	for _, size := range []int{0, 1, 64, 65, 4096, 100_000, 64 << 20, 64<<20 + 1} {
		b := buffers.Get(size)
		require.Len(t, b.Bytes, size)
		require.LessOrEqual(t, cap(b.Bytes), max(64, 2*size))
		b.Release()
	}
}

func TestAQueueActsAsABytesBufferDoes(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var queue buffers.Queue
		var control bytes.Buffer
		next := 0
		size := rapid.OneOf(rapid.IntRange(0, 100), rapid.IntRange(0, 100_000))
		t.Repeat(map[string]func(*rapid.T){
			"append": func(t *rapid.T) {
				b := make([]byte, size.Draw(t, "size"))
				for i := range b {
					next++
					b[i] = byte(next % 251)
				}
				queue.Append(b)
				control.Write(b)
			},
			"drop last": func(t *rapid.T) {
				n := min(size.Draw(t, "size"), control.Len())
				queue.DropLast(n)
				control.Truncate(control.Len() - n)
			},
			"leave space unused": func(*rapid.T) { queue.Space(10) },
			"read": func(t *rapid.T) {
				got := make([]byte, size.Draw(t, "size"))
				require.True(t, bytes.Equal(control.Next(len(got)), got[:queue.Read(got)]))
			},
			"": func(t *rapid.T) { require.Equal(t, control.Len(), queue.Len()) },
		})
	})
}
