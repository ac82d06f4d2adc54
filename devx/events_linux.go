package devx

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucs"
)

// readNow reads one record from a non-blocking descriptor, or returns EAGAIN.
//
// It polls first because only that reveals the end of a DEVX channel: once the
// device is gone the channel is readable for ever, and a read says "try again".
func readNow(fd uintptr, record []byte) error {
	state := [1]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN | unix.POLLRDHUP}}
	_, err := unix.Poll(state[:], 0)
	if err == nil && state[0].Revents == 0 {
		return unix.EAGAIN
	}
	n, err := unix.Read(int(fd), record)
	if err == nil && n != len(record) || errors.Is(err, unix.EAGAIN) && state[0].Revents&unix.POLLRDHUP != 0 {
		return errGone
	}
	return err
}

var errGone = fmt.Errorf("%w: the device has been removed or reset", ucs.ErrDevice)
