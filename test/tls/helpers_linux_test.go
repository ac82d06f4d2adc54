package tls

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"math/big"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

const (
	anyPort  = "127.0.0.1:0"
	patience = 30 * time.Second
)

var (
	tcpOnly       = []uct.Transport{tcp.Transport{}}
	future, past  = time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC), time.Date(2001, 1, 1, 0, 0, 0, 0, time.UTC)
	ours, foreign = issue("our authority", future, nil), issue("a foreign authority", future, nil)
)

// issue makes a certificate for 127.0.0.1, or without an issuer an authority's. Its key
// follows from its name, so that all processes of a test agree.
func issue(name string, expires time.Time, issuer *tls.Certificate) *tls.Certificate {
	seed := sha256.Sum256([]byte(name))
	key := ed25519.NewKeyFromSeed(seed[:])
	template := &x509.Certificate{
		SerialNumber: big.NewInt(1), Subject: pkix.Name{CommonName: name}, NotAfter: expires,
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, IsCA: issuer == nil, BasicConstraintsValid: true,
	}
	if issuer == nil {
		issuer = &tls.Certificate{Leaf: template, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(nil, template, issuer.Leaf, key.Public(), issuer.PrivateKey)
	if err != nil {
		panic(err)
	}
	leaf, err := x509.ParseCertificate(der)
	if err != nil {
		panic(err)
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key, Leaf: leaf}
}

// presenting is for either end. It demands a certificate of our authority's, and shows this one.
func presenting(certificate *tls.Certificate) *tls.Config {
	pool := x509.NewCertPool()
	pool.AddCert(ours.Leaf)
	config := &tls.Config{RootCAs: pool, ClientCAs: pool, ClientAuth: tls.RequireAndVerifyClientCert}
	if certificate != nil {
		config.Certificates = []tls.Certificate{*certificate}
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return certificate, nil }
	}
	return config
}

func named(name string) *tls.Config { return presenting(issue(name, future, ours)) }

func patient(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

func listen(t *testing.T, config ucp.Config) *ucp.Listener {
	l, err := config.Listen(anyPort)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, l.Close()) })
	return l
}

func connect(t *testing.T, d *ucp.Dialer, l *ucp.Listener) (client, server *ucp.Conn) {
	client, err := d.Dial(patient(t), l.Addr().String())
	require.NoError(t, err)
	server, err = l.AcceptConn(patient(t))
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	return client, server
}

func random(n int) []byte {
	b := make([]byte, n)
	_, _ = rand.Read(b)
	return b
}
