package mlx5mem

import (
	"bytes"
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/testenv"
)

func TestRecordsSharePagesAndComeBackZeroed(t *testing.T) {
	testenv.CheckLeaks(t)
	locked := 0
	pool := Pool{Register: func(pages []byte) (uint32, func() error, error) {
		locked += len(pages)
		return 1, func() error { locked -= len(pages); return nil }, nil
	}}
	const n = 1000
	queues, seen := make([]Queue, n), map[uint64]bool{}
	for i := range queues {
		q, err := pool.Alloc(QueueAlign)
		require.NoError(t, err)
		require.Zero(t, mem.Addr(q.Buf.Bytes)%QueueAlign)
		require.Zero(t, mem.Addr(q.Record.Bytes)%RecordSize)
		require.False(t, seen[mem.Addr(q.Record.Bytes)], "two queues share a record")
		queues[i], seen[mem.Addr(q.Record.Bytes)] = q, true
	}
	require.LessOrEqual(t, locked, n*(QueueAlign+RecordSize)+2*os.Getpagesize())

	copy(queues[1].Record.Bytes, bytes.Repeat([]byte{0xff}, RecordSize))
	require.NoError(t, pool.Free(queues[1]))
	for queues[1] = (Queue{}); len(queues) < n+100; {
		q, err := pool.Alloc(1)
		require.NoError(t, err)
		require.Equal(t, make([]byte, RecordSize), q.Record.Bytes)
		queues = append(queues, q)
	}
	for _, q := range queues {
		require.NoError(t, pool.Free(q))
	}
	require.Zero(t, locked)
}

func TestARefusedRecordFreesItsQueue(t *testing.T) {
	testenv.CheckLeaks(t)
	refused, calls := errors.New("refused"), 0
	pool := Pool{Register: func([]byte) (uint32, func() error, error) {
		calls++
		if calls == 2 {
			return 0, nil, refused
		}
		return 1, func() error { return nil }, nil
	}}
	_, err := pool.Alloc(1 << 17)
	require.ErrorIs(t, err, refused)
}

func TestAFreshCQBelongsToTheDeviceFromAnyStart(t *testing.T) {
	buf := make([]byte, 4*64)
	InvalidateCQ(buf, 4, 64, 6) // counters 6 and 7 are in an odd pass, 8 and 9 in an even one
	require.Equal(t, []byte{0xf1, 0xf1, 0xf0, 0xf0}, []byte{buf[63], buf[127], buf[191], buf[255]})
}
