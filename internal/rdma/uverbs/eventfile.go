package uverbs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/deadline"
	"github.com/gouct/gouct/ucs"
)

// EventFile is a descriptor on which goroutines sleep in Go's netpoller. It is
// safe for concurrent use, and Close wakes the sleepers with [ucs.ErrClosed].
type EventFile struct {
	file   *os.File
	conn   syscall.RawConn
	fd     int
	closed atomic.Bool
	turn   chan struct{} // one sleeper at a time, since cancelling sets the file's deadline
}

// NewEventFile takes over fd, and closes it on failure.
func NewEventFile(fd int, name string) (*EventFile, error) {
	err := unix.SetNonblock(fd, true)
	f := &EventFile{file: os.NewFile(uintptr(fd), name), fd: fd, turn: make(chan struct{}, 1)}
	if err == nil {
		f.conn, err = f.file.SyscallConn()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("open %s: %w", name, err), f.Close())
	}
	return f, nil
}

// Fd returns the non-blocking descriptor, which is valid until Close.
func (f *EventFile) Fd() int { return f.fd }

// Close closes the file.
func (f *EventFile) Close() error {
	if f.closed.Swap(true) {
		return nil
	}
	return f.file.Close()
}

// Control calls use while the descriptor is kept from closing.
func (f *EventFile) Control(use func(fd int) error) (result error) {
	if f.conn.Control(func(fd uintptr) { result = use(int(fd)) }) != nil {
		return ucs.ErrClosed
	}
	return result
}

// Wait calls try, and again each time that the file becomes readable, until it
// returns something other than EAGAIN or EINTR, or ctx ends.
func (f *EventFile) Wait(ctx context.Context, try func(fd int) error) error {
	select {
	case f.turn <- struct{}{}:
		defer func() { <-f.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if ctx.Done() != nil {
		defer deadline.OnCancel(ctx, f.file.SetReadDeadline)()
	}
	var result error
	err := f.conn.Read(func(fd uintptr) bool {
		for result = try(int(fd)); errors.Is(result, unix.EINTR); {
			result = try(int(fd))
		}
		return !errors.Is(result, unix.EAGAIN)
	})
	switch {
	case err == nil:
		return result
	case f.closed.Load():
		return ucs.ErrClosed
	case ctx.Err() != nil:
		return ctx.Err()
	}
	return err
}

// Read waits for one event and reads it into b.
func (f *EventFile) Read(ctx context.Context, b []byte) (n int, err error) {
	err = f.Wait(ctx, func(fd int) (err error) {
		n, err = unix.Read(fd, b)
		return err
	})
	return max(n, 0), err
}

// TryRead reads one event into b, or returns 0 if there is none. It allocates
// nothing, and must not race with Close.
func (f *EventFile) TryRead(b []byte) (int, error) {
	for !f.closed.Load() {
		n, err := unix.Read(f.fd, b)
		switch {
		case err == nil:
			return n, nil
		case errors.Is(err, unix.EAGAIN):
			return 0, nil
		case !errors.Is(err, unix.EINTR):
			return 0, os.NewSyscallError("read", err)
		}
	}
	return 0, ucs.ErrClosed
}

// WithFD runs f on a file's descriptor without making it blocking, as Fd would.
func WithFD(file *os.File, f func(fd int) error) error {
	conn, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if closed := conn.Control(func(fd uintptr) { err = f(int(fd)) }); closed != nil {
		return fmt.Errorf("%w: %s: %w", ucs.ErrInvalid, file.Name(), closed)
	}
	return err
}
