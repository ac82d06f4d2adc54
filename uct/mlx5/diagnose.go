package mlx5

import (
	"fmt"

	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/ucs"
)

// DumpWQE describes a send queue entry in words, whatever its bytes. datagram
// says that it is from a UD queue.
func DumpWQE(wqe []byte, datagram bool) string { return mlx5hw.DumpWQE(wqe, datagram) }

// DumpCQE describes a completion queue entry of 64 or 128 bytes in words.
func DumpCQE(cqe []byte) string {
	if len(cqe) < mlx5hw.CQESize {
		return fmt.Sprintf("truncated CQE %x", cqe)
	}
	return (*mlx5hw.CQE)(cqe[len(cqe)-mlx5hw.CQESize:]).String()
}

// A CompletionError is a failure that the device reported in a CQE. It matches
// ucs.ErrPeerFailed, ucs.ErrRemoteAccess, ucs.ErrProtocol or ucs.ErrDevice.
type CompletionError struct {
	// Syndrome and VendorSyndrome are the device's codes, or zero if the entry
	// was no error but makes no sense.
	Syndrome, VendorSyndrome uint8
	// CQE and WQE describe the completion and, for a send, the entry that failed.
	CQE, WQE string
}

func completionError(cqe *mlx5hw.CQE, wqe string) error {
	e := &CompletionError{CQE: cqe.String(), WQE: wqe}
	if cqe.Failed() {
		e.Syndrome, e.VendorSyndrome = uint8(cqe.Syndrome()), cqe.VendorSyndrome()
	} else {
		e.CQE = "unexpected completion: " + e.CQE
	}
	return e
}

func (e *CompletionError) Error() string {
	if e.WQE == "" {
		return fmt.Sprintf("%v: %s", e.Unwrap(), e.CQE)
	}
	return fmt.Sprintf("%v: %s; the entry was %s", e.Unwrap(), e.CQE, e.WQE)
}

func (e *CompletionError) Unwrap() error {
	switch mlx5hw.Syndrome(e.Syndrome) {
	case mlx5hw.SyndromeRemoteAccess:
		return ucs.ErrRemoteAccess
	case mlx5hw.SyndromeRetryExceeded, mlx5hw.SyndromeRNRExceeded, mlx5hw.SyndromeRemoteAborted,
		mlx5hw.SyndromeRemoteOperation, mlx5hw.SyndromeFlushed:
		return ucs.ErrPeerFailed
	case mlx5hw.SyndromeRemoteInvalid, mlx5hw.SyndromeBadResponse:
		return ucs.ErrProtocol
	}
	return ucs.ErrDevice
}
