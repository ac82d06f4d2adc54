package link

import (
	"context"
	"crypto/tls"
	"errors"
	"net"
	"os"

	"github.com/gouct/gouct/internal/buffers"
)

const (
	// recordSize is the most plain text in one TLS record.
	recordSize = 16 << 10
	// maxSealed is how much is encrypted before it is written. It stays in the cache.
	maxSealed = 4 * recordSize
	// recordOverhead covers the header and tag of the few records of one short write.
	recordOverhead = 192
)

// An Encrypted link is TLS over a Socket.
//
// crypto/tls sees a connection that never blocks. A read that finds nothing gives it a
// timeout, which it survives, and its records are collected and then written together.
type Encrypted struct {
	Socket
	conn    *tls.Conn
	records records

	// Each read of crypto/tls takes a whole record, so that records can tell what it still holds.
	opened *buffers.Buffer
	unread []byte // of opened
}

// Encrypt runs the TLS handshake on a socket. conn is what the socket is over, and
// side is tls.Client or tls.Server. The caller wakes the socket when ctx ends.
func Encrypt(ctx context.Context, socket Socket, conn net.Conn, side func(net.Conn, *tls.Config) *tls.Conn, config *tls.Config) (*Encrypted, error) {
	e := &Encrypted{Socket: socket}
	e.records = records{Conn: conn, socket: socket, handshake: &Blocking{ctx, socket}}
	config = config.Clone()
	config.DynamicRecordSizingDisabled = true // Room counts on full records
	e.conn = side(&e.records, config)
	// ctx goes along for the configuration's callbacks. It must not close conn behind
	// the socket's back.
	if err := e.conn.HandshakeContext(context.WithoutCancel(ctx)); err != nil {
		return nil, err
	}
	e.records.handshake = nil
	socket.ExpectShortReads()
	return e, nil
}

// State describes the peer and the encryption.
func (e *Encrypted) State() tls.ConnectionState { return e.conn.ConnectionState() }

func (e *Encrypted) Readable() bool {
	return len(e.unread) > 0 || e.records.holds()
}

func (e *Encrypted) Read(p []byte) (int, error) {
	if len(e.unread) == 0 {
		if !e.records.arriving() {
			return 0, nil
		}
		if len(p) >= recordSize {
			return e.open(p)
		}
		e.opened = buffers.Get(recordSize)
		n, err := e.open(e.opened.Bytes)
		if n == 0 {
			e.opened.Release()
			return 0, err
		}
		e.unread = e.opened.Bytes[:n]
	}
	n := copy(p, e.unread)
	e.unread = e.unread[n:]
	if len(e.unread) == 0 {
		e.opened.Release()
		e.opened, e.unread = nil, nil
	}
	return n, nil
}

// open decrypts the next record, if that has come whole, into p, which has room for any.
func (e *Encrypted) open(p []byte) (int, error) {
	n, err := e.conn.Read(p)
	switch {
	case n > 0:
		e.records.whole = max(e.records.whole-1, 0)
		e.records.failed = e.records.failed || err != nil && !errors.Is(err, os.ErrDeadlineExceeded)
		return n, nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		e.records.whole = 0 // any others were not data
		return 0, nil
	}
	e.records.failed = true
	return 0, err
}

func (e *Encrypted) Room(want int) (int, error) {
	room, err := e.Socket.Room(min(want, maxSealed) + recordOverhead)
	return min(max(room-recordOverhead, 0), maxSealed), err
}

func (e *Encrypted) Write(head, body []byte) error {
	// The head shares its record with the start of the body.
	joined := min(len(body), max(recordSize-len(head), 0))
	first := buffers.Get(len(head) + joined)
	defer first.Release()
	copy(first.Bytes[copy(first.Bytes, head):], body)
	_, err := e.conn.Write(first.Bytes)
	if err == nil && joined < len(body) {
		_, err = e.conn.Write(body[joined:])
	}
	if err != nil {
		return err
	}
	return e.records.flush()
}
