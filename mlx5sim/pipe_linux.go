package mlx5sim

import (
	"os"

	"golang.org/x/sys/unix"
)

// pipeWriter is the end of a pipe that never blocks, or -1 once closed.
type pipeWriter int

func openPipe() (*os.File, pipeWriter, error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
		return nil, -1, os.NewSyscallError("pipe2", err)
	}
	return os.NewFile(uintptr(fds[0]), "mlx5sim events"), pipeWriter(fds[1]), nil
}

// write reports whether the pipe was full. What nobody can read is dropped.
func (w pipeWriter) write(b [8]byte) (full bool) {
	_, err := unix.Write(int(w), b[:])
	return err == unix.EAGAIN
}

func (w *pipeWriter) close() {
	_ = unix.Close(int(*w)) // a pipe has nothing to flush
	*w = -1
}
