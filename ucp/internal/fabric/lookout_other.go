//go:build !linux

package fabric

import "errors"

type lookout struct{}

func newLookout() (*lookout, error)    { return nil, errors.ErrUnsupported }
func (*lookout) add(int, func()) error { return errors.ErrUnsupported }
func (*lookout) remove(int)            {}
func (*lookout) close() error          { return nil }
