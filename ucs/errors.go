// Package ucs holds what every layer of gouct shares: the errors and completions.
package ucs

import (
	"errors"
	"fmt"
)

// Every error that gouct returns matches one of these, or errors.ErrUnsupported,
// or a system error, under errors.Is.
var (
	// ErrNoResource means that nothing happened, and that the same call can
	// succeed after progress. It is never wrapped.
	ErrNoResource = errors.New("no resource now: make progress and retry")
	// ErrInvalid means that an argument is wrong, and that nothing happened.
	ErrInvalid = errors.New("invalid argument")
	// ErrClosed means that an object was used after its Close.
	ErrClosed = errors.New("use after close")
	// ErrBusy means that an object cannot be closed, or a call made, yet.
	ErrBusy = errors.New("still in use")
	// ErrCanceled ends the operations of an endpoint that was closed or
	// canceled. They may or may not have taken effect.
	ErrCanceled = errors.New("canceled")
	// ErrNotConnected means that an endpoint was used before its Connect.
	ErrNotConnected = errors.New("endpoint is not connected")
	// ErrUnreachable means that an interface cannot reach an address.
	ErrUnreachable = errors.New("peer is unreachable")
	// ErrStale means that an address or key belongs to another peer, or to an
	// earlier life of this one.
	ErrStale = errors.New("stale address or key")
	// ErrPeerFailed means that the peer closed, died or stopped answering.
	ErrPeerFailed = errors.New("peer failed")
	// ErrRemoteAccess means that a key does not allow an access.
	ErrRemoteAccess = errors.New("remote access refused")
	// ErrProtocol means that the peer sent something malformed.
	ErrProtocol = errors.New("protocol violation")
	// ErrDevice means that the local device reported a fault.
	ErrDevice = errors.New("device error")
	// ErrDeviceChanged means that a device is gone, or no longer has the address
	// with which it was opened. It matches ErrDevice.
	ErrDeviceChanged = fmt.Errorf("%w: the device has changed, so close its domain and open it again", ErrDevice)
)

// A LimitError reports a size or count above its limit. It matches ErrInvalid.
type LimitError struct {
	What        string
	Need, Limit int
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("%v: %s is %d, but the limit is %d", ErrInvalid, e.What, e.Need, e.Limit)
}

func (e *LimitError) Unwrap() error { return ErrInvalid }
