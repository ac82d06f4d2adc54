// Package ucpnet is package net's Listen and Dial, made faster where both ends can be.
//
// If both ends of a TCP connection use this package and share a host or an RDMA fabric, its
// stream moves over shared memory or RDMA. Otherwise the connection is the kernel's own
// [*net.TCPConn]. So plain clients and plain servers work as before, on the same port, and
// nothing is added to their stream. [Path] tells which a connection is, and why.
//
// For TLS, put crypto/tls on top as usual. On systems other than Linux, and for networks
// other than TCP, everything is passed to package net. docs/ucpnet.md has the details.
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

// Config holds the settings of a listener or Dialer. The zero value is right.
type Config struct {
	// Directory, if set, lets shared memory reach peers in other network namespaces whose
	// Directory is the same one, under whatever path: a volume that containers share.
	Directory string
	// AnyUser allows shared memory with the processes of other users that have set it too.
	AnyUser bool
	// NoSharedMemory and NoRDMA turn those paths off.
	NoSharedMemory, NoRDMA bool
	// DiscoveryTimeout is how long the first dial to an address on an RDMA network waits
	// to learn whether the server has RDMA. A server that is known to use this package gets
	// five times as long for each answer, before the dial goes on over TCP. Zero means 100 ms.
	DiscoveryTimeout time.Duration
	// Logger, if set, is told of faster connections, and of what stands in their way.
	Logger *slog.Logger
}

func (c *Config) discoveryTimeout() time.Duration {
	return cmp.Or(max(c.DiscoveryTimeout, 0), 100*time.Millisecond)
}

// Listen is net.Listen. For TCP the listener is a [*Listener].
func Listen(network, address string) (net.Listener, error) { return Config{}.Listen(network, address) }

// Listen is net.Listen, with these settings.
func (c Config) Listen(network, address string) (net.Listener, error) {
	socket, err := net.Listen(network, address)
	if err != nil {
		return nil, err
	}
	return c.wrap(socket, false), nil
}

// Wrap is Listen for a listener that the program has made or inherited, and takes it over.
//
// Any but a [*net.TCPListener] is returned as it is, since a faster path would go around
// whatever that adds, such as TLS or a limit. Wrap first, and put those on top.
func Wrap(socket net.Listener) net.Listener { return Config{}.Wrap(socket) }

// Wrap is Listen for a listener that the program has made or inherited, with these settings.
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

// Dial is net.Dial.
func Dial(network, address string) (net.Conn, error) { return defaultDialer.Dial(network, address) }

// DialContext is net.Dialer's, with the default settings.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return defaultDialer.DialContext(ctx, network, address)
}

// Dial is net.Dialer's.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is net.Dialer's.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if !strings.HasPrefix(network, "tcp") {
		return d.Dialer.DialContext(ctx, network, address)
	}
	return d.dialTCP(ctx, network, address)
}

// Totals sums up the Dialer's TCP connections. The bytes of those that stay on TCP are
// the kernel's to count.
func (d *Dialer) Totals() ucp.Totals { return d.plain.addTo(d.upgrades.totals()) }
