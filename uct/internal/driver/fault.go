package driver

import (
	"fmt"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A registered buffer may be a mapped file that has been truncated since, so a CPU
// touches it only through these, or under mem.Guard.

// LocalFault returns the error of an operation whose own buffer faulted, or nil for nil.
func LocalFault(fault error) error {
	if fault == nil {
		return nil
	}
	return fmt.Errorf("%w: a local buffer: %w", ucs.ErrInvalid, fault)
}

// Gather copies the buffers of iov to dst, which has room for them.
func Gather(dst []byte, iov []uct.IOV) error {
	return LocalFault(mem.Guard(func() {
		for i := range iov {
			dst = dst[mem.Copy(dst, iov[i].Buf):]
		}
	}))
}

// Scatter fills the buffers of iov from the start of src.
func Scatter(iov []uct.IOV, src []byte) error {
	return LocalFault(mem.Guard(func() {
		for i := range iov {
			src = src[mem.Copy(iov[i].Buf, src[:len(iov[i].Buf)]):]
		}
	}))
}

// CopyZcopy is AmZcopy for an endpoint that copies the message, by its own AmBcopy.
func CopyZcopy(ep Endpoint, id uct.AmID, header []byte, iov []uct.IOV) error {
	var fault error
	size := len(header) + uct.TotalLen(iov)
	_, err := ep.AmBcopy(id, size, mem.BorrowFunc(func(dst []byte) int {
		fault = Gather(dst[copy(dst, header):], iov)
		if fault != nil {
			return -1 // which sends nothing
		}
		return size
	}))
	if fault != nil {
		return fault
	}
	return err
}
