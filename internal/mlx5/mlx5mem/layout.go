package mlx5mem

const (
	segment = 16
	// LinkSize is what precedes the buffers in an entry of a shared receive queue.
	LinkSize = segment
	// SendBlock is the unit of a send queue.
	SendBlock = 64
)

// RecvRecord returns the record's word for the receive queue.
func (q *Queue) RecvRecord() []byte { return q.Record.Bytes[0:4:4] }

// SendRecord returns the record's word for the send queue.
func (q *Queue) SendRecord() []byte { return q.Record.Bytes[4:8:8] }

// CQRecord returns a CQ's record: the consumer index, then the arming word.
func (q *Queue) CQRecord() []byte { return q.Record.Bytes[0:8:8] }

// RecvStride returns the size of a receive entry with so many buffers after a
// header.
func RecvStride(header, buffers int) int { return CeilPow2(header + max(buffers, 1)*segment) }

// RecvEntries rounds up the length of a queue pair's own receive queue, so that
// the send queue after it is aligned.
func RecvEntries(n, stride int) int { return max(CeilPow2(n), SendBlock/stride) }

// InvalidateCQ gives each entry of a CQ's first pass, which starts at the given
// counter, the invalid opcode and the wrong owner, so that a poller may test
// either.
func InvalidateCQ(buf []byte, entries, stride int, start uint32) {
	const invalidOpcode = 0xf0
	for i := int(start); i < int(start)+entries; i++ {
		buf[(i%entries+1)*stride-1] = invalidOpcode | byte(^(i/entries)&1)
	}
}
