package uverbs

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// DriverID is the kernel's number for a driver, which every call must name.
type DriverID uint32

// The drivers.
const (
	DriverMLX5 DriverID = 1
	DriverRXE  DriverID = 14
)

// The kernel's object types.
const (
	objectDevice     = 0
	objectAsyncEvent = 16
)

// Methods of objectDevice.
const (
	methodInvokeWrite   = 0
	methodQueryPort     = 2
	methodGetContext    = 3
	methodQueryGIDTable = 5
)

// Context is an open device. Its methods are safe for concurrent use, except
// with Close.
type Context struct {
	Device      Device
	CompVectors int

	driver DriverID
	fd     atomic.Int32
	ports  portCache
}

// Open opens the device and makes a context on it.
func Open(d Device, driver DriverID, data DriverData) (*Context, error) {
	if d.Err != nil {
		return nil, d.Err
	}
	fd, err := OpenNode(d.Node)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", d.Name, err)
	}
	c := &Context{Device: d, driver: driver}
	c.fd.Store(int32(fd))
	var vectors uint32
	if err := c.Call(objectDevice, methodGetContext, data.appendTo([]Attr{Out(0, abi.Bytes(&vectors))})...); err != nil {
		if errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.ENOTTY) {
			err = fmt.Errorf("%w; Linux 5.10 or later is needed", err)
		}
		return nil, errors.Join(fmt.Errorf("%s: create context: %w", d.Name, err), c.Close())
	}
	c.CompVectors = int(vectors)
	return c, nil
}

// OpenNode opens a node in /dev/infiniband, and says what to do if it cannot.
func OpenNode(path string) (fd int, err error) {
	for {
		fd, err = unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
		if err == nil {
			return fd, nil
		} else if !errors.Is(err, unix.EINTR) {
			return -1, explainOpen(&os.PathError{Op: "open", Path: path, Err: err})
		}
	}
}

// Close releases the context. The kernel destroys the remaining objects once
// every mapping and event file of the context is gone too.
func (c *Context) Close() (err error) {
	if c.ports.events != nil {
		err = c.ports.events.Close()
	}
	if fd := c.fd.Swap(-1); fd >= 0 {
		err = errors.Join(err, os.NewSyscallError("close", unix.Close(int(fd))))
	}
	return err
}

// Mmap maps device or queue memory at an offset that the driver gave out.
// Release it with [unix.Munmap].
func (c *Context) Mmap(offset uint64, size, prot int) ([]byte, error) {
	b, err := unix.Mmap(int(c.fd.Load()), int64(offset), size, prot, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes of %s at %#x: %w", size, c.Device.Name, offset, err)
	}
	return b, nil
}

// OpenAsyncEvents returns the file of [abi.AsyncEventDesc] records. Only objects
// made afterwards report to it.
func (c *Context) OpenAsyncEvents() (*EventFile, error) {
	var fd uint32
	if err := c.Call(objectAsyncEvent, 0, New(0, &fd)); err != nil {
		return nil, fmt.Errorf("open asynchronous events: %w", err)
	}
	return NewEventFile(int(fd), "asynchronous events")
}
