package ucp

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"

	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucs"
)

// MeshConfig holds the settings of one member of a Mesh.
type MeshConfig struct {
	Config
	// Rank is this member's number, below Size.
	Rank, Size int
	// Lookup returns the Mesh.Address of another rank. It is called each time that a
	// connection to that rank is needed, from a goroutine of the Mesh's.
	Lookup func(ctx context.Context, rank int) (string, error)
}

// A Mesh is one member of a numbered group, in which each pair has one connection, made when
// either first uses it.
type Mesh struct {
	door
	rank, size int
	lookup     func(context.Context, int) (string, error)
	secret     string
	address    string
	once       sync.Once

	peersMu sync.Mutex
	peers   map[int]*meshPeer // nil once closed
}

var errNotMember = fmt.Errorf("%w: the address is not this Mesh's", ucs.ErrStale)

// NewMesh creates one member of a group, which listens on the given host and port. Either
// may be left out.
//
// If Transports is nil and the locked-memory limit is too low for an RC queue pair to
// every other member, dc_mlx5 is tried before rc_mlx5.
func NewMesh(address string, config MeshConfig) (*Mesh, error) {
	if config.Rank < 0 || config.Rank >= config.Size || config.Lookup == nil {
		return nil, fmt.Errorf("%w: a Mesh needs a Lookup, and a Rank (%d) below its Size (%d)", ucs.ErrInvalid, config.Rank, config.Size)
	}
	if strings.TrimSpace(address) == "" {
		address = ":0"
	}
	if config.Transports == nil && !fabric.HoldsQueuePairs(config.Size-1) {
		config.preferDC()
	}
	n, socket, err := config.bind(address)
	if err != nil {
		return nil, err
	}
	m := &Mesh{rank: config.Rank, size: config.Size, lookup: config.Lookup, secret: rand.Text(), peers: map[int]*meshPeer{}}
	m.open(n, socket)
	place, err := placeOf(socket.Addr().(*net.TCPAddr))
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	m.address = m.secret + "@" + place
	m.serve(m.admit)
	return m, nil
}

// Address returns what other members' Lookup must return for this rank. Whoever has it can
// join, so it is a secret of the group.
func (m *Mesh) Address() string { return m.address }

// Conn returns the connection to a rank, and always the same one. The first call on it
// that needs the peer makes the connection, and other calls wait for that. If rank is
// this member's own or is out of range, every call on the result returns an error.
//
// If connecting fails, or the connection breaks, the calls in progress return the error.
// If there are none, the next call does. The call after that connects again.
func (m *Mesh) Conn(rank int) *Conn {
	p, err := m.peer(rank)
	if err != nil {
		p = m.newPeer(rank)
		p.barred = err
	}
	return p.conn
}

func (m *Mesh) peer(rank int) (*meshPeer, error) {
	if rank < 0 || rank >= m.size || rank == m.rank {
		return nil, fmt.Errorf("%w: rank %d is not a peer of rank %d of %d", ucs.ErrInvalid, rank, m.rank, m.size)
	}
	m.peersMu.Lock()
	defer m.peersMu.Unlock()
	if m.peers == nil {
		return nil, ErrClosed
	}
	if m.peers[rank] == nil {
		m.peers[rank] = m.newPeer(rank)
	}
	return m.peers[rank], nil
}

func (m *Mesh) admit(a *arrival) error {
	if subtle.ConstantTimeCompare([]byte(a.intro.Secret), []byte(m.secret)) != 1 {
		return a.refuse(errNotMember)
	}
	p, err := m.peer(int(a.intro.Rank))
	if err != nil {
		return a.refuse(err)
	}
	return p.admit(a)
}

// Close stops listening, and closes all connections as Conn.Close does. Closing twice does nothing.
func (m *Mesh) Close() (err error) {
	m.once.Do(func() {
		m.peersMu.Lock()
		peers := m.peers
		m.peers = nil
		m.peersMu.Unlock()
		for _, p := range peers {
			err = errors.Join(err, p.conn.Close())
		}
		err = errors.Join(err, m.shut())
	})
	return err
}
