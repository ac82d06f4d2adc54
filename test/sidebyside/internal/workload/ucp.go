package workload

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync/atomic"

	"github.com/gouct/gouct/test/internal/bench"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/catalog"
)

// ucpStack is the blocking API.
type ucpStack struct {
	*side
	listener *ucp.Listener // nil on the client
	dialer   ucp.Dialer
	address  string
	// first is a connection that holds the transport open, and gives memory.
	first *ucp.Conn

	// Active messages are read by the handler, which says when a round's are in.
	owed    atomic.Int64
	arrived chan error
}

const (
	activeID = 1
	tag      = 0x1337
)

var background = context.Background()

func openUCP(s *side) (stack, error) {
	transport, err := catalog.Find(s.Transport)
	if err != nil {
		return nil, err
	}
	k := &ucpStack{side: s, arrived: make(chan error, 1)}
	k.dialer.Config = ucp.Config{
		Transports: []uct.Transport{transport}, Devices: map[string]string{s.Transport: s.Device},
	}
	config := &k.dialer.Config
	switch {
	case s.API == Active && s.serves:
		config.Handlers, config.MaxActive = map[uint16]ucp.Handler{activeID: k.handle}, 1<<30
	case s.API == Call && s.serves:
		config.Calls, config.MaxActive = map[uint16]ucp.CallHandler{activeID: k.answer}, 1<<30
	}
	if s.TLS {
		config.TLS = bench.TLSConfig()
	}
	k.address, err = s.meet(func() (_ net.Listener, err error) {
		k.listener, err = config.Listen(net.JoinHostPort(s.Host, "0"))
		return k.listener, err
	})
	if err == nil {
		k.first, err = k.connect()
	}
	if err != nil {
		return nil, errors.Join(err, k.Close())
	}
	return k, nil
}

func (k *ucpStack) Close() error {
	if k.first != nil {
		_ = k.first.Close() // the peer may have left first
	}
	if k.listener == nil {
		return nil
	}
	return k.listener.Close()
}

func (k *ucpStack) allocate(size int, access uct.Access) (memory, error) {
	return k.first.Allocate(size, access)
}

func (k *ucpStack) register(buf []byte, access uct.Access) (memory, error) {
	return k.first.Register(buf, access)
}

func (k *ucpStack) connect() (*ucp.Conn, error) {
	if k.serves {
		return k.listener.AcceptConn(background)
	}
	return k.dialer.Dial(background, k.address)
}

func (k *ucpStack) open(local memory) (channel, error) {
	conn, err := k.connect()
	if err != nil {
		return nil, err
	}
	c := &tagged{Conn: conn}
	if used := conn.Path().Transport; used != k.Transport {
		err = fmt.Errorf("the connection is over %s, not %s", used, k.Transport)
	} else if k.Loop.isOneSided() {
		c.remote, err = k.share(conn, local)
	}
	switch {
	case err != nil:
		return nil, errors.Join(err, conn.Close())
	case k.API == Conn:
		return streamed{c, byteStream{conn}}, nil
	case k.API == Active:
		return active{c, k}, nil
	case k.API == Call:
		return &caller{tagged: c}, nil
	}
	return c, nil
}

func (k *ucpStack) share(conn *ucp.Conn, local memory) (_ *ucp.Remote, err error) {
	var key []byte
	if k.serves {
		if key, err = conn.Share(background, local.(*ucp.Memory)); err != nil {
			return nil, err
		}
	}
	key, err = k.control.swap(key)
	if err != nil || k.serves {
		return nil, err
	}
	return conn.Open(background, key)
}

type tagged struct {
	*ucp.Conn
	remote *ucp.Remote
}

func (c *tagged) send(buf []byte) error { return c.Send(background, tag, buf) }

func (c *tagged) receive(count int, in *slots) error {
	return in.receive(count, func(buf []byte) (int, error) {
		got, err := c.Recv(background, tag, ucp.ExactTag, buf)
		return got.Len, err
	})
}

func (c *tagged) access(loop Loop, buf []byte, offset int) (err error) {
	switch loop {
	case Put:
		err = c.remote.Put(background, buf, int64(offset))
	case PutFlush:
		_, err = c.remote.WriteAt(buf, int64(offset))
	case Get:
		err = c.remote.Get(background, buf, int64(offset))
	default:
		_, err = c.remote.Atomic(background, uct.Atomic{Op: uct.AtomicAdd, Size: uint8(len(buf)), Value: 1}, int64(offset))
	}
	return err
}

func (c *tagged) flush() error                 { return c.Flush(background) }
func (*tagged) expose(Loop, int, *slots) error { return nil }

type streamed struct {
	*tagged
	stream byteStream
}

func (c streamed) send(buf []byte) error              { return c.stream.send(buf) }
func (c streamed) receive(count int, in *slots) error { return c.stream.receive(count, in) }

// active carries one client's stream of active messages. The server answers with
// a tagged one.
type active struct {
	*tagged
	stack *ucpStack
}

func (c active) send(buf []byte) error {
	if c.stack.serves {
		return c.tagged.send(buf)
	}
	return c.SendActive(background, activeID, buf)
}

func (c active) receive(count int, in *slots) error {
	if !c.stack.serves {
		return c.tagged.receive(count, in)
	}
	if c.stack.owed.Add(int64(count)) == 0 {
		return nil // the handler was quicker
	}
	return <-c.stack.arrived
}

func (k *ucpStack) handle(_ *ucp.Conn, data []byte) {
	in := slots{size: len(data), moves: k.WorkingSet > 0}
	if err := in.read(data); err != nil || k.owed.Add(-1) == 0 {
		k.arrived <- err
	}
}
