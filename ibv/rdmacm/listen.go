package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
	"github.com/gouct/gouct/ucs"
)

// Listener receives connection requests. It is safe for concurrent use.
type Listener struct {
	id   *id
	addr netip.AddrPort

	mu      sync.Mutex
	devices map[string]*ibv.Context // kept open to check each request's MTU; nil once closed
}

// Listen listens on "host:port". An empty host means every device, IPv4 and
// IPv6, and port 0 a free port. RDMA's ports are separate from TCP's.
func Listen(ctx context.Context, address string) (*Listener, error) {
	ips, port, err := lookup(ctx, address)
	if err != nil {
		return nil, err
	}
	i, err := newID()
	if err != nil {
		return nil, err
	}
	l := &Listener{id: i, devices: map[string]*ibv.Context{}}
	if err := l.listen(ips, port); err != nil {
		return nil, errors.Join(fmt.Errorf("listen on %s: %w", address, err), l.Close())
	}
	return l, nil
}

func (l *Listener) listen(ips []netip.Addr, port uint16) (err error) {
	if len(ips) == 0 {
		ips = append(ips, netip.IPv4Unspecified())
		if err := l.id.setOption(optionOneFamily, make([]byte, 4)); err != nil {
			return err
		}
	}
	bind := abi.CMBind{ID: l.id.handle}
	bind.AddrSize, err = putSockaddr(&bind.Addr, netip.AddrPortFrom(ips[0], port))
	if err != nil {
		return err
	}
	if err := send(l.id, cmdBind, &bind); errors.Is(err, unix.ENODEV) {
		return fmt.Errorf("%w: the address's interface has no RDMA device (see rdma link)", err)
	} else if err != nil {
		return err
	}
	if err := send(l.id, cmdListen, &abi.CMListen{ID: l.id.handle}); err != nil { // backlog 0 is the system's most
		return err
	}
	addr, err := query[abi.CMQueryAddrResp](l.id, queryAddr)
	l.addr = parseSockaddr(&addr.SrcAddr)
	return err
}

// Addr returns the address listened on.
func (l *Listener) Addr() netip.AddrPort { return l.addr }

// Close refuses the requests that Next has not returned, and wakes its callers.
// Connections stay open.
func (l *Listener) Close() error {
	err := l.id.file.Close()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, device := range l.devices {
		err = errors.Join(err, device.Close())
	}
	l.devices = nil
	return err
}

func (l *Listener) queryPort(name string, port uint8) (ibv.PortAttr, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.devices == nil {
		return ibv.PortAttr{}, ucs.ErrClosed
	}
	if device := l.devices[name]; device != nil {
		if attr, err := device.QueryPort(port); err == nil {
			return attr, nil
		}
		delete(l.devices, name) // it may have been removed and added again
		if err := device.Close(); err != nil {
			return ibv.PortAttr{}, err
		}
	}
	device, err := ibv.Open(name)
	if err != nil {
		return ibv.PortAttr{}, err
	}
	l.devices[name] = device
	return device.QueryPort(port)
}

// Next waits for a request. Look at its [Conn.RequestData], and then call
// [Conn.CreateQP] and [Conn.Accept], or [Conn.Reject]. A request that cannot be
// served, because its peer has gone or its path does not suit the port, is
// refused and not returned.
func (l *Listener) Next(ctx context.Context) (*Conn, error) {
	for {
		event, err := l.id.await(ctx, eventConnectRequest)
		if err != nil {
			return nil, err
		}
		i, err := l.id.adopt(event.ID)
		if err != nil {
			return nil, fmt.Errorf("take a connection request: %w", err)
		}
		c, err := newConn(i, requested)
		if err != nil {
			return nil, fmt.Errorf("take a connection request: %w", err)
		}
		c.request = event.Conn
		if ok, err := l.screen(c); ok {
			return c, nil
		} else if err != nil {
			return nil, fmt.Errorf("take a connection request from %v: %w", c.bound.remote, err)
		}
	}
}

// screen closes a request that cannot be served. Only a fault at this end is an
// error.
func (l *Listener) screen(c *Conn) (ok bool, err error) {
	attr, err := c.qpAttr(ibv.StateReadyToReceive)
	if err != nil { // the peer has withdrawn it
		return false, c.Close()
	}
	port, err := l.queryPort(c.bound.device, c.bound.port)
	if err != nil {
		return false, errors.Join(err, c.Close())
	}
	if ibv.MTU(attr.PathMTU) > port.ActiveMTU {
		_ = c.Reject(mtuRefusal(port.ActiveMTU)) // it fails only if the peer has gone
		return false, nil
	}
	return true, nil
}

// RequestData returns what the peer passed to Connect, padded with zeros to
// [MaxConnectData] bytes. It is empty on the connecting side.
func (c *Conn) RequestData() []byte { return c.request.PrivateData[:c.request.PrivateDataLen] }

// Accept agrees to a request, with an answer of up to [MaxAcceptData] bytes, and
// waits until the peer is ready. Any failure after the answer has been checked
// closes the connection.
func (c *Conn) Accept(ctx context.Context, answer []byte) error {
	if err := c.advance(requested, answer, MaxAcceptData); err != nil {
		return err
	}
	return c.finishSetup("accept", c.accept(ctx, answer))
}

func (c *Conn) accept(ctx context.Context, answer []byte) error {
	// The kernel has turned the peer's two depths into this end's.
	responder, requester := min(c.readDepth, c.request.ResponderResources), min(c.readDepth, c.request.InitiatorDepth)
	if err := c.readyQP(responder, requester); err != nil {
		return err
	}
	i := c.id.Load()
	if err := send(i, cmdAccept, &abi.CMAccept{UID: anyUID, ID: i.handle, ConnParam: c.param(answer, responder, requester)}); err != nil {
		return err
	}
	_, err := i.await(ctx, eventEstablished)
	return err
}

// Reject refuses a request, with a reason of up to [MaxRejectData] bytes, and
// closes it.
func (c *Conn) Reject(reason []byte) error {
	if err := checkPrivateData(reason, MaxRejectData); err != nil {
		return err
	}
	c.mu.Lock()
	err := c.expect(requested)
	c.mu.Unlock()
	if err != nil {
		return err
	}
	i := c.id.Load()
	req := abi.CMReject{ID: i.handle, PrivateDataLen: uint8(len(reason))}
	copy(req.PrivateData[:], reason)
	return errors.Join(send(i, cmdReject, &req), c.Close())
}
