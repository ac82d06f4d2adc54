package ucp

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/gouct/gouct/ucs"
)

// MeshConfig holds the settings of one member of a Mesh.
type MeshConfig struct {
	Config
	// Rank is this member's number, below Size.
	Rank, Size int
	// Lookup returns the Mesh.Address of another rank. It is called on the first
	// use of that rank, from a goroutine of the Mesh's.
	Lookup func(ctx context.Context, rank int) (string, error)
}

// A Mesh is one member of a numbered group, in which each pair has one
// connection, made when either first uses it.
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

type meshPeer struct {
	conn *Conn
	// turn is held by the one handshake that may use conn, and kept by the one
	// that succeeds.
	turn      chan struct{}
	connected chan struct{}
}

const (
	// maxDials is how often a rank that refuses or drops connections is tried, with
	// a pause that doubles each time.
	maxDials   = 6
	firstPause = 10 * time.Millisecond
)

var (
	errCrossed   = fmt.Errorf("the connection is %w by another handshake", ucs.ErrBusy)
	errNotMember = fmt.Errorf("%w: the address is not this Mesh's", ucs.ErrStale)
)

// NewMesh listens on a host and port, either of which may be left out, as one
// member of a group.
func NewMesh(address string, config MeshConfig) (*Mesh, error) {
	if config.Rank < 0 || config.Rank >= config.Size || config.Lookup == nil {
		return nil, fmt.Errorf("%w: a Mesh needs a Lookup, and a Rank (%d) below its Size (%d)", ucs.ErrInvalid, config.Rank, config.Size)
	}
	if strings.TrimSpace(address) == "" {
		address = ":0"
	}
	m := &Mesh{rank: config.Rank, size: config.Size, lookup: config.Lookup, secret: rand.Text(), peers: map[int]*meshPeer{}}
	if err := m.open(address, config.Config); err != nil {
		return nil, fmt.Errorf("ucp: listen on %s: %w", address, err)
	}
	place, err := placeOf(m.socket.Addr().(*net.TCPAddr))
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	m.address = m.secret + "@" + place
	m.serve(m.admit)
	return m, nil
}

// Address returns what other members' Lookup must return for this rank. Whoever
// has it can join, so it is a secret of the group.
func (m *Mesh) Address() string { return m.address }

// Conn returns the connection to a rank, the same one every time. Its first call
// that needs the peer connects it, and calls wait meanwhile. If the rank is not
// another member's, or cannot be reached, all its calls return the reason.
func (m *Mesh) Conn(rank int) *Conn {
	p, err := m.peer(rank)
	if err == nil {
		return p.conn
	}
	c := m.node.brokenConn(err)
	c.local, c.remote = m.socket.Addr(), rankAddr(rank)
	return c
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
	if p := m.peers[rank]; p != nil {
		return p, nil
	}
	c, err := m.node.newConn(false) // it takes calls before its transport is known
	if err != nil {
		return nil, err
	}
	c.local, c.remote = m.socket.Addr(), rankAddr(rank)
	p := &meshPeer{conn: c, turn: make(chan struct{}, 1), connected: make(chan struct{})}
	c.connect = func() { m.tasks.Go(func() { m.connect(rank, p) }) }
	m.peers[rank] = p
	return p, nil
}

// A rankAddr is the address of a peer that is not connected yet.
type rankAddr int

func (rankAddr) Network() string  { return "ucp" }
func (r rankAddr) String() string { return "rank " + strconv.Itoa(int(r)) }

func (p *meshPeer) takeTurn() bool {
	select {
	case p.turn <- struct{}{}:
		return true
	default:
		return false
	}
}

func (p *meshPeer) endTurn(err error) error {
	if err == nil {
		close(p.connected)
	} else {
		<-p.turn
	}
	return err
}

func (m *Mesh) admit(h *handshake, intro note) error {
	if subtle.ConstantTimeCompare([]byte(intro.name), []byte(m.secret)) != 1 {
		return h.refuse(errNotMember)
	}
	p, err := m.peer(intro.rank)
	if err != nil {
		return h.refuse(err)
	}
	if !p.takeTurn() {
		return h.send(note{kind: noteBusy})
	}
	return p.endTurn(p.welcome(h))
}

func (p *meshPeer) welcome(h *handshake) error {
	if err := h.send(note{}); err != nil {
		return err
	}
	proposal, err := h.consider(p.conn)
	if err == nil {
		_, err = h.agree(proposal)
	}
	return err
}

// connect dials a rank, and fails its Conn unless that or the rank's own dial works.
func (m *Mesh) connect(rank int, p *meshPeer) {
	ctx, cancel := m.node.connectContext(m.ctx)
	defer cancel()
	err := m.redial(ctx, rank, p)
	if err == nil {
		return
	}
	select {
	case <-p.connected:
	case p.turn <- struct{}{}:
		p.conn.shard.lock()
		p.conn.ep.Abort(fmt.Errorf("ucp: connect to rank %d: %w: %w", rank, ucs.ErrUnreachable, err))
		p.conn.shard.unlock()
		<-p.turn
	}
}

func (m *Mesh) redial(ctx context.Context, rank int, p *meshPeer) error {
	var address string
	for dials, pause := 0, time.Duration(0); ; {
		select {
		case <-p.connected:
			return nil
		case <-p.conn.gone:
			return ErrClosed
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause):
		}
		var err error
		if address == "" {
			if address, err = m.lookup(ctx, rank); err != nil {
				return err
			}
		}
		if err = m.dial(ctx, rank, strings.TrimSpace(address), p); err == nil || errors.Is(err, ucs.ErrInvalid) {
			return err
		}
		if pause = firstPause << dials; !errors.Is(err, errCrossed) {
			if dials++; dials == maxDials {
				return err
			}
		}
	}
}

// dial makes one attempt. When two ranks dial each other the lower wins, because
// it takes its turn before it dials, and the higher only once it is let in.
func (m *Mesh) dial(ctx context.Context, rank int, address string, p *meshPeer) error {
	lower := m.rank < rank
	if lower && !p.takeTurn() {
		return errCrossed
	}
	h, err := m.knock(ctx, address)
	if err != nil {
		if lower {
			return p.endTurn(err)
		}
		return err
	}
	defer h.close()
	if !lower && !p.takeTurn() {
		return errCrossed
	}
	_, err = h.propose(p.conn)
	return p.endTurn(err)
}

// Close stops listening, and closes all connections as Conn.Close does. Closing
// twice does nothing.
func (m *Mesh) Close() (err error) {
	m.once.Do(func() {
		m.peersMu.Lock()
		peers := slices.Collect(maps.Values(m.peers))
		m.peers = nil
		m.peersMu.Unlock()
		conns := make([]*Conn, len(peers))
		for i, p := range peers {
			conns[i] = p.conn
		}
		err = errors.Join(closeAll(conns), m.shut(), m.node.release())
	})
	return err
}
