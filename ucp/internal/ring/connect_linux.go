package ring

import (
	"bytes"
	"crypto/rand"
	"crypto/subtle"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/netio/local"
	"github.com/gouct/gouct/internal/netio/rawio"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucp/internal/wire"
	"github.com/gouct/gouct/ucs"
)

// Setting a link up takes one round of the handshake:
//
//	dialer's hint:  its host, and the token of a spare channel if it has one
//	listener:       the name of its unix socket, and a new token
//	dialer:         connects to that, passes the token and the segment, and says so
//
// The token shows that the process on the unix socket is the one on the TCP socket. If
// the listener still has the spare channel, the hint is all that it takes.

// A token names a channel, and is a secret of its two ends.
type token [16]byte

func newToken() (t token) {
	_, _ = rand.Read(t[:]) // documented never to fail
	return t
}

// host tells this running kernel from others. It is empty where that cannot be read.
var host = sync.OnceValue(func() []byte {
	id, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return bytes.TrimSpace(id)
})

var errNoShow = fmt.Errorf("%w: its unix socket did not arrive", ucs.ErrUnreachable)

// A Node sets up the links of one listener or dialer.
type Node struct {
	config Config
	spares *spares

	mu      sync.Mutex
	name    token
	sockets []int              // that listen, once a peer of this host has come
	awaited map[token]*arrival // by the rounds that are under way
	silent  []int              // accepted sockets that have not sent their token yet
	closed  bool
}

// An arrival is what a dialer has sent over the unix socket.
type arrival struct{ socket, segment int }

// NewNode returns a node that holds nothing yet.
func NewNode(config Config) *Node {
	n := &Node{config: config, awaited: map[token]*arrival{}}
	if !config.NoReuse {
		n.spares = new(spares)
	}
	return n
}

// paths returns where the socket of a name may be.
func (n *Node) paths(name token) []string {
	file := "gouct-ucp-" + hex.EncodeToString(name[:8])
	if n.config.Directory == "" {
		return []string{"@" + file}
	}
	return []string{"@" + file, filepath.Join(n.config.Directory, local.SocketFile(file))}
}

// A Dial is one attempt of a dialer's.
type Dial struct {
	node    *Node
	address string
	spare   *channel
}

// Dial begins an attempt to reach the listener at an address. The caller closes it.
func (n *Node) Dial(address string) *Dial {
	return &Dial{n, address, n.spares.take(func(s spare) bool { return s.side == dialerSide && s.place == address })}
}

// Hint returns what the listener's Accept needs.
func (d *Dial) Hint() []byte {
	var id token
	if d.spare != nil {
		id = d.spare.id
	}
	return append(id[:], host()...)
}

// Reuse returns the link of a listener whose Accept has succeeded without a round.
func (d *Dial) Reuse() (*Link, error) {
	c := d.spare
	if c == nil || c.closedBy(dialerSide) {
		return nil, wire.Violation("a welcome on a channel that does not exist")
	}
	d.spare = nil
	return newLink(c, d.node.spares, d.address), nil
}

// Close ends the attempt.
func (d *Dial) Close() {
	if d.spare != nil {
		_ = d.spare.close() // its connection has ended in order
	}
}

// Connect is the dialer's side of the round.
func (d *Dial) Connect(talk link.Conversation) (*Link, error) {
	offer, err := talk.Hear()
	if err != nil {
		return nil, err
	}
	if len(offer) != 2*len(token{}) {
		return nil, wire.Violation("an offer of %d bytes", len(offer))
	}
	socket, err := d.node.connect(token(offer))
	if err != nil {
		return nil, err
	}
	c := &channel{id: token(offer[len(token{}):]), side: dialerSide, bell: newBell(socket)}
	c.segment, err = mem.NewSegment("ucp", segmentSize, true)
	if err == nil {
		err = sendWithFile(socket, c.id[:], c.segment.FD())
		c.segment.CloseFD()
	}
	if err == nil {
		err = talk.Say(nil)
	}
	if err != nil {
		return nil, errors.Join(err, c.close())
	}
	return newLink(c, d.node.spares, d.address), nil
}

func (n *Node) connect(name token) (socket int, err error) {
	for _, path := range n.paths(name) {
		socket, err = local.Connect(path)
		if err == nil {
			break
		}
	}
	if errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT) {
		return -1, ErrOtherNamespace
	}
	if err != nil {
		return -1, err
	}
	if err := n.config.admit(socket); err != nil {
		closeFD(socket)
		return -1, err
	}
	return socket, nil
}

// Accept is the listener's side of the round.
func (n *Node) Accept(hint []byte, talk link.Conversation) (*Link, error) {
	if len(hint) < len(token{}) || !bytes.Equal(hint[len(token{}):], host()) {
		return nil, ErrOtherHost
	}
	c := n.spares.take(func(s spare) bool {
		return s.side == listenerSide && subtle.ConstantTimeCompare(s.id[:], hint[:len(token{})]) == 1
	})
	if c != nil {
		c.reset()
		return newLink(c, n.spares, ""), nil
	}
	id := newToken()
	name, err := n.await(id)
	if err != nil {
		return nil, err
	}
	err = talk.Say(append(name[:], id[:]...))
	if err == nil {
		_, err = talk.Hear()
	}
	a, missing := n.claim(id)
	if missing != nil {
		if err == nil {
			err = missing
		}
		return nil, err
	}
	defer closeFD(a.segment)
	c = &channel{id: id, side: listenerSide, bell: newBell(a.socket)}
	if err == nil {
		c.segment, err = mem.MapPeer(a.segment, segmentSize, true)
	}
	if err != nil {
		return nil, errors.Join(err, c.close())
	}
	return newLink(c, n.spares, ""), nil
}

// await readies the node for a dialer with a token, and returns the name to connect to.
func (n *Node) await(id token) (name token, err error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.closed {
		return name, ucs.ErrClosed
	}
	if n.sockets == nil {
		n.name = newToken()
		for _, path := range n.paths(n.name) {
			socket, err := local.Listen(path)
			if err != nil {
				return name, errors.Join(err, n.stopListening())
			}
			n.sockets = append(n.sockets, socket)
		}
	}
	n.awaited[id] = nil
	return n.name, nil
}

// claim returns what came under a token. The dialer has sent it before it took its turn,
// so nothing needs to wait for the unix socket.
func (n *Node) claim(id token) (*arrival, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	defer delete(n.awaited, id)
	why := errNoShow
	identify := func(socket int) bool {
		settled, err := n.identify(socket)
		if err != nil {
			why = err
		}
		return settled
	}
	if n.awaited[id] == nil {
		n.silent = slices.DeleteFunc(n.silent, identify)
	}
	for _, listening := range n.sockets {
		for n.awaited[id] == nil {
			socket, _, err := unix.Accept4(listening, unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
			if err != nil {
				if !errors.Is(err, unix.EAGAIN) {
					why = os.NewSyscallError("accept", err)
				}
				break
			}
			if err := n.config.admit(socket); err != nil {
				closeFD(socket)
				why = err
			} else if !identify(socket) {
				n.silent = append(n.silent, socket)
			}
			// There cannot be more silent dialers than rounds.
			for len(n.silent) > len(n.awaited) {
				closeFD(n.silent[0])
				n.silent = n.silent[1:]
			}
		}
	}
	if n.awaited[id] == nil {
		return nil, why
	}
	return n.awaited[id], nil
}

// identify gives an accepted socket to the round that it is for, or closes it. It returns
// false if the socket has sent nothing yet.
func (n *Node) identify(socket int) (settled bool, err error) {
	var id token
	size, segment, errno := rawio.ReceiveFile(socket, id[:])
	if errno == unix.EAGAIN {
		return false, nil
	}
	claimed, awaited := n.awaited[id]
	awaited = awaited && claimed == nil && size == len(id)
	if awaited && segment >= 0 {
		n.awaited[id] = &arrival{socket, segment}
		return true, nil
	}
	closeFD(socket)
	if segment >= 0 {
		closeFD(segment)
	}
	if awaited {
		return true, errNoFile
	}
	return true, nil
}

func (n *Node) stopListening() (err error) {
	for _, socket := range append(n.sockets, n.silent...) {
		closeFD(socket)
	}
	if len(n.sockets) > 1 {
		err = os.Remove(n.paths(n.name)[1])
	}
	n.sockets, n.silent = nil, nil
	return err
}

// Close releases all but the links that are open.
func (n *Node) Close() error {
	n.spares.close()
	n.mu.Lock()
	defer n.mu.Unlock()
	n.closed = true
	return n.stopListening()
}
