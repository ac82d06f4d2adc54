//go:build !linux

package poller

import (
	"errors"
	"fmt"
)

var errNotLinux = fmt.Errorf("gouct runs on Linux only: %w", errors.ErrUnsupported)

// Poller exists so that programs that import gouct build everywhere.
type Poller struct{}

func New() (*Poller, error)      { return nil, errNotLinux }
func (*Poller) Add(int) error    { return errNotLinux }
func (*Poller) Remove(int) error { return errNotLinux }
func (*Poller) Sleep() error     { return errNotLinux }
func (*Poller) Wake()            {}
func (*Poller) Close() error     { return errNotLinux }
