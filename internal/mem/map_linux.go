package mem

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Map returns size bytes of zeroed, page-aligned private memory outside the Go
// heap. It must hold no Go pointers.
func Map(size int) ([]byte, error) {
	b, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, fmt.Errorf("map %d bytes: %w", size, err)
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
