package uct

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
)

// Each check is a predicate small enough to inline, and a function, off the hot
// path, that puts a failure into words.

// admits reports whether the endpoint takes an operation of n bytes now.
func (ep *Endpoint) admits(n, limit int) bool {
	return ep.refusal == nil && uint(n) <= uint(limit) && limit != 0
}

func (ep *Endpoint) reject(op Op, n, limit int) error {
	switch {
	case ep.Err() != nil:
		return ep.Err()
	case limit == 0:
		return fmt.Errorf("%v has no %v: %w", ep.domain, op, errors.ErrUnsupported)
	case n < 0:
		return fmt.Errorf("%w: %v cannot have %d bytes", ucs.ErrInvalid, op, n)
	case n > limit:
		return &ucs.LimitError{What: "the length of " + op.String(), Need: n, Limit: limit}
	}
	return ep.refused(ep.refusal)
}

// refused counts and returns the error of an operation that was not accepted.
func (ep *Endpoint) refused(err error) error {
	if err == ucs.ErrNoResource { //nolint:errorlint // never wrapped, and on the path of every retry
		ep.noResource++
	}
	return err
}

func (ep *Endpoint) canPut(key *RemoteKey, offset uint64, n int) bool {
	return ep.state.Accepts(key.shared()) && key.state.CanPut(offset, n)
}

func (ep *Endpoint) canGet(key *RemoteKey, offset uint64, n int) bool {
	return ep.state.Accepts(key.shared()) && key.state.CanGet(offset, n)
}

func (ep *Endpoint) canAtomic(key *RemoteKey, offset uint64, size int) bool {
	return ep.state.Accepts(key.shared()) && key.state.CanAtomic(offset, size)
}

// checkIOV returns the non-empty buffers of iov, in the interface's scratch
// list, if each lies in its region.
func (ep *Endpoint) checkIOV(op Op, iov []IOV, limit int) ([]IOV, error) {
	if len(iov) > limit {
		return nil, &ucs.LimitError{What: "the number of buffers in " + op.String(), Need: len(iov), Limit: limit}
	}
	list := ep.iface.iov[:0]
	// What passes the check is registered, so it is not on the caller's stack.
	for _, v := range mem.Borrow(iov) {
		if len(v.Buf) == 0 {
			continue
		}
		if !ep.state.CanSend(v.Buf, v.Region.shared()) || op == OpGetZcopy && v.Region.access&ReadOnly != 0 {
			return nil, ep.domain.checkBuffer(op, v, op == OpGetZcopy)
		}
		list = append(list, v)
	}
	return list, nil
}

// checkBuffer says why a buffer cannot be read, or written, if it cannot.
func (d *Domain) checkBuffer(op Op, v IOV, write bool) error {
	switch {
	case v.Region == nil:
		return fmt.Errorf("%w: %v needs the region of each buffer", ucs.ErrInvalid, op)
	case v.Region.domain != d:
		return fmt.Errorf("%w: %v was given a region of another domain", ucs.ErrInvalid, op)
	case v.Region.state.Domain == 0:
		return fmt.Errorf("%v: %w", op, errRegionClosed)
	case !v.Region.state.Contains(v.Buf):
		return fmt.Errorf("%w: a buffer of %d bytes in %v lies outside its region", ucs.ErrInvalid, len(v.Buf), op)
	case write && v.Region.access&ReadOnly != 0:
		return fmt.Errorf("%w: %v cannot write to a ReadOnly region", ucs.ErrInvalid, op)
	}
	return nil
}
