//go:build !linux

package mlx5sim

import (
	"errors"
	"fmt"
	"os"
)

// pipeWriter exists so that programs that import the package build everywhere.
type pipeWriter int

func openPipe() (*os.File, pipeWriter, error) {
	return nil, -1, fmt.Errorf("mlx5sim runs on Linux only: %w", errors.ErrUnsupported)
}

func (pipeWriter) write([8]byte) (full bool) { return false }
func (*pipeWriter) close()                   {}
