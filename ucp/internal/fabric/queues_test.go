package fabric

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/uct/rc"
)

func TestQueuesGrowWithTheLimitAndStillFitIt(t *testing.T) {
	const mib = 1 << 20
	for _, processors := range []int{1, 2, 16, 256} {
		last := queuesFor(8*mib, processors)
		require.Equal(t, rc.Config{SendQueue: 64, SendCQ: 4096, SendBuffers: 64, ReceiveBuffers: 255}, last)
		require.Less(t, workerMemory(last)+1000*shortQueue*blockSize, uint64(8*mib))
		for limit := uint64(9 * mib); limit < 1<<40; limit += limit / 7 {
			q := queuesFor(limit, processors)
			require.GreaterOrEqual(t, q.SendQueue, last.SendQueue)
			if q.ReceiveBuffers > 255 {
				require.LessOrEqual(t, uint64(processors)*workerMemory(q), limit/4)
			}
			last = q
		}
		require.Equal(t, []int{512, 4095}, []int{last.SendQueue, last.ReceiveBuffers})
	}
	require.Equal(t, rc.Config{SendQueue: 512, SendCQ: 16384, SendBuffers: 128, ReceiveBuffers: 1023}, queuesFor(256*mib, 4))
}
