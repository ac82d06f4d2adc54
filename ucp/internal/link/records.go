package link

import (
	"encoding/binary"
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

	// A read of crypto/tls that finds nothing allocates, so these spare it most of them.
	whole  int     // at most this many records that it has been given are still in it
	header [5]byte // of the record that it is being given
	given  int     // of that record
	ahead  [1]byte
	peeked bool  // ahead has been taken from the socket
	err    error // of the socket
	failed bool  // crypto/tls has an error, which it gives again

	// crypto/tls also writes from within Read: an alert, or the answer to a key update.
	// Those leave with the next Write.
	mu     sync.Mutex
	sealed *buffers.Buffer
}

// maxUnflushed bounds the answers that a peer can pile up without causing a Write.
const maxUnflushed = 2 * maxSealed

// holds reports whether a read of crypto/tls may find anything without a system call.
func (r *records) holds() bool {
	return r.whole > 0 || r.peeked || r.failed || r.err != nil || r.socket.Readable()
}

// arriving reports whether it may find anything at all.
func (r *records) arriving() bool {
	if r.holds() {
		return true
	}
	var n int
	n, r.err = r.socket.Read(r.ahead[:])
	r.peeked = n > 0
	return r.peeked || r.err != nil
}

func (r *records) Read(p []byte) (n int, err error) {
	switch {
	case r.handshake != nil:
		n, err = r.handshake.Read(p)
	case r.peeked:
		n, r.peeked = copy(p, r.ahead[:]), false
	case r.err != nil:
		return 0, r.err
	default:
		n, err = r.socket.Read(p)
	}
	if n == 0 && err == nil {
		return 0, os.ErrDeadlineExceeded
	}
	r.count(p[:n])
	return n, err
}

// count follows the bounds of records through what crypto/tls is given.
func (r *records) count(p []byte) {
	for len(p) > 0 {
		if r.given < len(r.header) {
			n := copy(r.header[r.given:], p)
			p, r.given = p[n:], r.given+n
			if r.given < len(r.header) {
				return
			}
		}
		left := len(r.header) + int(binary.BigEndian.Uint16(r.header[3:])) - r.given
		if left > len(p) {
			r.given += len(p)
			return
		}
		p, r.given, r.whole = p[left:], 0, r.whole+1
	}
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
