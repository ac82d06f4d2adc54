package ucp

import (
	"errors"
	"io"
	"net"
	"slices"
	"syscall"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
)

var (
	// ErrClosed means that this side has closed the connection or listener. It matches
	// net.ErrClosed and ucs.ErrClosed.
	ErrClosed error = &matchingError{"ucp: use of a closed connection or listener", []error{net.ErrClosed, ucs.ErrClosed}}

	// ErrPeerClosed means that the peer has closed the connection. Calls that receive
	// return this very error, which matches io.EOF. The others return one that matches
	// ErrPeerClosed and syscall.EPIPE, but not io.EOF.
	ErrPeerClosed error = &matchingError{"the peer has closed the connection", []error{io.EOF}}

	errSendToClosed error = &matchingError{"the peer has closed the connection: broken pipe", []error{ErrPeerClosed, syscall.EPIPE}}
	errPeerExited   error = &matchingError{"peer failed: it has exited, or has dropped the connection", []error{ucs.ErrPeerFailed, syscall.EPIPE}}
	errStreamEnded  error = &matchingError{"the stream has been closed for writing: broken pipe", []error{ucs.ErrClosed, syscall.EPIPE}}
)

// A matchingError matches some other errors, but not what those match in turn.
type matchingError struct {
	text    string
	matches []error
}

func (e *matchingError) Error() string        { return e.text }
func (e *matchingError) Is(target error) bool { return slices.Contains(e.matches, target) }

// sendError returns the error for a call that asks something of the peer, or nil if the
// session goes on. The caller holds either lock.
func (s *session) sendError() error {
	if s.err == ErrPeerClosed { //nolint:errorlint // the reason is never wrapped
		return errSendToClosed
	}
	return s.err
}

func isFault(err error) bool { return errors.Is(err, mem.ErrFault) || errors.Is(err, syscall.EFAULT) }
