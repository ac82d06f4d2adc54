package ucpnet

import (
	"errors"
	"net"
	"runtime"
	"sync"
	"weak"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
)

// A fastConn is a connection over shared memory or RDMA. It shows only what a socket has.
type fastConn struct {
	stream
	// release, if set, frees the TCP port that the connection goes by.
	release func()
}

type stream interface {
	net.Conn
	CloseWrite() error
	Path() ucp.Path
}

func (c *fastConn) Close() error {
	if c.release != nil {
		defer c.release()
	}
	return c.stream.Close()
}

// An obstacle is why a connection stays on TCP.
type obstacle struct {
	transport string // that it stands in the way of
	reason    string // for ucp.Fallback
	err       error
}

func newObstacle(transport, reason, text string) *obstacle {
	return &obstacle{transport, reason, errors.New(text)}
}

const (
	sharedMemory = "shm"
	rdma         = "rdma"
	both         = "shm or rdma"
)

var plainPeer = newObstacle(both, "plain_peer", "the peer does not use ucpnet, or shares neither memory nor an RDMA fabric with this process")

// obstacles has the *obstacle of each weak.Pointer[net.TCPConn], unless that is plainPeer.
var obstacles sync.Map

// Path reports the transport of a connection: "shm", an RDMA transport or "tcp". The
// result's Rejected field says why no faster one was used. Path unwraps connections that
// have a NetConn method, such as those of crypto/tls. For any other kind of connection,
// the Transport is the name of its network.
func Path(conn net.Conn) ucp.Path {
	switch c := conn.(type) {
	case interface{ Path() ucp.Path }:
		return c.Path()
	case interface{ NetConn() net.Conn }:
		return Path(c.NetConn())
	case *net.TCPConn:
		why := plainPeer
		if known, ok := obstacles.Load(weak.Make(c)); ok {
			why = known.(*obstacle)
		}
		return ucp.Path{Transport: "tcp", Device: uct.Device{Name: "kernel"}, Rejected: []ucp.Rejection{{Transport: why.transport, Err: why.err}}}
	}
	return ucp.Path{Transport: conn.LocalAddr().Network(), Device: uct.Device{Name: "unknown"}}
}

// plainTotals counts the connections that stay on TCP.
type plainTotals struct {
	mu        sync.Mutex
	fallbacks map[ucp.Fallback]uint64
}

// record counts a connection, and keeps its obstacle for Path.
func (p *plainTotals) record(conn net.Conn, why *obstacle) {
	if tcp, ok := conn.(*net.TCPConn); ok && why != plainPeer {
		key := weak.Make(tcp)
		obstacles.Store(key, why)
		runtime.AddCleanup(tcp, func(key weak.Pointer[net.TCPConn]) { obstacles.Delete(key) }, key)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.fallbacks == nil {
		p.fallbacks = map[ucp.Fallback]uint64{}
	}
	p.fallbacks[ucp.Fallback{Transport: why.transport, Reason: why.reason}]++
}

func (p *plainTotals) addTo(t ucp.Totals) ucp.Totals {
	p.mu.Lock()
	defer p.mu.Unlock()
	for fallback, count := range p.fallbacks {
		t.Fallbacks[fallback] += count
		t.Transports["tcp"] = ucp.TransportTotals{Connections: t.Transports["tcp"].Connections + count}
	}
	return t
}
