// Package ucpnet provides replacements for net.Listen and net.Dial that use shared memory
// or RDMA when they can.
//
// If both ends of a TCP connection use this package, and they are on the same host or the
// same RDMA network, their data takes that faster path. Otherwise the connection is an
// ordinary *net.TCPConn, and nothing is added to its stream. So plain clients and servers
// keep working on the same port. [Path] tells you which path a connection took, and why.
//
// For TLS, use crypto/tls on top as usual. On systems other than Linux, and for networks
// other than TCP, every call is passed to package net. docs/ucpnet.md has the details.
package ucpnet

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"strings"
	"time"

	"github.com/gouct/gouct/ucp"
)

// Config holds the settings of a listener or Dialer. The zero value has the defaults.
type Config struct {
	// Directory, if set, lets shared memory reach peers in other network namespaces that
	// use the same directory, such as a volume that containers share. Its path may differ
	// between them.
	Directory string
	// AnyUser allows shared memory with the processes of other users that have set it too.
	AnyUser bool
	// NoSharedMemory and NoRDMA turn those paths off.
	NoSharedMemory, NoRDMA bool
	// DiscoveryTimeout is how long the first dial to an address on an RDMA network waits
	// to learn whether the server has RDMA. A server that is known to use this package gets
	// five times as long for each answer, before the dial goes on over TCP. Zero means 100 ms.
	DiscoveryTimeout time.Duration
	// Logger, if set, logs each connection that takes a faster path, and whatever prevents
	// one.
	Logger *slog.Logger
}

func (c *Config) discoveryTimeout() time.Duration {
	return cmp.Or(max(c.DiscoveryTimeout, 0), 100*time.Millisecond)
}

// Listen is like [net.Listen], but also offers its clients faster paths. For a TCP
// network the result is a [*Listener].
func Listen(network, address string) (net.Listener, error) { return Config{}.Listen(network, address) }

// Listen is like the function [Listen], with these settings.
func (c Config) Listen(network, address string) (net.Listener, error) {
	socket, err := net.Listen(network, address)
	if err != nil {
		return nil, err
	}
	return c.wrap(socket, false), nil
}

// Wrap is like [Listen] for a listener that the program has created or inherited. The
// result owns that listener.
//
// Anything but a *net.TCPListener is returned unchanged, because a faster path would
// bypass what it adds, such as TLS or a connection limit. Call Wrap first, and add those
// on top.
func Wrap(socket net.Listener) net.Listener { return Config{}.Wrap(socket) }

// Wrap is like the function [Wrap], with these settings.
func (c Config) Wrap(socket net.Listener) net.Listener { return c.wrap(socket, true) }

func (c Config) wrap(socket net.Listener, mayBeShared bool) net.Listener {
	if tcp, ok := socket.(*net.TCPListener); ok {
		return newListener(tcp, c, mayBeShared)
	}
	return socket
}

// A Dialer is a net.Dialer whose connections take a faster path where they can. The zero
// value is ready. It needs no closing, and must not be copied or changed after its first use.
type Dialer struct {
	// Dialer makes the TCP connections. If its LocalAddr is set they stay on TCP.
	net.Dialer
	Config Config

	upgrades upgradingDialer
	plain    plainTotals
}

var defaultDialer Dialer

// Dial is like [net.Dial], but takes a faster path if the server offers one.
func Dial(network, address string) (net.Conn, error) { return defaultDialer.Dial(network, address) }

// DialContext is like [Dial], with a context. It fits http.Transport's field of the same
// name.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return defaultDialer.DialContext(ctx, network, address)
}

// Dial is like [net.Dialer.Dial], but takes a faster path if the server offers one.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is like [Dialer.Dial], with a context.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if !strings.HasPrefix(network, "tcp") {
		return d.Dialer.DialContext(ctx, network, address)
	}
	return d.dialTCP(ctx, network, address)
}

// Totals adds up the counters of all the Dialer's connections. Those that stay on TCP are
// counted, but their traffic is not.
func (d *Dialer) Totals() ucp.Totals { return d.plain.addTo(d.upgrades.totals()) }
