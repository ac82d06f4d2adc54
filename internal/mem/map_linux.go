package mem

import (
	"os"

	"golang.org/x/sys/unix"
)

// Map returns size bytes of zeroed, page-aligned private memory outside the Go
// heap, for the library's own use. It must hold no Go pointers.
func Map(size int) ([]byte, error) {
	if err := admitMapping(size); err != nil {
		return nil, err
	}
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, mapFailed(size, err)
	}
	live.Add(1)
	return b, nil
}

// Unmap releases the very slice that Map returned.
func Unmap(b []byte) error {
	if err := unix.Munmap(b); err != nil {
		return os.NewSyscallError("munmap", err)
	}
	live.Add(-1)
	return nil
}
