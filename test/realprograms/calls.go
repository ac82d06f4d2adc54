package main

import (
	"context"
	"net"

	"github.com/gouct/gouct/ucp"
)

const echoCall = 1

// callHandlers are given only to the servers that need them, since a connection with
// handlers always has a goroutine that reads it.
type callHandlers = map[uint16]ucp.CallHandler

func echoRequest(_ context.Context, _ *ucp.Conn, request, reply []byte) ([]byte, error) {
	return append(reply, request...), nil
}

// A chore is what one end does with the connection while the calls are timed.
type chore func(ctx context.Context, s setting, c *ucp.Conn) (repeat func() error, err error)

var (
	calls = callsBeside(nil, nil)

	callsBesideGets = callsBeside(shareBulk, func(ctx context.Context, s setting, c *ucp.Conn) (func() error, error) {
		buf := touched(s.bulk)
		_, key, err := c.RecvNew(ctx, 0, ucp.AnyTag, kb)
		if err != nil {
			return nil, err
		}
		remote, err := c.Open(ctx, key)
		return func() error { return remote.Get(ctx, buf, 0) }, err
	})

	callsBesideSends = callsBeside(func(ctx context.Context, s setting, c *ucp.Conn) (func() error, error) {
		buf := touched(s.bulk)
		return func() error {
			_, err := c.Recv(ctx, 0, ucp.AnyTag, buf)
			return err
		}, nil
	}, func(ctx context.Context, s setting, c *ucp.Conn) (func() error, error) {
		buf := touched(s.bulk)
		send := func() error { return c.Send(ctx, 0, buf) }
		return send, c.SendSync(ctx, 0, nil) // which waits for the server to be ready
	})

	callsBesideAllocation = callsBeside(func(ctx context.Context, s setting, c *ucp.Conn) (func() error, error) {
		return func() error {
			memory, err := c.Allocate(s.bulk, ucp.RemoteAll)
			if err != nil {
				return err
			}
			return memory.Close()
		}, nil
	}, nil)
)

func shareBulk(ctx context.Context, s setting, c *ucp.Conn) (func() error, error) {
	memory, err := c.Allocate(s.bulk, ucp.RemoteRead)
	if err != nil {
		return nil, err
	}
	key, err := c.Share(ctx, memory)
	if err != nil {
		return nil, err
	}
	return nil, c.Send(ctx, 0, key)
}

// touched returns a buffer whose pages exist, so that a run does not time their faults.
func touched(size int) []byte {
	buf := make([]byte, size)
	for i := 0; i < size; i += 4 * kb {
		buf[i] = 1
	}
	return buf
}

// callsBeside has all callers use Conn.Call on one connection, beside the chores.
func callsBeside(server, client chore) *workload {
	return &workload{
		needsUCP: true,
		handlers: callHandlers{echoCall: echoRequest},
		serve: eachConn(func(s setting, c net.Conn) error {
			if err := server.start(s, c.(*ucp.Conn)); err != nil {
				return err
			}
			return c.(*ucp.Conn).Wait(context.Background())
		}),
		connect: func(s setting) (newCaller, error) {
			conn, err := s.dial(context.Background())
			if err != nil {
				return nil, err
			}
			c := conn.(*ucp.Conn)
			return func() (caller, error) {
				reply := make([]byte, s.size)
				return func(request []byte) ([]byte, error) {
					n, err := c.Call(context.Background(), echoCall, request, reply)
					return reply[:n], err
				}, nil
			}, client.start(s, c)
		},
	}
}

// start prepares the chore, and then repeats it for ever.
func (prepare chore) start(s setting, c *ucp.Conn) error {
	if prepare == nil {
		return nil
	}
	repeat, err := prepare(context.Background(), s, c)
	if err != nil || repeat == nil {
		return err
	}
	go func() {
		for {
			if err := repeat(); err != nil {
				s.fail(err)
			}
		}
	}()
	return nil
}
