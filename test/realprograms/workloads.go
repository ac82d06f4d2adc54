package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"

	"github.com/gouct/gouct/ucp"
)

// A workload is a server and its client. Both last as long as their processes.
type workload struct {
	serve func(s setting, l net.Listener) error
	// connect returns a function that makes one more caller.
	connect func(s setting) (newCaller, error)
	// oneWay is set if there is no reply. Then the server checks the bytes.
	oneWay   bool
	needsUCP bool
	handlers callHandlers
}

// A setting is what a workload knows of its run.
type setting struct {
	size, bulk int
	verify     bool
	dial       func(context.Context) (net.Conn, error)
	// fail ends the run.
	fail func(error)
}

// A caller makes one request at a time. Its reply is valid until the next.
type caller func(request []byte) (reply []byte, err error)

type newCaller func() (caller, error)

var errChanged = errors.New("the bytes changed on their way")

// payload returns the same random bytes in every process.
func payload(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b) // never fails
	return b
}

var (
	echo = &workload{serve: eachConn(serveEcho), connect: connEach(func(s setting, c net.Conn) caller {
		reply := make([]byte, s.size)
		return func(request []byte) ([]byte, error) { return reply, exchange(c, request, reply) }
	})}

	// echoAfterBursts is as quick as echo unless a transport that has seen a burst
	// holds later messages back, hoping for more.
	echoAfterBursts = &workload{serve: eachConn(serveEcho), connect: connEach(func(s setting, c net.Conn) caller {
		const burst, every = 100, 10_000
		replies, count := make([]byte, burst*s.size), 0
		return func(request []byte) ([]byte, error) {
			writes := 1
			if count%every == 0 {
				writes = burst
			}
			count++
			for range writes - 1 {
				if _, err := c.Write(request); err != nil {
					return nil, err
				}
			}
			return replies[:s.size], exchange(c, request, replies[:writes*s.size])
		}
	})}

	dialEchoClose = &workload{serve: eachConn(serveEcho), connect: func(s setting) (newCaller, error) {
		return func() (caller, error) {
			reply := make([]byte, s.size)
			return func(request []byte) ([]byte, error) {
				c, err := s.dial(context.Background())
				if err != nil {
					return nil, err
				}
				return reply, errors.Join(exchange(c, request, reply), c.Close())
			}, nil
		}, nil
	}}

	stream = &workload{
		oneWay: true,
		serve: eachConn(func(s setting, c net.Conn) error {
			return sink(s, func(buf []byte) (int, error) { return io.ReadFull(c, buf) })
		}),
		connect: connEach(func(_ setting, c net.Conn) caller {
			return func(request []byte) ([]byte, error) {
				_, err := c.Write(request)
				return nil, err
			}
		}),
	}

	sends = &workload{
		oneWay: true, needsUCP: true,
		serve: eachConn(func(s setting, c net.Conn) error {
			return sink(s, func(buf []byte) (int, error) {
				got, err := c.(*ucp.Conn).Recv(context.Background(), 0, ucp.AnyTag, buf)
				return got.Len, err
			})
		}),
		connect: connEach(func(_ setting, c net.Conn) caller {
			return func(request []byte) ([]byte, error) { return nil, c.(*ucp.Conn).Send(context.Background(), 0, request) }
		}),
	}
)

// eachConn serves each connection on a goroutine of its own.
func eachConn(serve func(setting, net.Conn) error) func(setting, net.Listener) error {
	return func(s setting, l net.Listener) error {
		for {
			c, err := l.Accept()
			if err != nil {
				return err
			}
			go func() {
				if err := errors.Join(serve(s, c), c.Close()); err != nil {
					s.fail(err)
				}
			}()
		}
	}
}

// connEach gives each caller a connection of its own.
func connEach(over func(setting, net.Conn) caller) func(setting) (newCaller, error) {
	return func(s setting) (newCaller, error) {
		return func() (caller, error) {
			c, err := s.dial(context.Background())
			if err != nil {
				return nil, err
			}
			return over(s, c), nil
		}, nil
	}
}

func exchange(c net.Conn, request, reply []byte) error {
	if _, err := c.Write(request); err != nil {
		return err
	}
	_, err := io.ReadFull(c, reply)
	return err
}

func serveEcho(s setting, c net.Conn) error {
	buf := make([]byte, s.size)
	for {
		if _, err := io.ReadFull(c, buf); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if _, err := c.Write(buf); err != nil {
			return err
		}
	}
}

// sink receives payloads for ever.
func sink(s setting, receive func([]byte) (int, error)) error {
	want, buf := payload(s.size), make([]byte, s.size)
	for count := 0; ; count++ {
		n, err := receive(buf)
		if err != nil {
			return err
		}
		if count == 0 || s.verify {
			if !bytes.Equal(want, buf[:n]) {
				return fmt.Errorf("message %d: %w", count, errChanged)
			}
			clear(buf)
		}
	}
}
