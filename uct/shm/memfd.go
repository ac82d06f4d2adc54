//go:build linux

package shm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucs"
)

// A memfd is shared memory as its creator holds it.
type memfd struct {
	fd    int
	bytes []byte
}

// newMemfd returns size zero bytes that nobody can resize, so that no peer can
// make a mapping of them fault.
func newMemfd(name string, size int) (memfd, error) {
	fd, err := unix.MemfdCreate("gouct-"+name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return memfd{}, os.NewSyscallError("memfd_create", err)
	}
	m := memfd{fd: fd}
	if err = os.NewSyscallError("ftruncate", unix.Ftruncate(fd, int64(size))); err == nil {
		err = m.seal(unix.F_SEAL_SHRINK | unix.F_SEAL_GROW)
	}
	if err == nil {
		m.bytes, err = mapShared(fd, size, true)
	}
	if err != nil {
		closeFDs(fd)
		return memfd{}, err
	}
	return m, nil
}

func (m memfd) seal(seals int) error {
	_, err := unix.FcntlInt(uintptr(m.fd), unix.F_ADD_SEALS, seals)
	return os.NewSyscallError("sealing a memfd", err)
}

// share fixes what peers may do. The creator's own mapping stays writable.
func (m memfd) share(writable bool) error {
	if writable {
		return m.seal(unix.F_SEAL_SEAL)
	}
	return m.seal(unix.F_SEAL_SEAL | unix.F_SEAL_FUTURE_WRITE)
}

// newSharedMemfd is newMemfd and share.
func newSharedMemfd(name string, size int, writable bool) (memfd, error) {
	m, err := newMemfd(name, size)
	if err != nil {
		return m, err
	}
	if err := m.share(writable); err != nil {
		return memfd{}, errors.Join(err, m.Close())
	}
	return m, nil
}

// commit takes the pages now, so that a shortage is an error and not a later SIGBUS.
func (m memfd) commit() error {
	const step = 2 << 20 // a signal undoes the call that it interrupts
	for at := 0; at < len(m.bytes); {
		n := min(step, len(m.bytes)-at)
		switch err := unix.Fallocate(m.fd, 0, int64(at), int64(n)); {
		case err == nil:
			at += n
		case !errors.Is(err, unix.EINTR):
			return os.NewSyscallError("fallocate", err)
		}
	}
	return nil
}

func (m memfd) Close() error {
	closeFDs(m.fd)
	return os.NewSyscallError("munmap", unix.Munmap(m.bytes))
}

func mapShared(fd, size int, writable bool) ([]byte, error) {
	prot := unix.PROT_READ
	if writable {
		prot |= unix.PROT_WRITE
	}
	b, err := unix.Mmap(fd, 0, size, prot, unix.MAP_SHARED)
	return b, os.NewSyscallError("mmap", err)
}

// mapForeign maps a descriptor from a peer, if touching it can never fault.
func mapForeign(fd, size int, writable bool) ([]byte, error) {
	var file unix.Stat_t
	var fs unix.Statfs_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 ||
		unix.Fstat(fd, &file) != nil || file.Size < int64(size) ||
		unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return nil, violation("something other than a sealed memfd of %d bytes", size)
	}
	return mapShared(fd, size, writable)
}

// unmap releases a mapping, if there is one.
func unmap(b []byte) {
	if b != nil {
		_ = unix.Munmap(b) // fails only for what was never mapped
	}
}

func closeFDs(fds ...int) {
	for _, fd := range fds {
		_ = unix.Close(fd) // none has data left to write
	}
}

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: the peer sent %s", ucs.ErrProtocol, fmt.Sprintf(format, args...))
}
