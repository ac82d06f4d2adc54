//go:build !linux

package shm

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/uct/internal/driver"
)

func newDomain(Transport) (driver.Domain, error) {
	return nil, fmt.Errorf("gouct runs on Linux only: %w", errors.ErrUnsupported)
}
