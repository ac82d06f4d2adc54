package soak

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucpnet"
)

// netAPI runs the soak through package ucpnet. Host 2 has no faster path, so its
// connections are plain TCP on the same ports.
type netAPI struct {
	listener *ucpnet.Listener
	dialer   *ucpnet.Dialer
	// fast is the transport that connections should mostly get.
	fast string
}

func newNetAPI(a *actor, c casting) *netAPI {
	plain, rdma := c.Device.Host == 2, c.Device.Transport != "shm"
	config := ucpnet.Config{NoSharedMemory: plain || rdma, NoRDMA: plain || !rdma, DiscoveryTimeout: timeout}
	listener, err := config.Listen("tcp", cmp.Or(c.Device.Address, anyPort))
	require.NoError(a.node.T, err)
	return &netAPI{listener.(*ucpnet.Listener), &ucpnet.Dialer{Config: config}, c.Device.Transport}
}

func (n *netAPI) open(e *end) (offer, error) {
	e.carrier = &netConn{blocking{end: e}, n}
	e.local = slice(make([]byte, 2*len(e.shadow)))
	e.window = slice(e.shadow) // nothing can write to it
	poison(e.local.Bytes())
	e.provided = true
	return offer{Address: []byte(n.listener.Addr().String())}, nil
}

func (n *netAPI) close() error { return n.listener.Close() }

// A slice is memory that needs no registering.
type slice []byte

func (s slice) Bytes() []byte { return s }
func (slice) Close() error    { return nil }

// A netConn carries one end through package ucpnet.
type netConn struct {
	blocking
	api *netAPI
}

func (c *netConn) connect(o offer) (err error) {
	ctx, cancel := patient()
	defer cancel()
	var stream net.Conn
	if c.Dials {
		stream, err = c.api.dialer.DialContext(ctx, "tcp", string(o.Address))
	} else {
		defer context.AfterFunc(ctx, func() { c.check(c.api.listener.SetDeadline(time.Now()), "ending an Accept") })()
		stream, err = c.api.listener.Accept()
	}
	if err != nil {
		return err
	}
	c.stream = stream
	if c.Dials && ucpnet.Path(stream).Transport == c.api.fast {
		c.upgraded.Add(1)
	}
	return nil
}

func (c *netConn) start() { c.startStream(c.slot(0)) }

// err is nil because a net.Conn fails only in its calls.
func (*netConn) err() error { return nil }

func (c *netConn) describe() string { return fmt.Sprintf("%+v on %v", c.plan, ucpnet.Path(c.stream)) }
