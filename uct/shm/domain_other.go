//go:build !linux

package shm

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/uct"
)

func newDomain(Transport) (uct.DomainDriver, error) {
	return nil, fmt.Errorf("gouct runs on Linux only: %w", errors.ErrUnsupported)
}
