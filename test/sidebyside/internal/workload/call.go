package workload

import (
	"context"
	"errors"

	"github.com/gouct/gouct/ucp"
)

// A caller plays a ping-pong with Conn.Call. It makes the call when it receives.
type caller struct {
	*tagged
	request []byte
}

func (c *caller) send(buf []byte) error {
	c.request = buf
	return nil
}

func (c *caller) receive(count int, in *slots) error {
	return in.receive(count, func(reply []byte) (int, error) { return c.Call(background, activeID, c.request, reply) })
}

func (k *ucpStack) answer(_ context.Context, conn *ucp.Conn, request, _ []byte) ([]byte, error) {
	for _, l := range k.lanes {
		if l.channel.(*caller).Conn == conn {
			reply, _ := l.out.next()
			return reply, l.in.read(request)
		}
	}
	return nil, errors.New("a call came on a connection that is not timed")
}
