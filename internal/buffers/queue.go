package buffers

import "github.com/gouct/gouct/internal/fifo"

// maxChunk keeps a long queue in pieces that are given back as it is read.
const maxChunk = 64 << 10

// A Queue is a first-in, first-out queue of bytes that holds no buffer while it is
// empty. The zero value is ready.
type Queue struct {
	chunks fifo.Queue[*Buffer] // each as long as it is filled
	taken  int                 // from the first chunk
	length int
}

// Len returns how many bytes the queue holds.
func (q *Queue) Len() int { return q.length }

// Space returns room at the back for between one and want bytes. Grow adds those
// that the caller has filled.
func (q *Queue) Space(want int) []byte {
	if q.chunks.Len() == 0 || len(q.last().Bytes) == cap(q.last().Bytes) {
		chunk := Get(min(max(want, q.length), maxChunk))
		chunk.Bytes = chunk.Bytes[:0]
		q.chunks.Push(chunk)
	}
	b := q.last().Bytes
	return b[len(b):min(cap(b), len(b)+want)]
}

func (q *Queue) last() *Buffer { return *q.chunks.At(q.chunks.Len() - 1) }

// Grow adds the first n bytes of what Space returned.
func (q *Queue) Grow(n int) {
	last := q.last()
	last.Bytes = last.Bytes[:len(last.Bytes)+n]
	q.length += n
}

// Append adds a copy of b.
func (q *Queue) Append(b []byte) {
	for len(b) > 0 {
		n := copy(q.Space(len(b)), b)
		q.Grow(n)
		b = b[n:]
	}
}

// DropLast removes the n newest bytes.
func (q *Queue) DropLast(n int) {
	rest := *q
	*q = Queue{}
	for keep := rest.Len() - n; q.Len() < keep; {
		front := rest.Front()
		front = front[:min(len(front), keep-q.Len())]
		q.Append(front)
		rest.Discard(len(front))
	}
}

// Front returns some of the oldest bytes, at least one unless the queue is empty.
func (q *Queue) Front() []byte {
	if q.length == 0 {
		return nil
	}
	return (*q.chunks.At(0)).Bytes[q.taken:]
}

// Discard removes the first n bytes of what Front returned.
func (q *Queue) Discard(n int) {
	q.taken += n
	q.length -= n
	if n > 0 && q.taken == len((*q.chunks.At(0)).Bytes) {
		q.chunks.Pop().Release()
		q.taken = 0
	}
}

// Read moves the oldest bytes into p, and returns how many.
func (q *Queue) Read(p []byte) (n int) {
	for n < len(p) && q.length > 0 {
		moved := copy(p[n:], q.Front())
		q.Discard(moved)
		n += moved
	}
	return n
}
