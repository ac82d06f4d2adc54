// Package rdmacm connects RC queue pairs by IP address and port, through Linux's
// RDMA connection manager. It interoperates with programs built on librdmacm.
//
// A client calls [Resolve] and a server [Listener.Next]. Either way the result
// is a [Conn] that names its device. Open that with package ibv, call
// [Conn.CreateQP], post the first receives, and then call [Conn.Connect] or
// [Conn.Accept].
package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
	"github.com/gouct/gouct/ucs"
)

// The most private data that each message carries.
const (
	MaxConnectData = 56
	MaxAcceptData  = 196
	MaxRejectData  = 148
)

type state string

const (
	resolved    state = "resolved"
	requested   state = "a request"
	connecting  state = "connecting"
	established state = "established"
	closed      state = "closed"
)

// Conn is one connection, from before it is established. It is safe for
// concurrent use.
type Conn struct {
	id      atomic.Pointer[id]
	opts    Options         // on the connecting side
	request abi.CMConnParam // on the listening side
	done    chan struct{}

	mu    sync.Mutex
	state state
	bound binding
	// CreateQP sets these, after which they are read without the lock.
	qp        *ibv.QP
	hasSRQ    bool
	readDepth uint8
}

// newConn takes over the id.
func newConn(i *id, s state) (*Conn, error) {
	bound, err := i.binding()
	if err != nil {
		return nil, errors.Join(err, i.file.Close())
	}
	c := &Conn{state: s, bound: bound, done: make(chan struct{})}
	c.id.Store(i)
	return c, nil
}

// Device returns the name of the device that the connection runs on.
func (c *Conn) Device() string { return c.bound.device }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.bound.remote }

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() netip.AddrPort {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.bound.local
}

// CreateQP makes the connection's queue pair, which is RC, in a domain of
// [Conn.Device]. cfg.Port is ignored. The caller closes the pair, after the
// connection.
func (c *Conn) CreateQP(pd *ibv.PD, cfg ibv.QPConfig) (qp *ibv.QP, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch {
	case c.state == closed:
		return nil, c.expect(resolved)
	case c.qp != nil:
		return nil, fmt.Errorf("%w: the connection has a queue pair already", ucs.ErrInvalid)
	case cfg.Type != ibv.RC:
		return nil, fmt.Errorf("%w: a connection's queue pair is RC, not %v", ucs.ErrInvalid, cfg.Type)
	case pd == nil || pd.Context().Name() != c.bound.device:
		return nil, fmt.Errorf("%w: the connection needs a protection domain of %s", ucs.ErrInvalid, c.bound.device)
	}
	if cfg.Port, err = pd.Context().Port(c.bound.port, ibv.PortOptions{Pkey: c.bound.pkey}); err != nil {
		return nil, err
	}
	c.hasSRQ, c.readDepth = cfg.SRQ != nil, cfg.Port.Address.ReadDepth
	c.qp, err = pd.CreateQP(cfg)
	return c.qp, err
}

// expect is called under the lock.
func (c *Conn) expect(s state) error {
	switch c.state {
	case s:
		return nil
	case closed:
		return fmt.Errorf("connection: %w", ucs.ErrClosed)
	}
	return fmt.Errorf("%w: the connection is %s, and the call needs one that is %s", ucs.ErrInvalid, c.state, s)
}

// advance checks the start of Connect or Accept.
func (c *Conn) advance(from state, data []byte, limit int) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := errors.Join(c.expect(from), checkPrivateData(data, limit)); err != nil {
		return err
	}
	if c.qp == nil {
		return fmt.Errorf("%w: call CreateQP first", ucs.ErrInvalid)
	}
	c.state = connecting
	return nil
}

func (c *Conn) param(data []byte, responder, requester uint8) abi.CMConnParam {
	p := abi.CMConnParam{
		QPNum: c.qp.Num(), SRQ: uverbs.Flag(c.hasSRQ), ResponderResources: responder, InitiatorDepth: requester,
		FlowControl: 1, RetryCount: 7, RNRRetryCount: 7, Valid: 1,
	}
	p.PrivateDataLen = uint8(copy(p.PrivateData[:], data))
	return p
}

func (c *Conn) qpAttr(s ibv.QPState) (*abi.QPAttr, error) {
	i := c.id.Load()
	req := abi.CMInitQPAttr{ID: i.handle, QPState: uint32(s)}
	return ask[abi.QPAttr](i, cmdInitQPAttr, &req, &req.Response)
}

// readyQP connects the queue pair as the kernel has agreed with the peer, within
// the given read depths.
func (c *Conn) readyQP(responder, requester uint8) error {
	port, err1 := c.qpAttr(ibv.StateInit)
	recv, err2 := c.qpAttr(ibv.StateReadyToReceive)
	send, err3 := c.qpAttr(ibv.StateReadyToSend)
	if err := errors.Join(err1, err2, err3); err != nil {
		return fmt.Errorf("%w: it has withdrawn: %w", ucs.ErrPeerFailed, err)
	}
	path := ibv.Path{
		Route: uverbs.RouteOfAH(&recv.AHAttr), MTU: ibv.MTU(recv.PathMTU), PkeyIndex: port.PkeyIndex,
		ReadDepth:  min(responder, recv.MaxDestRdAtomic),
		AckTimeout: ibpath.AckTimeout(send.Timeout), Retries: send.RetryCnt, RNRRetries: send.RNRRetry,
		RNRTimer: ibpath.RNRTimerFor(ibpath.DefaultRNRDelay), // the kernel suggests 655 ms
	}
	// The kernel's PSNs are 32 random bits, of which the wire carries 24.
	const psnMask = 1<<24 - 1
	if err := c.qp.ReadyToReceive(path, recv.DestQPNum, recv.RQPSN&psnMask); err != nil {
		return err
	}
	path.ReadDepth = min(requester, send.MaxRdAtomic)
	return c.qp.ReadyToSend(path, send.SQPSN&psnMask)
}

// finishSetup ends Connect or Accept.
func (c *Conn) finishSetup(what string, err error) error {
	c.mu.Lock()
	if err == nil {
		err = c.expect(connecting)
		if err == nil {
			c.state = established
			go c.watch()
		}
	}
	c.mu.Unlock()
	if err != nil {
		return errors.Join(fmt.Errorf("%s %v: %w", what, c.bound.remote, err), c.Close())
	}
	return nil
}

// watch waits for an established connection to end, at either side.
func (c *Conn) watch() {
	defer close(c.done)
	i := c.id.Load()
	for {
		event, err := i.nextEvent(context.Background())
		if err != nil || event.Event == eventDisconnected || event.Event == eventDeviceRemoval || event.Event == eventRejected {
			break
		}
	}
	_ = c.disconnect() // answers the peer; there is nobody to tell of a failure
}

func (c *Conn) disconnect() error {
	i := c.id.Load()
	return errors.Join(c.failQP(), send(i, cmdDisconnect, &abi.CMDisconnect{ID: i.handle}))
}

func (c *Conn) failQP() error {
	if err := c.qp.Fail(); !errors.Is(err, ucs.ErrClosed) {
		return err
	}
	return nil
}

// Done returns a channel that is closed when the connection has ended: the peer
// has disconnected, closed or exited, or this end has. By then the queue pair is
// in the error state, which flushes its requests. A broken path, or a host that
// loses power, shows only when a send fails.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Disconnect ends the connection, and waits until the peer has answered or ctx
// ends. Requests still posted are flushed, so wait for the last send's
// completion first.
func (c *Conn) Disconnect(ctx context.Context) error {
	c.mu.Lock()
	err := c.expect(established)
	c.mu.Unlock()
	if err == nil {
		err = c.disconnect()
	}
	if err != nil {
		return err
	}
	select {
	case <-c.done:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Close releases the connection. It disconnects one that is established, and
// refuses a request, without waiting for the peer.
func (c *Conn) Close() error {
	c.mu.Lock()
	was := c.state
	c.state = closed
	c.mu.Unlock()
	if was == closed {
		return nil
	}
	err := c.id.Load().file.Close()
	if was == connecting {
		err = errors.Join(err, c.failQP())
	}
	if was != established {
		close(c.done)
	}
	<-c.done
	return err
}
