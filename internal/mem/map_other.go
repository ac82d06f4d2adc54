//go:build !linux

package mem

import (
	"errors"
	"fmt"
)

var errNotLinux = fmt.Errorf("gouct runs on Linux only: %w", errors.ErrUnsupported)

// Map fails: it exists so that programs that import gouct build everywhere.
func Map(int) ([]byte, error) { return nil, errNotLinux }

// Unmap fails, as Map does.
func Unmap([]byte) error { return errNotLinux }
