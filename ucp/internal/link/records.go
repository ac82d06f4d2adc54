package link

import (
	"net"
	"os"
	"sync"
	"time"

	"github.com/gouct/gouct/internal/buffers"
)

// records is the connection that crypto/tls reads and writes for an Encrypted link.
type records struct {
	net.Conn  // for its addresses
	socket    Socket
	handshake *Blocking // nil once that is over

	// crypto/tls also writes from within Read: an alert, or the answer to a key update.
	// Those leave with the next Write.
	mu     sync.Mutex
	sealed *buffers.Buffer
}

// maxUnflushed bounds the answers that a peer can pile up without causing a Write.
const maxUnflushed = 2 * maxSealed

func (r *records) Read(p []byte) (int, error) {
	if r.handshake != nil {
		return r.handshake.Read(p)
	}
	n, err := r.socket.Read(p)
	if n == 0 && err == nil {
		return 0, os.ErrDeadlineExceeded
	}
	return n, err
}

func (r *records) Write(p []byte) (int, error) {
	if r.handshake != nil {
		return r.handshake.Write(p)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.sealed == nil {
		r.sealed = buffers.Get(maxUnflushed)
		r.sealed.Bytes = r.sealed.Bytes[:0]
	}
	if len(r.sealed.Bytes)+len(p) > maxUnflushed {
		return 0, os.ErrDeadlineExceeded
	}
	r.sealed.Bytes = append(r.sealed.Bytes, p...)
	return len(p), nil
}

func (r *records) flush() error {
	r.mu.Lock()
	sealed := r.sealed
	r.sealed = nil
	r.mu.Unlock()
	defer sealed.Release()
	return r.socket.Write(sealed.Bytes, nil)
}

// The socket alone closes the connection and sets its deadlines.

func (*records) Close() error                     { return nil }
func (*records) SetDeadline(time.Time) error      { return nil }
func (*records) SetReadDeadline(time.Time) error  { return nil }
func (*records) SetWriteDeadline(time.Time) error { return nil }
