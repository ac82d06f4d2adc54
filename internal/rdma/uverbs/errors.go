package uverbs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrNoDevice matches the error for a device name that the machine lacks.
var ErrNoDevice = fmt.Errorf("%w: no RDMA device", unix.ENODEV)

// explainOpen adds the remedy to an error from opening a node in
// /dev/infiniband.
func explainOpen(err error) error {
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%w; load the rdma-core modules, or in a container pass the node in (--device /dev/infiniband)", err)
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w; make the node readable and writable (rdma-core's udev rules do), and allow it in the container's device list", err)
	}
	return err
}

// MemlockError reports that pinning memory for a device would pass the
// process's locked-memory limit. All sizes are in bytes.
type MemlockError struct {
	Limit  uint64 // RLIMIT_MEMLOCK
	Pinned uint64 // what the process has pinned already
	Need   uint64 // what this call would add
	Err    error  // the kernel's answer
}

func (e *MemlockError) Error() string {
	return fmt.Sprintf("cannot pin %d KiB on top of %d KiB: the locked-memory limit is %d KiB; raise it to at least %d KiB "+
		"(ulimit -l, LimitMEMLOCK= in systemd, or --ulimit memlock=-1 for a container)",
		e.Need>>10, e.Pinned>>10, e.Limit>>10, (e.Pinned+e.Need)>>10)
}

func (e *MemlockError) Unwrap() error { return e.Err }

// ExplainPin turns the kernel's refusal to pin size bytes at addr into a
// [MemlockError] if the limit is the cause. Other errors pass through.
func ExplainPin(err error, addr, size uint64) error {
	var limit unix.Rlimit
	if !errors.Is(err, unix.ENOMEM) && !errors.Is(err, unix.EPERM) || unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil {
		return err
	}
	page := uint64(os.Getpagesize())
	e := &MemlockError{Limit: limit.Cur, Pinned: pinnedBytes(), Need: (addr%page + size + page - 1) / page * page, Err: err}
	// A limit of 0 gives EPERM, and any other ENOMEM.
	if e.Pinned+e.Need <= e.Limit || errors.Is(err, unix.EPERM) && e.Limit != 0 {
		return err
	}
	return e
}

func pinnedBytes() uint64 {
	status, _ := readAttr("/proc/self/status")
	_, rest, _ := strings.Cut(status, "VmPin:")
	value, _, _ := strings.Cut(rest, "kB")
	kib, _ := strconv.ParseUint(strings.TrimSpace(value), 10, 64)
	return kib << 10
}
