package devx

import (
	"io"

	"golang.org/x/sys/unix"
)

// readNow reads one record from a non-blocking descriptor.
func readNow(fd uintptr, record []byte) error {
	n, err := unix.Read(int(fd), record)
	if err == nil && n != len(record) {
		return io.ErrUnexpectedEOF
	}
	return err
}
