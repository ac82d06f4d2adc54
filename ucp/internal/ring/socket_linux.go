package ring

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/local"
)

func closeFD(fd int) { _ = unix.Close(fd) } // none has data left to write

// admit checks who is at the other end of a socket.
func (c Config) admit(fd int) error {
	if c.AnyUser {
		return nil
	}
	peer, err := local.Credentials(fd)
	if err == nil && !local.IsSameUser(peer) {
		return ErrOtherUser
	}
	return err
}

func sendWithFile(socket int, message []byte, fd int) error {
	return os.NewSyscallError("sendmsg", unix.Sendmsg(socket, message, unix.UnixRights(fd), nil, unix.MSG_NOSIGNAL))
}
