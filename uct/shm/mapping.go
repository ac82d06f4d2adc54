//go:build linux

package shm

import (
	"errors"

	"github.com/gouct/gouct/internal/mem"
)

// mapForeign maps a descriptor from a peer, if touching it can never fault.
func mapForeign(fd, size int, writable bool) (*mem.Block, error) {
	block, err := mem.MapPeer(fd, size, writable)
	if errors.Is(err, mem.ErrUnsealed) {
		return nil, violation("%v", err)
	}
	return block, err
}

// unmap releases a block, if there is one.
func unmap(b *mem.Block) {
	_ = b.Close() // fails only for what was never mapped
}
