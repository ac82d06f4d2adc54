package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/gouct/gouct/cmd/uct_perf/internal/bench"
	"github.com/gouct/gouct/cmd/uct_perf/internal/report"
)

// keepalive ends the control connection ten seconds after a host goes silent.
var keepalive = net.KeepAliveConfig{Enable: true, Idle: 5 * time.Second, Interval: time.Second, Count: 5}

// serverGrace is how long a client waits for a server that was started with it.
const serverGrace = 2 * time.Second

func beOwnPeer() (*bench.Client, error) { return bench.Loopback(), nil }

func (c *command) network() string {
	if c.ipv6 {
		return "tcp6"
	}
	return "tcp"
}

// hostPort adds the port to a host that names none.
func hostPort(host string, port int) string {
	if _, _, err := net.SplitHostPort(host); err == nil {
		return host
	}
	return net.JoinHostPort(strings.Trim(host, "[]"), strconv.Itoa(port))
}

func (c *command) dialServer() (*bench.Client, error) {
	client, err := c.dial(hostPort(c.server, c.port), c.Timeout, min(serverGrace, c.Timeout))
	if errors.Is(err, syscall.ECONNREFUSED) {
		err = fmt.Errorf("%w: start uct_perf --server there first", err)
	}
	return client, err
}

// dial tries again for the time of grace while nothing listens.
func (c *command) dial(address string, timeout, grace time.Duration) (*bench.Client, error) {
	dialer := net.Dialer{Timeout: timeout, KeepAliveConfig: keepalive}
	for start := time.Now(); ; time.Sleep(10 * time.Millisecond) {
		conn, err := dialer.Dial(c.network(), address)
		switch {
		case err == nil:
			return bench.NewClient(conn, c.Timeout)
		case !errors.Is(err, syscall.ECONNREFUSED) || time.Since(start) > grace:
			return nil, err
		}
	}
}

func (c *command) listenOn(port int) (net.Listener, error) {
	config := net.ListenConfig{KeepAliveConfig: keepalive}
	return config.Listen(context.Background(), c.network(), hostPort(c.listen, port))
}

func (c *command) serve() error {
	if err := c.checkTransport(); err != nil {
		return err
	}
	ln, err := c.listenOn(c.port)
	if err != nil {
		return err
	}
	c.printf("Waiting for connection on %v...\n", ln.Addr())
	return bench.Server{
		Transport: c.Transport,
		Device:    c.Device,
		Path:      c.Path,
		Accepted:  func(client net.Addr) { c.printf("Accepted connection from %v\n", client) },
		Started:   func(p bench.Params, model bool) { c.printf("%s", report.Banner(p, model)) },
	}.Serve(ln)
}
