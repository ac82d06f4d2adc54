package conntest

import (
	"errors"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// sockets returns TCP sockets, each wrapped.
func sockets(wrap func(*net.TCPConn) net.Conn) Subject {
	return Subject{
		Listen: func() (net.Listener, error) {
			l, err := net.Listen("tcp", "127.0.0.1:0")
			return wrappingListener{l, wrap}, err
		},
		Dial: func(address string) (net.Conn, error) {
			c, err := net.Dial("tcp", address)
			if err != nil {
				return nil, err
			}
			return wrap(c.(*net.TCPConn)), nil
		},
	}
}

type wrappingListener struct {
	net.Listener
	wrap func(*net.TCPConn) net.Conn
}

func (l wrappingListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return l.wrap(c.(*net.TCPConn)), nil
}

func TestSocketsPassAndShowEveryOutcome(t *testing.T) {
	t.Parallel()
	s := sockets(func(c *net.TCPConn) net.Conn { return c })
	s.Scripts = 150
	seen, err := run(t, s)
	require.NoError(t, err)
	t.Log(seen)
	for _, kind := range []string{
		"Read nil", "Read EOF", "Read timeout", "Read ErrClosed", "Read ECONNRESET",
		"Write nil", "Write timeout", "Write ErrClosed", "Write EPIPE", "stop nil", "kill nil",
	} {
		require.NotZero(t, seen[kind], kind)
	}
}

// A faulty connection is a socket with one method changed.
type faulty struct {
	*net.TCPConn
	fault  string
	sawEOF atomic.Bool
}

func (f *faulty) Read(buf []byte) (int, error) {
	n, err := f.TCPConn.Read(buf)
	ended := errors.Is(err, io.EOF)
	f.sawEOF.Store(ended)
	switch {
	case f.fault == "ChangesAByte" && n > 1000:
		buf[1000]++
	case f.fault == "ResetsAfterACleanClose" && ended:
		err = syscall.ECONNRESET
	case f.fault == "TimesOutUnasked" && ended:
		err = os.ErrDeadlineExceeded
	}
	return n, err
}

func (f *faulty) Write(buf []byte) (int, error) {
	if f.fault == "RefusesWritesAfterAHalfClose" && f.sawEOF.Load() {
		return 0, syscall.EPIPE
	}
	n, err := f.TCPConn.Write(buf)
	switch {
	case f.fault == "GivesAWriterEOF" && errors.Is(err, syscall.EPIPE):
		err = io.EOF
	case f.fault == "UndercountsAShortWrite" && err != nil:
		n = 0
	case f.fault == "OvercountsAShortWrite" && err != nil && n > 0 && n+1 < len(buf):
		n++
	}
	return n, err
}

func (f *faulty) CloseWrite() error {
	if f.fault == "IgnoresCloseWrite" {
		return nil
	}
	return f.TCPConn.CloseWrite()
}

func (f *faulty) SetReadDeadline(d time.Time) error {
	if f.fault == "IgnoresDeadlines" {
		d = time.Time{}
	}
	return f.TCPConn.SetReadDeadline(d)
}

func (f *faulty) Close() error {
	if f.fault == "DropsDataAtClose" {
		_ = f.SetLinger(0)
	}
	return f.TCPConn.Close()
}

func TestFaultyConnectionsFail(t *testing.T) {
	t.Parallel()
	for _, fault := range []string{
		"ChangesAByte", "ResetsAfterACleanClose", "TimesOutUnasked", "RefusesWritesAfterAHalfClose", "GivesAWriterEOF",
		"UndercountsAShortWrite", "OvercountsAShortWrite", "IgnoresCloseWrite", "IgnoresDeadlines", "DropsDataAtClose",
	} {
		t.Run(fault, func(t *testing.T) {
			s := sockets(func(c *net.TCPConn) net.Conn { return &faulty{TCPConn: c, fault: fault} })
			s.OneProcess, s.Scripts, s.Patience = true, 1000, 500*time.Millisecond
			_, err := run(t, s)
			require.ErrorContains(t, err, "a socket")
			t.Logf("%.200v", err)
		})
	}
}
