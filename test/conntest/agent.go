package conntest

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"syscall"
	"time"
)

// An op is a method of net.Conn, or something that happens to its process.
type op string

const (
	listen        op = "Listen"
	accept        op = "Accept"
	dial          op = "Dial"
	read          op = "Read"
	write         op = "Write"
	readDeadline  op = "SetReadDeadline"
	writeDeadline op = "SetWriteDeadline"
	closeWrite    op = "CloseWrite"
	closeConn     op = "Close"
	stop          op = "stop"
	resume        op = "resume"
	kill          op = "kill"
)

// A command tells an agent to make one call.
type command struct {
	ID      int
	Op      op
	Address string
	// Offset is where in the stream a read or write of Size bytes begins.
	Offset, Size int
	Deadline     time.Time
}

// An outcome is the kind of a call's error.
type outcome string

const (
	succeeded    outcome = "nil"
	endOfFile    outcome = "EOF"
	timedOut     outcome = "timeout"
	closed       outcome = "ErrClosed"
	reset        outcome = "ECONNRESET"
	brokenPipe   outcome = "EPIPE"
	notConnected outcome = "ENOTCONN"
	wrongBytes   outcome = "wrong bytes"
	other        outcome = "another error"
	unfinished   outcome = "no result"
)

// A result is how a call ended.
type result struct {
	ID      int
	N       int
	Outcome outcome
	// Text is the error, or a listener's address.
	Text string
	At   time.Time
}

// classify takes an error that matches two kinds for neither, since a program that
// asks in another order would see the other.
func classify(err error) outcome {
	switch {
	case err == nil:
		return succeeded
	case err == io.EOF: //nolint:errorlint // callers of Read compare with ==
		return endOfFile
	case errors.Is(err, io.EOF):
		return other
	}
	var matches []outcome
	for kind, target := range map[outcome]error{
		timedOut: os.ErrDeadlineExceeded, closed: net.ErrClosed,
		reset: syscall.ECONNRESET, brokenPipe: syscall.EPIPE, notConnected: syscall.ENOTCONN,
	} {
		if errors.Is(err, target) {
			matches = append(matches, kind)
		}
	}
	netErr, ok := err.(net.Error) //nolint:errorlint // as net/http and others do
	if len(matches) != 1 || (matches[0] == timedOut) != (ok && netErr.Timeout()) {
		return other
	}
	return matches[0]
}

const (
	// maxWrite is more than a socket's buffers take, so that a write can block.
	maxWrite = 6 << 20
	// period is a prime, so that no lost or repeated buffer of a round size goes unseen.
	period = 100_003
)

var pattern = sync.OnceValue(func() []byte {
	once := make([]byte, period)
	_, _ = rand.NewChaCha8([32]byte{}).Read(once) // never fails
	return bytes.Repeat(once, maxWrite/period+2)
})

// streamAt returns the bytes that every stream has at an offset.
func streamAt(offset, size int) []byte { return pattern()[offset%period:][:size] }

// An agent makes the calls of one end.
type agent struct {
	subject  Subject
	report   func(result)
	listener net.Listener
	conn     net.Conn
}

func newAgent(s Subject, report func(result)) *agent { return &agent{subject: s, report: report} }

// do starts a call. The director waits for the result of one that sets a field of the
// agent before it sends the next command.
func (a *agent) do(c command) {
	go func() {
		r := result{ID: c.ID}
		err := a.call(c, &r)
		r.At = time.Now()
		if r.Outcome == "" {
			r.Outcome = classify(err)
		}
		if err != nil {
			r.Text = err.Error()
		}
		a.report(r)
	}()
}

func (a *agent) call(c command, r *result) (err error) {
	switch c.Op {
	case listen:
		a.listener, err = a.subject.Listen()
		if err == nil {
			r.Text = a.listener.Addr().String()
		}
	case accept:
		a.conn, err = a.listener.Accept()
		err = errors.Join(err, a.listener.Close())
	case dial:
		a.conn, err = a.subject.Dial(c.Address)
	case read:
		buf := make([]byte, c.Size)
		r.N, err = a.conn.Read(buf)
		if !bytes.Equal(buf[:r.N], streamAt(c.Offset, r.N)) {
			r.Outcome = wrongBytes
		}
	case write:
		buf := bytes.Clone(streamAt(c.Offset, c.Size))
		r.N, err = a.conn.Write(buf)
		clear(buf) // which shows if it is still being sent
	case readDeadline:
		err = a.conn.SetReadDeadline(c.Deadline)
	case writeDeadline:
		err = a.conn.SetWriteDeadline(c.Deadline)
	case closeWrite:
		err = a.conn.(interface{ CloseWrite() error }).CloseWrite()
	case closeConn:
		err = a.conn.Close()
	}
	return err
}
