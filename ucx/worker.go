package ucx

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"maps"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/gouct/gouct/internal/netio/accept"
	"github.com/gouct/gouct/tagmatch"
	"github.com/gouct/gouct/ucx/internal/wire"
)

// A Worker is this program's counterpart of a UCX worker. It owns an address, connections
// and registered memory, and receives the tagged messages of all its peers. It serves
// those peers in the background, so there is no progress call.
type Worker struct {
	config  Config
	uuid    uint64
	host    wire.Host
	ips     []netip.Addr // that its address offers
	cards   []*card
	watcher *watcher
	regions regionTable

	ctx     context.Context // ends when Close has finished with the peers
	stop    context.CancelFunc
	running sync.WaitGroup
	closing sync.Once

	sockets    accept.Limit
	messages   atomic.Uint64        // numbers the fragmented messages that we send
	unexpected atomic.Int64         // bytes of tagged messages that wait for a receive
	latest     atomic.Pointer[link] // brought the last tagged message
	receivers  atomic.Int32         // goroutines asleep in Recv
	stalled    [stalls]stalledLinks

	mu        sync.Mutex
	closed    bool
	ports     map[netip.Addr]*port
	conns     map[uint64]*Conn    // by our id
	laneKeys  map[uint64]*Conn    // clients and servers that are connecting
	pairs     map[pairing]*Conn   // made by worker address
	sequences map[uint64]uint16   // the next Connect to each worker
	requests  map[uint64]*request // that await a peer's answer, by our id
	arriving  map[uint64]*message // in fragments, by the sender's number
	matcher   tagmatch.Matcher[*receive, *message]
}

// NewWorker makes a worker. It opens no port until it needs one.
func NewWorker(config Config) (*Worker, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	w := &Worker{
		config: config, uuid: newUUID(),
		ports: map[netip.Addr]*port{},
		conns: map[uint64]*Conn{}, laneKeys: map[uint64]*Conn{}, pairs: map[pairing]*Conn{},
		sequences: map[uint64]uint16{}, requests: map[uint64]*request{}, arriving: map[uint64]*message{},
	}
	w.sockets.Max = config.MaxSockets
	w.messages.Store(secret()) // a receiver keeps all senders' numbers in one table
	if w.host, err = thisHost(); err != nil {
		return nil, err
	}
	if w.ips, err = interfaceIPs(config.Interfaces); err != nil {
		return nil, err
	}
	if w.cards, err = openCards(&config); err != nil {
		return nil, err
	}
	if w.watcher, err = newWatcher(); err != nil {
		return nil, errors.Join(err, closeCards(w.cards))
	}
	w.ctx, w.stop = context.WithCancel(context.Background())
	return w, nil
}

// secret returns a number that no peer can guess. It is never 0, which means none.
func secret() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // it cannot fail
	return max(binary.LittleEndian.Uint64(b[:]), 1)
}

// Address returns what a peer passes to ucp_ep_create to reach the worker. The
// first call opens a TCP port on each of Config.Interfaces.
func (w *Worker) Address() ([]byte, error) {
	devices, err := w.tcpDevices()
	if err != nil {
		return nil, err
	}
	for _, c := range w.cards {
		devices = append(devices, c.device(c.port.Address, rcTransports...))
	}
	return wire.Address{UUID: w.uuid, Devices: devices}.Append(nil, wire.WithUUID), nil
}

// spawn runs f on a goroutine that Close waits for, unless the worker is closed.
func (w *Worker) spawn(f func()) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.closed {
		w.running.Go(f)
	}
	return !w.closed
}

// Close closes every connection as Conn.Close does, and then the worker's
// listeners, ports and memory. It does not wait for handlers.
func (w *Worker) Close() (err error) {
	w.closing.Do(func() {
		w.mu.Lock()
		w.closed = true
		conns := slices.Collect(maps.Values(w.conns))
		w.mu.Unlock()

		errs := make([]error, len(conns))
		var closers sync.WaitGroup
		for i, c := range conns {
			closers.Go(func() { errs[i] = c.Close() })
		}
		closers.Wait()

		w.stop()
		w.running.Wait()
		err = errors.Join(errors.Join(errs...), w.watcher.close(), w.regions.close(), closeCards(w.cards))
	})
	return err
}
