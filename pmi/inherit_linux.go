package pmi

import (
	"errors"
	"fmt"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucs"
)

// inherit takes over the socket that the launcher left open. The number may have
// come to mean something else, as in a rank's child, so it is checked first: what
// Go opens is closed on exec, and the launcher's socket cannot have been.
func inherit(fd int) (net.Conn, error) {
	flags, flagsErr := unix.FcntlInt(uintptr(fd), unix.F_GETFD, 0)
	kind, kindErr := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_TYPE)
	if flagsErr != nil || kindErr != nil || flags&unix.FD_CLOEXEC != 0 || kind != unix.SOCK_STREAM {
		return nil, fmt.Errorf("%w: PMI_FD=%d is not a socket from the launcher: did a wrapper close it?", ucs.ErrInvalid, fd)
	}
	file := os.NewFile(uintptr(fd), "pmi")
	conn, err := net.FileConn(file)
	return conn, errors.Join(err, file.Close())
}
