package ring

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/local"
	"github.com/gouct/gouct/ucs"
)

func closeFD(fd int) { _ = unix.Close(fd) } // none has data left to write

var errOtherUser = fmt.Errorf("%w: it runs as another user, and shm's AnyUser is not set", ucs.ErrUnreachable)

// admit checks who is at the other end of a socket.
func (c Config) admit(fd int) error {
	if c.AnyUser {
		return nil
	}
	peer, err := local.Credentials(fd)
	if err == nil && !local.IsSameUser(peer) {
		return errOtherUser
	}
	return err
}

func sendWithFile(socket int, message []byte, fd int) error {
	return os.NewSyscallError("sendmsg", unix.Sendmsg(socket, message, unix.UnixRights(fd), nil, unix.MSG_NOSIGNAL))
}
