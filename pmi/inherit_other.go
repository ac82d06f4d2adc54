//go:build !linux

package pmi

import (
	"errors"
	"fmt"
	"net"
)

func inherit(int) (net.Conn, error) {
	return nil, fmt.Errorf("gouct runs on Linux only: %w", errors.ErrUnsupported)
}
