package accept

import (
	"errors"
	"io"
	"syscall"
	"time"

	"github.com/gouct/gouct/ucs"
)

const maxDials = 4

// Redial is the dialer's side of Loop. It calls dial, which connects and speaks first, and
// calls it again if it may have been crowded out: a process that makes thousands of dials at
// once can leave one silent for longer than a full listener allows.
func Redial(dial func() error) (err error) {
	for range maxDials {
		start := time.Now()
		err = dial()
		if !isHangUp(err) || time.Since(start) < SilenceAllowed {
			break
		}
	}
	return err
}

func isHangUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) || errors.Is(err, ucs.ErrPeerFailed)
}
