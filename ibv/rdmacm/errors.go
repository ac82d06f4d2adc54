package rdmacm

import (
	"bytes"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
	"github.com/gouct/gouct/ucs"
)

// The commonest values of [RejectError.Reason], which are InfiniBand's.
const (
	ReasonNoListener  = 8
	ReasonApplication = 28
)

// RejectError reports that the peer refused a connection. It matches
// [syscall.ECONNREFUSED].
type RejectError struct {
	Reason int
	// PrivateData is what the peer passed to [Conn.Reject], padded with zeros to
	// [MaxRejectData] bytes.
	PrivateData []byte
}

func (e *RejectError) Error() string {
	switch e.Reason {
	case ReasonNoListener:
		return "connection refused: nothing listens there"
	case ReasonApplication:
		return fmt.Sprintf("connection refused by the application, with %q", bytes.TrimRight(e.PrivateData, "\x00"))
	}
	return fmt.Sprintf("connection refused, for InfiniBand's reason %d", e.Reason)
}

func (e *RejectError) Unwrap() error { return unix.ECONNREFUSED }

func privateData(event *abi.CMEventResp) []byte {
	return bytes.Clone(event.Conn.PrivateData[:event.Conn.PrivateDataLen])
}

// eventError says why an event that was not awaited came.
func eventError(event *abi.CMEventResp) error {
	switch errno := unix.Errno(-event.Status); {
	case event.Event == eventRejected:
		return &RejectError{Reason: int(event.Status), PrivateData: privateData(event)}
	case event.Event == eventDisconnected:
		return fmt.Errorf("%w: it disconnected", ucs.ErrPeerFailed)
	case event.Event == eventDeviceRemoval:
		return fmt.Errorf("%w: the device was removed", ucs.ErrDevice)
	case event.Status < 0:
		return errUnreachable(errno)
	}
	return fmt.Errorf("%w: connection event %d with status %d", ucs.ErrProtocol, event.Event, event.Status)
}

func errUnreachable(err error) error {
	return fmt.Errorf("%w: %w; the address must answer ping through an interface that has an RDMA device (see rdma link)", ucs.ErrUnreachable, err)
}

func checkPrivateData(data []byte, limit int) error {
	if len(data) > limit {
		return &ucs.LimitError{What: "private data", Need: len(data), Limit: limit}
	}
	return nil
}
