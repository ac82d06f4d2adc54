package tcp

import (
	"bytes"
	"fmt"
	"net"
	"syscall"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// Attach makes conn, a TCP connection between the same two programs, the socket
// of ep, which then dials nothing. Both sides call it and then Connect, with the
// address of the other's endpoint. Neither may have read or written any byte
// beyond its own protocol's last. If Attach succeeds, conn belongs to ep.
func Attach(ep *uct.Endpoint, conn net.Conn) error {
	if err := ep.Err(); err != nil {
		return err
	}
	e, isTCP := (*driver.EndpointHost)(ep).Driver().(*endpoint)
	if !isTCP || e.connected || e.attached != nil {
		return fmt.Errorf("%w: Attach needs a new endpoint of the tcp transport", ucs.ErrInvalid)
	}
	if _, ok := conn.(syscall.Conn); !ok {
		return fmt.Errorf("%w: Attach needs a plain socket, not a %T", ucs.ErrInvalid, conn)
	}
	e.attached = conn
	return nil
}

// connectAttached has no connection to choose, and so waits for no answer. Each
// side's greeting is its first frame.
func (e *endpoint) connectAttached(to name) error {
	if to.endpoint == 0 {
		return fmt.Errorf("%w: after Attach, Connect needs the address of the peer's endpoint", ucs.ErrInvalid)
	}
	sock, err := takeSocket(e.attached)
	if err != nil {
		return err
	}
	_ = e.attached.Close() // the socket lives on in sock
	e.attached = nil
	e.pairing.abandon()

	s, mine := e.stream, e.pairing.mine
	mine.verdict, mine.to = verdictWelcome, to
	s.greeted = &mine
	s.out.Lock()
	s.out.appendControl(frameGreeting, mine.pack())
	s.out.Unlock()
	s.out.start(sock)
	if err := s.iface.adopt(s); err != nil {
		s.fail(err)
	}
	return nil
}

// checkGreeting takes the first frame of an attached connection.
func (s *stream) checkGreeting(body []byte) error {
	theirs, err := readGreeting(bytes.NewReader(body))
	if err == nil {
		err = theirs.expect(verdictWelcome, *s.greeted)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ucs.ErrPeerFailed, err)
	}
	s.greeted = nil
	return nil
}
