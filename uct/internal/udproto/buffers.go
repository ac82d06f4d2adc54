package udproto

import "github.com/gouct/gouct/internal/mem"

// Sizes are the depths of an RDMA link's queues, each a power of two.
type Sizes struct{ Sends, Receives int }

// Sizes returns the depths that suit the role. Together their buffers lock
// 2.9 MiB, so that two interfaces fit the usual limit of 8 MiB.
func (r Role) Sizes() Sizes {
	if r == RoleSentry {
		return Sizes{Sends: 32, Receives: 32}
	}
	return Sizes{Sends: 128, Receives: 2 * window}
}

const (
	// grhSize is what a device writes before a datagram that it receives.
	grhSize = 40
	// bufferSize takes any datagram, since one too long would stop the queue pair.
	bufferSize = 4096 + 64
)

// Buffers are the memory that an RDMA link registers: one buffer for each entry
// of its two queues.
type Buffers struct {
	all   []byte
	sizes Sizes
}

// MapBuffers returns buffers outside the Go heap.
func MapBuffers(sizes Sizes) (Buffers, error) {
	all, err := mem.Map((sizes.Sends + sizes.Receives) * bufferSize)
	return Buffers{all, sizes}, err
}

// All returns the memory to register.
func (b *Buffers) All() []byte { return b.all }

func (b *Buffers) at(index int) []byte { return b.all[index*bufferSize:][:bufferSize] }

// Send returns the buffer of the n'th send.
func (b *Buffers) Send(n uint32) []byte { return b.at(b.sizes.Receives + int(n)&(b.sizes.Sends-1)) }

// Receive returns the buffer of the n'th receive.
func (b *Buffers) Receive(n uint32) []byte { return b.at(int(n) & (b.sizes.Receives - 1)) }

// Packet returns the datagram of the n'th receive, whose completion gave length.
func (b *Buffers) Packet(n, length uint32) []byte {
	return b.Receive(n)[grhSize:min(max(length, grhSize), bufferSize)]
}

// Close unmaps the buffers.
func (b *Buffers) Close() error { return mem.Unmap(b.all) }
