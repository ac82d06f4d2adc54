package ucx

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/stagger"
	"github.com/gouct/gouct/internal/netio/unpaced"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A port accepts the sockets of UCX's tcp transport at one IP address.
type port struct {
	worker  *Worker
	address netip.AddrPort
}

const (
	tcpDomain    = 0
	tcpBandwidth = 2e9
)

func thisHost() (wire.Host, error) {
	bootID, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return wire.Host{}, err
	}
	var namespace unix.Stat_t
	if err := unix.Stat("/proc/self/ns/net", &namespace); err != nil {
		return wire.Host{}, fmt.Errorf("identifying the network namespace: %w", err)
	}
	return wire.NewHost(string(bootID), namespace.Ino)
}

// interfaceIPs returns the first address of each family on each interface.
func interfaceIPs(names []string) (ips []netip.Addr, err error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	missing := slices.Clone(names)
	for _, i := range interfaces {
		if i.Flags&net.FlagUp == 0 || !slices.Contains(names, i.Name) && (len(names) > 0 || i.Flags&net.FlagRunning == 0) {
			continue
		}
		addresses, err := i.Addrs()
		if err != nil {
			return nil, err
		}
		has := map[int]bool{}
		for _, a := range addresses {
			prefix, err := netip.ParsePrefix(a.String())
			if ip := prefix.Addr(); err == nil && !has[ip.BitLen()] && (ip.Is4() || !ip.IsLinkLocalUnicast()) {
				ips, has[ip.BitLen()] = append(ips, ip), true
				missing = slices.DeleteFunc(missing, func(name string) bool { return name == i.Name })
			}
		}
	}
	if len(missing) > 0 {
		return nil, fmt.Errorf("%w: Config.Interfaces names %q, which is not up or has no IP address", ucs.ErrInvalid, missing[0])
	}
	return ips, nil
}

// portAt returns the port at a local address, and opens it if need be.
func (w *Worker) portAt(ip netip.Addr) (*port, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.closed {
		return nil, ErrClosed
	}
	if p := w.ports[ip]; p != nil {
		return p, nil
	}
	listener, err := unpaced.Listen(netip.AddrPortFrom(ip, 0).String())
	if err != nil {
		return nil, err
	}
	p := &port{w, addrPort(listener.Addr())}
	w.ports[ip] = p
	w.running.Go(func() { w.acceptAll(w.ctx, listener, p.serve) })
	return p, nil
}

// addrPort returns a socket's address as UCX sees it, with one loopback address a family.
func addrPort(a net.Addr) netip.AddrPort {
	address := a.(*net.TCPAddr).AddrPort()
	ip := address.Addr().Unmap()
	if ip.Is4() && ip.IsLoopback() {
		ip = netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.AddrPortFrom(ip, address.Port())
}

// acceptAll serves a listener's sockets until ctx ends. Each counts against
// Config.MaxSockets until serve returns.
func (w *Worker) acceptAll(ctx context.Context, listener net.Listener, serve func(net.Conn) error) {
	w.sockets.Serve(ctx, listener, &w.running, serve, w.logRefusal)
}

func (w *Worker) logRefusal(peer net.Addr, err error) {
	w.config.Logger.Warn("ucx: refused a peer", "peer", peer, "error", err)
}

// serve reads a socket's greeting, and then runs it as a link.
func (p *port) serve(socket net.Conn) error {
	w := p.worker
	ctx, cancel := context.WithTimeout(w.ctx, w.config.ConnectTimeout)
	defer cancel()
	interrupt := context.AfterFunc(ctx, func() { _ = socket.Close() })
	greeting, err := readGreeting(socket)
	if !interrupt() {
		return errors.New("it sent no greeting in time")
	} else if err != nil {
		return err
	}
	w.mu.Lock()
	c := w.laneKeys[greeting.ID]
	w.mu.Unlock()
	if greeting.ToEndpoint && c == nil {
		return wire.Malformed("a socket for an endpoint that is not connecting")
	}
	l, err := w.newLink(socket, p)
	if err != nil {
		return err
	}
	if greeting.ToEndpoint {
		c.laneArrived(l)
	} else {
		l.greeting = &greeting
		l.postBytes(wire.Welcome.Append(nil))
	}
	l.run()
	return nil
}

func readGreeting(socket io.Reader) (wire.Greeting, error) {
	b := make([]byte, len(wire.Magic)+wire.HeaderLen, wire.MaxGreeting)
	if _, err := io.ReadFull(socket, b); err != nil {
		return wire.Greeting{}, err
	}
	id, length := wire.ParseHeader(b[len(wire.Magic):])
	if string(b[:len(wire.Magic)]) != wire.Magic || id != wire.TCPEvent || length > cap(b) {
		return wire.Greeting{}, wire.Malformed("it does not speak UCX's tcp transport")
	}
	if _, err := io.ReadFull(socket, b[:length]); err != nil {
		return wire.Greeting{}, err
	}
	return wire.ParseGreeting(b[:length])
}

// dial opens a link to a peer's port.
func (p *port) dial(ctx context.Context, peer netip.AddrPort, greeting wire.Greeting) (*link, error) {
	socket, err := unpaced.Dial(ctx, peer.String())
	if err != nil {
		return nil, err
	}
	l, err := p.worker.newLink(socket, p)
	if err != nil {
		return nil, err
	}
	l.postBytes(greeting.Append([]byte(wire.Magic), p.address))
	if !p.worker.spawn(l.run) {
		l.fail(ErrClosed)
		l.run()
		return nil, ErrClosed
	}
	return l, nil
}

// device describes the port to a peer.
func (p *port) device(endpoints ...wire.Endpoint) wire.Device {
	return wire.Device{
		Domain:  tcpDomain,
		Address: wire.TCPDevice{IP: p.address.Addr(), Host: p.worker.host}.Bytes(),
		Interfaces: []wire.Interface{{
			Transport: wire.TCP, MaxFrame: longFrame, Bandwidth: tcpBandwidth,
			Address: wire.TCPPort(p.address.Port()), Endpoints: endpoints,
		}},
	}
}

// tcpDevices describes the ports of the worker's address.
func (w *Worker) tcpDevices() (devices []wire.Device, err error) {
	for _, ip := range w.ips {
		p, err := w.portAt(ip)
		if errors.Is(err, unix.EADDRNOTAVAIL) { // the interface has lost it, or is still checking it
			continue
		} else if err != nil {
			return nil, err
		}
		devices = append(devices, p.device())
	}
	if len(devices) == 0 {
		return nil, fmt.Errorf("%w: no network interface is up", ucs.ErrUnreachable)
	}
	return devices, nil
}

// A route pairs one of our addresses with a port of a peer's.
type route struct {
	from netip.Addr
	to   netip.AddrPort
}

// routesTo lists the ways to a worker, the nearest first.
func (w *Worker) routesTo(peer wire.Address) (routes []route, err error) {
	offered := false
	for d, i := range peer.On(wire.TCP) {
		offered = true
		device, err := wire.ParseTCPDevice(d.Address)
		if err != nil {
			return nil, err
		}
		port, _, err := wire.ParseTCPEndpoint(i.Address)
		if err != nil {
			return nil, err
		}
		ips := slices.DeleteFunc(slices.Clone(w.ips), func(ip netip.Addr) bool {
			return ip.Is4() != device.IP.Is4() || ip.IsLoopback() != device.IP.IsLoopback()
		})
		if len(ips) > 0 && (!device.IP.IsLoopback() || device.Host == w.host) {
			from := slices.MaxFunc(ips, func(a, b netip.Addr) int { return sharedBits(a, device.IP) - sharedBits(b, device.IP) })
			routes = append(routes, route{from, netip.AddrPortFrom(device.IP, port)})
		}
	}
	switch {
	case !offered:
		return nil, errNoTCP
	case len(routes) == 0:
		return nil, fmt.Errorf("%w: none of the peer's tcp devices fits ours (%v), and loopback reaches only loopback "+
			"in one network namespace; widen its UCX_NET_DEVICES or our Config.Interfaces", ucs.ErrUnreachable, w.ips)
	}
	slices.SortStableFunc(routes, func(a, b route) int { return sharedBits(b.from, b.to.Addr()) - sharedBits(a.from, a.to.Addr()) })
	return routes, nil
}

var errNoTCP = fmt.Errorf("%w: the peer has no tcp transport, which carries our messages; "+
	"add tcp to its UCX_TLS, and a network interface to its UCX_NET_DEVICES", ucs.ErrUnreachable)

// sharedBits returns the length of the prefix that two addresses have in common.
func sharedBits(a, b netip.Addr) int {
	n := a.BitLen()
	for n > 0 && !netip.PrefixFrom(a, n).Contains(b) {
		n--
	}
	return n
}

// dialAny returns a link over the first route on which a UCX port answers.
func (w *Worker) dialAny(ctx context.Context, routes []route) (winner *link, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var mu sync.Mutex
	var attempts sync.WaitGroup
	stagger.Start(ctx, routes, func(r route, over func()) {
		attempts.Go(func() {
			defer over()
			l, failure := w.dialRoute(ctx, r)
			mu.Lock()
			defer mu.Unlock()
			switch {
			case failure != nil:
				err = errors.Join(err, failure)
			case winner != nil:
				l.fail(ErrClosed)
			default:
				winner = l
				cancel()
			}
		})
	})
	attempts.Wait()
	if winner == nil {
		return nil, fmt.Errorf("%w: %w", ucs.ErrUnreachable, errors.Join(err, ctx.Err()))
	}
	return winner, nil
}

func (w *Worker) dialRoute(ctx context.Context, r route) (*link, error) {
	p, err := w.portAt(r.from)
	if err != nil {
		return nil, err
	}
	// UCX merges a socket with one of its own that has the same number. It never counts this far.
	l, err := p.dial(ctx, r.to, wire.Greeting{ID: 1<<62 | secret()>>2})
	if err != nil {
		return nil, err
	}
	if err := l.flush(ctx, nil); err != nil {
		l.fail(ErrClosed)
		return nil, fmt.Errorf("%v: %w", r.to, err)
	}
	return l, nil
}
