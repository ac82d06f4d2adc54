package rdmacm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/internal/rdma/ibpath"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
	"github.com/gouct/gouct/ucs"
)

// Options adjusts a connection. The zero value is right for most fabrics.
type Options struct {
	// Source is the local address, and so the device. The routing table picks
	// one if it is unset.
	Source netip.Addr
	// MTU caps the path MTU. It is needed only to reach a program not built on
	// this package whose RoCE port has a smaller MTU than the local one.
	MTU ibv.MTU
	// TrafficClass is the IP header's DSCP and ECN byte.
	TrafficClass uint8
	// AckTimeout is how long a packet may go unacknowledged before it is sent
	// again. 0 leaves it to the kernel, which goes by the route.
	AckTimeout time.Duration
}

// resolveTimeoutMs bounds each of the kernel's look-ups. A context can end
// them sooner.
const resolveTimeoutMs = 5000

// Resolve finds the local device and the route to "host:port", trying each of
// the host's addresses. The next steps are [Conn.CreateQP] and [Conn.Connect].
func Resolve(ctx context.Context, address string, opts Options) (*Conn, error) {
	ips, port, err := lookup(ctx, address)
	switch {
	case err != nil:
		return nil, err
	case len(ips) == 0:
		return nil, fmt.Errorf("%w: %q names no host", ucs.ErrInvalid, address)
	case opts.MTU != 0 && !opts.MTU.Valid() || opts.AckTimeout < 0:
		return nil, fmt.Errorf("%w: option MTU or AckTimeout is out of range: %+v", ucs.ErrInvalid, opts)
	}
	var errs []error
	for _, ip := range ips {
		remote := netip.AddrPortFrom(ip, port)
		i, err := resolve(ctx, remote, opts)
		if err == nil {
			var c *Conn
			c, err = newConn(i, resolved)
			if err == nil {
				c.opts = opts
				return c, nil
			}
		}
		errs = append(errs, fmt.Errorf("resolve %v: %w", remote, err))
	}
	return nil, errors.Join(errs...)
}

// resolve returns an id that is ready to connect.
func resolve(ctx context.Context, remote netip.AddrPort, opts Options) (*id, error) {
	i, err := resolveWith(ctx, remote, opts, func(i *id) error {
		return send(i, cmdResolveRoute, &abi.CMResolveRoute{ID: i.handle, TimeoutMs: resolveTimeoutMs})
	})
	if err != nil || opts.MTU == 0 {
		return i, err
	}
	// An id's route cannot be changed, but a second id can be given a copy.
	path, err := query[pathList](i, queryPath)
	if err := errors.Join(err, i.file.Close()); err != nil {
		return nil, err
	}
	const mtuByte, mtuBits = 54, 0x3f // in InfiniBand's PathRecord
	mtu := &path.first.PathRec[mtuByte]
	*mtu = *mtu&^mtuBits | min(*mtu&mtuBits, byte(opts.MTU))
	return resolveWith(ctx, remote, opts, func(i *id) error { return i.setOption(optionPath, abi.Bytes(&path.first)) })
}

type pathList struct {
	_     abi.CMQueryPathResp
	first abi.PathRecData
}

func resolveWith(ctx context.Context, remote netip.AddrPort, opts Options, route func(*id) error) (*id, error) {
	i, err := newID()
	if err != nil {
		return nil, err
	}
	err = i.resolveAddr(ctx, remote, opts)
	if err == nil {
		err = route(i)
	}
	if err == nil {
		_, err = i.await(ctx, eventRouteResolved)
	}
	if err != nil {
		return nil, errors.Join(err, i.file.Close())
	}
	return i, nil
}

func (i *id) resolveAddr(ctx context.Context, remote netip.AddrPort, opts Options) (err error) {
	if opts.TrafficClass != 0 {
		if err := i.setOption(optionTOS, []byte{opts.TrafficClass}); err != nil {
			return err
		}
	}
	if opts.AckTimeout != 0 {
		if err := i.setOption(optionAckTimeout, []byte{byte(ibpath.AckTimeoutFor(opts.AckTimeout))}); err != nil {
			return err
		}
	}
	req := abi.CMResolveAddr{ID: i.handle, TimeoutMs: resolveTimeoutMs}
	req.DstSize, err = putSockaddr(&req.DstAddr, remote)
	if err != nil {
		return err
	}
	if opts.Source.IsValid() {
		req.SrcSize, err = putSockaddr(&req.SrcAddr, netip.AddrPortFrom(opts.Source, 0))
		if err != nil {
			return err
		}
	}
	if err := send(i, cmdResolveAddr, &req); err != nil {
		return errUnreachable(err)
	}
	_, err = i.await(ctx, eventAddrResolved)
	return err
}

// Connect asks the peer for a connection, with up to [MaxConnectData] bytes for
// it to decide on. It returns the peer's answer, padded with zeros to
// [MaxAcceptData] bytes, or a [RejectError]. Any failure after the request has
// gone out closes the connection.
func (c *Conn) Connect(ctx context.Context, data []byte) (answer []byte, err error) {
	if err := c.advance(resolved, data, MaxConnectData); err != nil {
		return nil, err
	}
	answer, err = c.connect(ctx, data)
	if mtu := offeredMTU(err); mtu != 0 {
		err = c.reroute(ctx, mtu)
		if err == nil {
			answer, err = c.connect(ctx, data)
		}
	}
	return answer, c.finishSetup("connect to", err)
}

func (c *Conn) connect(ctx context.Context, data []byte) ([]byte, error) {
	i := c.id.Load()
	if err := send(i, cmdConnect, &abi.CMConnect{ID: i.handle, ConnParam: c.param(data, c.readDepth, c.readDepth)}); err != nil {
		return nil, err
	}
	event, err := i.await(ctx, eventConnectResponse)
	if err != nil {
		return nil, err
	}
	if err := c.readyQP(c.readDepth, c.readDepth); err != nil {
		return nil, err
	}
	// Accepting the response tells the peer that this end is ready.
	return privateData(event), send(i, cmdAccept, &abi.CMAccept{ID: i.handle})
}

// reroute replaces a refused id with one that asks for a smaller MTU.
func (c *Conn) reroute(ctx context.Context, mtu ibv.MTU) error {
	opts := c.opts
	opts.Source, opts.MTU = c.LocalAddr().Addr(), mtu
	i, err := resolve(ctx, c.RemoteAddr(), opts)
	if err != nil {
		return err
	}
	addr, err := query[abi.CMQueryAddrResp](i, queryAddr)
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && c.state == closed {
		err = ucs.ErrClosed
	}
	if err != nil {
		return errors.Join(err, i.file.Close())
	}
	c.bound.local = parseSockaddr(&addr.SrcAddr)
	return c.id.Swap(i).file.Close()
}
