package core

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSpareMessagesFollowTheSizeInUse(t *testing.T) {
	p := messagePool{limit: 64 << 10}
	burst := func(size, count int) func() {
		held := make([]*message, count)
		return func() {
			for i := range held {
				held[i] = p.get(size)
			}
			for _, m := range held {
				p.put(m)
			}
		}
	}
	burst(100, 1000)()
	require.Less(t, p.weight, p.limit+1024)
	// The first message of the new size finds room, and so must the others.
	p.get(100)
	require.Zero(t, testing.AllocsPerRun(10, burst(4000, 8)))
}
