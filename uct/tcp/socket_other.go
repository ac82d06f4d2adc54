//go:build !linux

package tcp

import (
	"errors"
	"fmt"
	"net"
)

// Open returns errUnsupported, so the rest is here only to let programs build.
var errUnsupported = fmt.Errorf("gouct runs on Linux only: %w", errors.ErrUnsupported)

type (
	socket   int
	event    struct{}
	eventSet struct{ fd int }
)

const noSocket socket = -1

func portTaken(error) bool                           { return false }
func takeSocket(net.Conn) (socket, error)            { return noSocket, errUnsupported }
func (socket) send([]byte, bool) (int, error)        { return 0, errUnsupported }
func (socket) sendParts([][]byte, bool) (int, error) { return 0, errUnsupported }
func (socket) receive(_, _ []byte) (int, error)      { return 0, errUnsupported }
func (socket) uncork()                               {}
func (socket) shutdown()                             {}
func (socket) close() error                          { return errUnsupported }
func (*eventSet) open() error                        { return errUnsupported }
func (*eventSet) close() error                       { return errUnsupported }
func (*eventSet) add(socket, int) error              { return errUnsupported }
func (*eventSet) change(socket, int, bool) error     { return errUnsupported }
func (*eventSet) remove(socket) error                { return errUnsupported }
func (*eventSet) poll() []event                      { return nil }
func decodeEvent(event) (int, bool, bool)            { return 0, false, false }
