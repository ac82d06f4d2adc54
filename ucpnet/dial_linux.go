package ucpnet

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gouct/gouct/ucp"
)

// An upgradingDialer is the dialer's side of the protocol.
type upgradingDialer struct {
	setUp     sync.Once
	upgrader  ucp.Upgrader
	shortcuts shortcuts
	setbacks  setbacks
}

func (u *upgradingDialer) totals() ucp.Totals { return u.upgrader.Totals() }

// A channel is a side channel to one listener.
type channel interface {
	transport() string
	ask(context.Context, question) (answer, error)
	close()
}

var turnedOff = newObstacle(both, "not_configured", "the Dialer has a LocalAddr, or has both paths turned off")

const wentElsewhere = "the TCP connection did not reach the ucpnet listener as it was made: a proxy, NAT or another listener is in between"

func (d *Dialer) dialTCP(ctx context.Context, network, address string) (net.Conn, error) {
	u := &d.upgrades
	u.setUp.Do(func() { u.upgrader.Config = d.Config.forUCP() })
	if d.LocalAddr != nil || d.Config.NoSharedMemory && d.Config.NoRDMA {
		return d.dialPlain(ctx, network, address, turnedOff)
	}
	// The Dialer's limits cover all steps together.
	if d.Timeout != 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, d.Timeout)
		defer cancel()
	}
	if !d.Deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, d.Deadline)
		defer cancel()
	}
	place := place{network, address}
	if conn := d.takeShortcut(ctx, place); conn != nil {
		return conn, nil
	}
	conn, a, err := d.connect(ctx, place)
	if err != nil {
		return nil, err
	}
	defer a.close()
	fast, spoilt := a.upgrade(ctx, conn, place)
	if fast != nil {
		return fast, nil
	}
	u.setbacks.note(a)
	if spoilt {
		a.close()
		return d.dialPlain(ctx, network, address, a.why)
	}
	d.plain.record(conn, a.why)
	return conn, nil
}

func (d *Dialer) dialPlain(ctx context.Context, network, address string, why *obstacle) (net.Conn, error) {
	conn, err := d.Dialer.DialContext(ctx, network, address)
	if err == nil {
		d.plain.record(conn, why)
	}
	return conn, err
}

// step bounds one wait for a listener, and leaves time to go on over TCP.
func step(ctx context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	if deadline, ok := ctx.Deadline(); ok {
		limit = min(limit, time.Until(deadline)/2)
	}
	return context.WithTimeout(ctx, limit)
}

// connect lets package net make the TCP connection, with its name look-up and its race
// between addresses. Each socket is announced just before it connects.
func (d *Dialer) connect(ctx context.Context, place place) (*net.TCPConn, *attempt, error) {
	var (
		mu       sync.Mutex
		attempts = map[*attempt]struct{}{} // nil once the race is over
	)
	dialer := d.Dialer
	dialer.ControlContext = func(ctx context.Context, network, address string, raw syscall.RawConn) error {
		if err := d.callControl(ctx, network, address, raw); err != nil {
			return err
		}
		a := &attempt{dialer: d, to: parseTarget(network, address), why: plainPeer}
		a.announce(ctx, raw)
		mu.Lock()
		defer mu.Unlock()
		if attempts == nil {
			a.close()
		} else {
			attempts[a] = struct{}{}
		}
		return nil
	}
	conn, err := dialer.DialContext(ctx, place.network, place.address)
	mu.Lock()
	defer mu.Unlock()
	var winner *attempt
	for a := range attempts {
		if err == nil && winner == nil && a.made(conn) {
			winner = a
		} else {
			a.close()
		}
		if err != nil {
			forgetSurvey(a.to.String())
		}
	}
	attempts = nil
	if err != nil {
		return nil, nil, err
	}
	if winner == nil {
		winner = &attempt{dialer: d, why: plainPeer}
	}
	return conn.(*net.TCPConn), winner, nil
}

func (d *Dialer) callControl(ctx context.Context, network, address string, raw syscall.RawConn) error {
	switch {
	case d.ControlContext != nil:
		return d.ControlContext(ctx, network, address, raw)
	case d.Control != nil:
		return d.Control(network, address, raw)
	}
	return nil
}

// parseTarget parses what package net is about to connect to, which may lack the host.
func parseTarget(network, address string) netip.AddrPort {
	if digits, ok := strings.CutPrefix(address, ":"); ok {
		port, _ := strconv.ParseUint(digits, 10, 16) // package net has written it
		if network == "tcp4" {
			return netip.AddrPortFrom(netip.IPv4Unspecified(), uint16(port))
		}
		return netip.AddrPortFrom(netip.IPv6Unspecified(), uint16(port))
	}
	to, _ := netip.ParseAddrPort(address) // likewise
	return to
}

// An attempt is one socket's way to one address.
type attempt struct {
	dialer   *Dialer
	to       netip.AddrPort
	nonce    nonce
	port     *reservation // nil if the socket is not announced
	channels []channel    // to the listeners that expect it
	why      *obstacle    // if it stays on TCP
	// avoid is how long further dials to the address should not try.
	avoid time.Duration
}

// close may be called twice.
func (a *attempt) close() {
	for _, c := range a.channels {
		c.close()
	}
	a.port.release()
	a.channels, a.port = nil, nil
}

func (a *attempt) made(conn net.Conn) bool {
	if a.port != nil {
		return canonical(conn.LocalAddr()).Port() == a.port.port
	}
	return a.to.Addr().IsUnspecified() || canonical(conn.RemoteAddr()).Addr() == a.to.Addr().WithZone("")
}

// fail notes a listener that is there, and does not do its part.
func (a *attempt) fail(c channel, reason string, err error) {
	a.why, a.avoid = &obstacle{c.transport(), reason, err}, failureLife
}

func (a *attempt) announce(ctx context.Context, socket syscall.RawConn) {
	config := &a.dialer.Config
	if why := a.dialer.upgrades.setbacks.find(a.to); why != nil || !a.to.IsValid() {
		a.why = cmp.Or(why, plainPeer)
		return
	}
	a.avoid = absenceLife
	if !config.NoSharedMemory {
		var found []channel
		found, a.why = findLocal(config, a.to)
		a.announceTo(ctx, found)
	}
	if !config.NoRDMA && len(a.channels) == 0 && a.avoid != failureLife {
		surveying, cancel := step(ctx, config.patience())
		found, why := findOnFabric(surveying, config, a.to)
		cancel()
		if a.why == plainPeer {
			a.why = why
		}
		a.announceTo(ctx, found)
	}
	if len(a.channels) == 0 {
		a.close()
		return
	}
	var err error
	if closed := socket.Control(func(fd uintptr) { err = a.port.share(int(fd)) }); closed != nil || err != nil {
		a.fail(a.channels[0], "resources", cmp.Or(closed, err))
		a.close()
	}
}

// announceTo keeps the channels whose listeners will expect the connection.
func (a *attempt) announceTo(ctx context.Context, found []channel) {
	for _, c := range found {
		verdict, err := a.announceOn(ctx, c)
		if err != nil {
			a.fail(c, "no_answer", err)
		}
		if verdict == no {
			c.close()
		} else {
			a.channels = append(a.channels, c)
		}
	}
}

func (a *attempt) announceOn(ctx context.Context, c channel) (_ answer, err error) {
	if a.port == nil {
		_, _ = rand.Read(a.nonce[:]) // documented never to fail
		a.port, err = reserve(a.to.Addr())
		if err != nil {
			return no, err
		}
	}
	ctx, cancel := step(ctx, a.dialer.Config.patience())
	defer cancel()
	return c.ask(ctx, question{announce, a.nonce, netip.AddrPortFrom(a.port.wildcard, a.port.port), a.to})
}

// upgrade returns the faster connection, or nil. In that case conn can be used as it is,
// unless it is spoilt, and closed.
func (a *attempt) upgrade(ctx context.Context, conn *net.TCPConn, place place) (fast net.Conn, spoilt bool) {
	q := question{claim, a.nonce, canonical(conn.LocalAddr()), canonical(conn.RemoteAddr())}
	for i, c := range a.channels {
		asking, cancel := step(ctx, a.dialer.Config.patience())
		verdict, err := c.ask(asking, q)
		cancel()
		switch {
		case err != nil: // and so it is not known whether that listener holds the connection
			a.fail(c, "no_answer", err)
			spoilt = true
		case verdict != no:
			return a.shakeHands(ctx, conn, place, i, verdict), true
		case !spoilt:
			a.why, a.avoid = newObstacle(c.transport(), "other_route", wentElsewhere), shortcutTime
		}
	}
	if spoilt {
		_, _ = conn.SetLinger(0), conn.Close() // a reset tells the listener to drop it
	}
	return nil, spoilt
}

// shakeHands takes over a connection that the listener of one channel has confirmed.
func (a *attempt) shakeHands(ctx context.Context, conn *net.TCPConn, place place, index int, verdict answer) net.Conn {
	d, c := a.dialer, a.channels[index]
	near, onHost := c.(*localChannel)
	limit := 40 * d.Config.patience() // RDMA may have devices to open, and several to try
	if onHost {
		limit = 2 * d.Config.patience()
		// Ports that are bound by hand must not pile up in TIME_WAIT.
		_ = conn.SetLinger(0) // the write fails too
	}
	ctx, cancel := step(ctx, limit)
	defer cancel()
	_, _ = conn.Write(a.nonce[:]) // the handshake fails too
	upgraded, err := d.upgrades.upgrader.Client(ctx, conn)
	if err != nil {
		a.fail(c, "handshake", fmt.Errorf("both ends use ucpnet, but: %w", err))
		return nil
	}
	if upgraded.Path().Transport != sharedMemory {
		_ = conn.SetLinger(-1) // RDMA keeps the socket, and with it the port
		return &fastConn{stream: upgraded}
	}
	// A program that vets or marks its sockets must see one for each connection.
	if onHost && near.sameUser && verdict == yesAndAgain && d.Control == nil && d.ControlContext == nil {
		a.channels = append(a.channels[:index], a.channels[index+1:]...)
		d.upgrades.shortcuts.add(place, near.UnixConn, conn.LocalAddr(), conn.RemoteAddr())
	}
	port := a.port
	a.port = nil
	return &fastConn{upgraded, port.release}
}
