package mem

import "errors"

// A Block is zeroed, page-aligned memory outside the Go heap. It must hold no Go
// pointers, and nothing but Close frees it.
type Block struct {
	bytes []byte
	fd    int  // of the memfd, or -1
	owner bool // whether Close takes the pages away from peers too
}

// ErrUnsealed means that a peer's descriptor is not safe to map.
var ErrUnsealed = errors.New("something other than a sealed memfd")

// Bytes returns the memory, or nil after Close.
func (b *Block) Bytes() []byte { return b.bytes }

// FD returns the descriptor that a peer passes to MapPeer, or -1 if there is none.
// It stays the block's.
func (b *Block) FD() int { return b.fd }
