package main

import (
	"context"
	"crypto/tls"
	"net"

	"github.com/gouct/gouct/test/internal/bench"
)

var tlsConfig = bench.TLSConfig()

var tlsSocket = way{
	listen: func(host string, _ callHandlers) (net.Listener, error) {
		return tls.Listen("tcp", host+":0", tlsConfig)
	},
	dial: func(ctx context.Context, address string) (net.Conn, error) {
		return (&tls.Dialer{Config: tlsConfig}).DialContext(ctx, "tcp", address)
	},
}
