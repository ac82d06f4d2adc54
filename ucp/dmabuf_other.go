//go:build !linux

package ucp

import (
	"errors"
	"fmt"
)

// RegisterDMABuf is Register for a part of a dma-buf, which only Linux has.
func RegisterDMABuf(int, int64, int, Access) (*Memory, error) {
	return nil, fmt.Errorf("ucp: %w: only Linux has dma-bufs", errors.ErrUnsupported)
}

type mappedDMABuf struct{}

func (*mappedDMABuf) close() error { return nil }
