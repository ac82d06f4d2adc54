package self

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

const (
	inboxSize  = 256 << 10
	maxMessage = 32 << 10
	// In an inbox each message follows a word of length<<8 | id.
	frameSize = 4
	// peerTimeout is nominal: a peer that closes tells its callers at once.
	peerTimeout = time.Millisecond
)

var errPeerClosed = fmt.Errorf("%w: it was closed", ucs.ErrPeerFailed)

type iface struct {
	host      *driver.InterfaceHost
	table     *softrma.Table
	port      *port
	keepalive bool

	taken, unread []byte // the inbox that Progress last took, and the rest of it
	scratch       []byte // for the packers of puts

	news atomic.Bool // Progress has something to do

	mu      sync.Mutex
	inbox   []byte
	blocked []*iface    // senders that found the inbox full
	orphans []*endpoint // of this interface, whose peers have closed
}

func (i *iface) Attributes() uct.Attributes {
	attr := uct.Attributes{
		Am:                 uct.Limits{MaxShort: maxMessage, MaxBcopy: maxMessage, MaxZcopy: maxMessage, MaxIOV: softrma.MaxIOV},
		Put:                uct.Limits{MaxShort: math.MaxInt, MaxBcopy: maxMessage, MaxZcopy: math.MaxInt, MaxIOV: softrma.MaxIOV},
		Get:                uct.Limits{MaxBcopy: math.MaxInt, MaxZcopy: math.MaxInt, MaxIOV: softrma.MaxIOV},
		MaxAmHeader:        maxMessage,
		Atomic32:           uct.AllAtomics,
		Atomic64:           uct.AllAtomics,
		CPUAtomics:         true,
		ConnectToInterface: true,
	}
	if i.keepalive {
		attr.PeerTimeout = peerTimeout
	}
	return attr
}

func (i *iface) Address() []byte { return i.port.address() }

func (i *iface) Reachable(peer driver.Peer) error {
	_, err := findPort(peer, nil)
	return err
}

func (i *iface) NewEndpoint(host *driver.EndpointHost) (driver.Endpoint, error) {
	return &endpoint{host: host, iface: i, port: openPort(i)}, nil
}

// post adds to the inbox what pack writes to size bytes. Any goroutine may call it.
func (i *iface) post(from *iface, id uct.AmID, size int, pack uct.Packer) (int, error) {
	i.mu.Lock()
	defer i.mu.Unlock()
	start := len(i.inbox) + frameSize
	if start+size > inboxSize {
		if !slices.Contains(i.blocked, from) {
			i.blocked = append(i.blocked, from)
		}
		return 0, ucs.ErrNoResource
	}
	i.inbox = slices.Grow(i.inbox, frameSize+size)
	n, err := driver.Pack(pack, i.inbox[start:start+size])
	if err != nil {
		return 0, err
	}
	i.inbox = binary.LittleEndian.AppendUint32(i.inbox, uint32(n)<<8|uint32(id))[:start+n]
	i.signal()
	return n, nil
}

// notify tells the interface that the peer of its endpoint has closed.
func (i *iface) notify(orphan *endpoint) {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.orphans = append(i.orphans, orphan)
	i.signal()
}

func (i *iface) signal() {
	if !i.news.Load() && !i.news.Swap(true) {
		i.host.Wake()
	}
}

func (i *iface) Progress() int {
	if len(i.unread) > 0 { // a handler panicked
		return i.deliver()
	}
	if !i.news.Load() {
		return 0
	}
	i.take()
	return 1 + i.deliver()
}

// take empties the inbox, so that handlers run without the lock. The failures
// that it reports take effect after them, so a peer's last messages come first.
func (i *iface) take() {
	i.mu.Lock()
	defer i.mu.Unlock()
	i.news.Store(false)
	i.taken, i.inbox = i.inbox, i.taken[:0]
	i.unread = i.taken
	for _, sender := range i.blocked {
		sender.signal()
	}
	for _, ep := range i.orphans {
		ep.host.Fail(errPeerClosed)
	}
	clear(i.blocked)
	i.blocked, i.orphans = i.blocked[:0], nil
}

func (i *iface) deliver() (n int) {
	for ; len(i.unread) > 0; n++ {
		frame := binary.LittleEndian.Uint32(i.unread)
		end := frameSize + frame>>8
		data := i.unread[frameSize:end:end]
		i.unread = i.unread[end:]
		i.host.Deliver(uct.AmID(frame), data)
	}
	return n
}

func (i *iface) Arm() bool { return len(i.unread) == 0 && !i.news.Load() }

func (i *iface) Close() error {
	i.port.close()
	return nil
}
