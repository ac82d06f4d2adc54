//go:build !linux

package devx

import (
	"errors"
	"fmt"
)

var errNotLinux = fmt.Errorf("devx: mlx5 devices need Linux: %w", errors.ErrUnsupported)

// List finds nothing: it exists so that programs that import gouct build
// everywhere.
func List() ([]DeviceInfo, error) { return nil, nil }

// OpenKernel fails.
func OpenKernel(string, Mode) (*Device, error) { return nil, errNotLinux }

func readNow(uintptr, []byte) error { return errNotLinux }
