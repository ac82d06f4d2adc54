package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucpnet"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

// A contender is a way of connecting that is timed, and the socket that it is
// timed against.
type contender struct {
	name         string
	ours, socket way
	// target returns the ratio that it must reach in a row, or zero for none.
	target func(row) float64
	// network is set if its data crosses the network, not shared memory.
	network bool
}

var tcpOnly = []uct.Transport{tcp.Transport{}}

var contenders = []contender{
	{name: "shm", ours: overUCP("shm", ucp.Config{}), socket: unixSocket, target: row.shmTarget},
	{name: "tcp", ours: overUCP("tcp", ucp.Config{Transports: tcpOnly}), socket: tcpSocket, target: row.tcpTarget, network: true},
	{name: "tls", ours: overUCP("tcp", ucp.Config{Transports: tcpOnly, TLS: tlsConfig}), socket: tlsSocket, target: row.tlsTarget, network: true},
	{name: "ucpnet", ours: overUCPNet("shm", ucpnet.Config{}), socket: unixSocket, target: row.ucpnetSHMTarget},
	{name: "ucpnet-tcp", ours: overUCPNet("tcp", ucpnet.Config{NoSharedMemory: true, NoRDMA: true}), socket: tcpSocket, target: row.ucpnetTCPTarget, network: true},
}

func findContender(name string) (contender, error) {
	var names []string
	for _, c := range contenders {
		if c.name == name {
			return c, nil
		}
		names = append(names, c.name)
	}
	return contender{}, fmt.Errorf("there is no transport %q, only %v", name, names)
}

func (c contender) runs(r row) bool {
	return (c.network || r.roundTrip == 0) && (c.ours.isUCP || !r.workload.needsUCP)
}

// A way is how a server listens on a host, and how its client dials.
type way struct {
	listen func(host string, handlers callHandlers) (net.Listener, error)
	dial   func(ctx context.Context, address string) (net.Conn, error)
	// isUCP is set if the listener and the connections are package ucp's.
	isUCP bool
}

var (
	tcpSocket = way{
		listen: func(host string, _ callHandlers) (net.Listener, error) { return net.Listen("tcp", host+":0") },
		dial:   dialSocket("tcp"),
	}
	unixSocket = way{
		listen: func(string, callHandlers) (net.Listener, error) {
			return net.Listen("unix", fmt.Sprintf("@gouct-realprograms-%d", os.Getpid()))
		},
		dial: dialSocket("unix"),
	}
)

func dialSocket(network string) func(context.Context, string) (net.Conn, error) {
	return func(ctx context.Context, address string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, address)
	}
}

// overUCP refuses a connection that took another transport than the one named.
func overUCP(transport string, config ucp.Config) way {
	dialer := &ucp.Dialer{Config: config}
	return way{
		isUCP: true,
		listen: func(host string, handlers callHandlers) (net.Listener, error) {
			config.Calls = handlers
			return config.Listen(host + ":0")
		},
		dial: func(ctx context.Context, address string) (net.Conn, error) {
			c, err := dialer.Dial(ctx, address)
			if err != nil {
				return nil, err
			}
			if path := c.Path(); path.Transport != transport {
				return nil, errors.Join(fmt.Errorf("connected over %v, not %s", path, transport), c.Close())
			}
			return c, nil
		},
	}
}

// overUCPNet dials with the default settings, so a listener that offers no faster path is
// searched for as a plain one is. It refuses a connection that took another transport.
func overUCPNet(transport string, listener ucpnet.Config) way {
	return way{
		listen: func(host string, _ callHandlers) (net.Listener, error) { return listener.Listen("tcp", host+":0") },
		dial: func(ctx context.Context, address string) (net.Conn, error) {
			c, err := ucpnet.DialContext(ctx, "tcp", address)
			if err != nil {
				return nil, err
			}
			if _, plain := c.(*net.TCPConn); plain != (transport == "tcp") {
				return nil, errors.Join(fmt.Errorf("connected over %v, not %s", ucpnet.Path(c), transport), c.Close())
			}
			return c, nil
		},
	}
}
