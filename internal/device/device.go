// Package device describes memory that the CPU cannot touch, such as a GPU's. Package cuda
// implements it, and ucp and ucx use it, so that those two load no C library.
package device

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/ucs"
)

// A Device is one accelerator. Any goroutine may call its methods.
type Device interface {
	// Ordinal is its number in this process.
	Ordinal() int
	// Copy does the copies in any order, and returns when all have ended.
	Copy(copies []Copy) error
	// Stage lends StageSize bytes of pinned host memory, until Unstage. The device
	// reaches them at their own address.
	Stage() ([]byte, error)
	Unstage(stage []byte)
	// Allocate returns zeroed memory.
	Allocate(size int) (*Region, error)
	// Import maps size bytes of what another process has exported.
	Import(file *os.File, size int) (*Region, error)
	// ExportDMABuf returns a dma-buf, by which an RDMA card reaches some whole pages of the
	// device's memory. They are pages of the host's size.
	ExportDMABuf(address uint64, size int) (*os.File, error)
}

// StageSize is the size of a stage.
const StageSize = 4 << 20

// A Copy moves bytes between two addresses, each in a Region or a stage of its Device.
type Copy struct{ To, From, Len uint64 }

// Between returns the copy of n bytes from one address to another or, with back, the reverse.
func Between(from, to uint64, n int, back bool) Copy {
	if back {
		from, to = to, from
	}
	return Copy{To: to, From: from, Len: uint64(n)}
}

// Align returns the first offset from at on, in a stage or a Region, that is aligned as
// address is. Devices copy fastest between such places.
func Align(at int, address uint64) int { return at + int((address-uint64(at))%16) }

// A Buffer is device memory as programs hold it.
type Buffer interface {
	// Take makes the caller the memory's owner, who must close it. It succeeds once.
	Take() (*Region, error)
}

// A Region is a range of a device's memory.
type Region struct {
	Device  Device
	Address uint64
	Len     int
	// Export returns a file with which another process can read and write the region and
	// nothing else. It is nil if there can be no such file.
	Export func() (*os.File, error)
	// Free, if set, is called by Close.
	Free func() error

	users  atomic.Int64 // and closedBit
	closed sync.Once
	idle   chan struct{}

	exporting sync.Mutex
	dmaBuf    *os.File
}

const closedBit = 1 << 62

// ErrClosed is the error for a Region that Enter refuses.
var ErrClosed = fmt.Errorf("device memory: %w", ucs.ErrClosed)

// Enter keeps the region from being freed until Leave, and returns false if it is closed.
// It never blocks, so a caller may enter any number of regions, any number of times.
func (r *Region) Enter() bool {
	for {
		users := r.users.Load()
		if users&closedBit != 0 {
			return false
		}
		if r.users.CompareAndSwap(users, users+1) {
			return true
		}
	}
}

// Leave undoes an Enter that succeeded.
func (r *Region) Leave() {
	if r.users.Add(-1) == closedBit {
		close(r.idle)
	}
}

// Close waits for the copies that are under way, and frees the region. Closing twice, or
// closing nil, does nothing.
func (r *Region) Close() (err error) {
	if r == nil {
		return nil
	}
	r.closed.Do(func() {
		r.idle = make(chan struct{})
		if r.users.Or(closedBit) != 0 {
			<-r.idle
		}
		if r.dmaBuf != nil {
			err = r.dmaBuf.Close()
		}
		if r.Free != nil {
			err = errors.Join(err, r.Free())
		}
	})
	return err
}
