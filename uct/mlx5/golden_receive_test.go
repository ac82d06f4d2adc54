package mlx5

import (
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
)

type receiveVector struct {
	vectorHead
	Entries, Stride, Index int
	MaxSGE                 int    `json:"max_sge"`
	NextIndex              uint16 `json:"next_index"`
	Counter                uint16
	SGEs                   []segmentVector

	Bytes, Mask, DBRec hexBytes
	NextCounter        uint16 `json:"next_counter"`
}

func TestGoldenReceive(t *testing.T) {
	eachVector(t, []string{"rq", "srq"}, func(t *testing.T, v receiveVector) {
		ring := mlx5hw.Ring{
			Buf: queueMemory(t, v.Entries*v.Stride), Entries: v.Entries, Stride: v.Stride, Record: queueMemory(t, 4),
		}
		clear(ring.Buf) // as a new queue is
		var buffers []mlx5hw.Data
		for _, s := range v.SGEs {
			buffers = append(buffers, s.data())
		}
		// The record counts the entry being posted, whatever the producer calls it.
		counter := uint16(binary.BigEndian.Uint32(v.DBRec)) - 1
		require.Equal(t, v.Counter+1, v.NextCounter)
		require.Contains(t, []uint16{v.Counter, v.Counter + 1}, counter)

		if v.Kind == "rq" {
			ring.Start = uint32(counter)
			q := mlx5hw.NewRecvQueue(ring)
			require.Equal(t, v.Index, q.Post(buffers...))
			q.Ring()
		} else {
			q := sharedQueueAt(ring, counter, uint16(v.Index), v.NextIndex)
			post := func() int { return q.Post(buffers...) }
			if v.Stride == 2*mlx5hw.SegmentSize && len(buffers) == 1 {
				post = func() int {
					const id = 1
					encoded, numbered := make([]mlx5hw.Segment, 2), new(mlx5hw.BufferQueue)
					numbered.Init(q)
					encoded[id].SetData(buffers[0].Addr, buffers[0].Length, buffers[0].Key)
					numbered.PostEach([]int{id}, encoded)
					*q = numbered.SharedQueue
					number := ring.Buf[v.Index*v.Stride:][8:16] // where UCX keeps a pointer, and rdma-core nothing
					require.EqualValues(t, id, binary.LittleEndian.Uint64(number))
					clear(number)
					return v.Index // whose bytes are compared below
				}
			}
			require.Equal(t, v.Index, post())
			q.Ring()
		}
		requireMasked(t, v.Bytes, v.Mask, ring.Buf[v.Index*v.Stride:][:v.Stride])
		require.Equal(t, []byte(v.DBRec), ring.Record)
	})
}

// sharedQueueAt returns a queue that has come, by use, to the given counter with
// index and then next as its only free slots.
func sharedQueueAt(ring mlx5hw.Ring, counter, index, next uint16) *mlx5hw.SharedQueue {
	// The last free slot is never posted, so each Free and Post swaps it.
	ring.Start = uint32(counter - uint16(ring.Entries) - 1)
	q := mlx5hw.NewSharedQueue(ring)
	for !q.Full() {
		q.Post()
	}
	tail, other := (uint16(ring.Start)-1)%uint16(ring.Entries), uint16(0)
	for other == index || other == next || other == tail {
		other++
	}
	for _, slot := range []uint16{other, index} {
		q.Free(slot)
		q.Post()
	}
	q.Free(next)
	return q
}
