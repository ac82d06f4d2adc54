package main

import (
	"context"
	"crypto/ed25519"
	"crypto/tls"
	"crypto/x509"
	"math/big"
	"net"
	"time"
)

// tlsConfig is for both ends. Every process makes the same certificate, from a key that
// is no secret, and trusts only that.
var tlsConfig = func() *tls.Config {
	const name = "localhost"
	key := ed25519.NewKeyFromSeed(payload(ed25519.SeedSize))
	template := &x509.Certificate{SerialNumber: big.NewInt(1), DNSNames: []string{name}, NotAfter: time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)}
	der, err := x509.CreateCertificate(nil, template, template, key.Public(), key)
	if err != nil {
		panic(err)
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		panic(err)
	}
	roots := x509.NewCertPool()
	roots.AddCert(leaf)
	return &tls.Config{Certificates: []tls.Certificate{{Certificate: [][]byte{der}, PrivateKey: key}}, RootCAs: roots, ServerName: name}
}()

var tlsSocket = way{
	listen: func(host string, _ callHandlers) (net.Listener, error) {
		return tls.Listen("tcp", host+":0", tlsConfig)
	},
	dial: func(ctx context.Context, address string) (net.Conn, error) {
		return (&tls.Dialer{Config: tlsConfig}).DialContext(ctx, "tcp", address)
	},
}
