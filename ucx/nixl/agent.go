// Package nixl implements an agent of NIXL, the data transfer library that vLLM and
// Dynamo use. It works with unmodified NIXL agents that use the UCX back end, and needs
// no cgo.
//
// An [Agent] registers memory, and publishes metadata that describes that memory and how
// to connect. Once an agent has loaded another's metadata, it can read and write that
// agent's memory and send it notifications. Everything is safe for concurrent use.
// docs/ucx.md has an example.
package nixl

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx"
)

// Config holds an Agent's settings. The zero value suits NIXL's defaults.
type Config struct {
	// UCX configures the agent's worker. The agent sets its PeerErrorMode, EagerLimit
	// and Handlers.
	UCX ucx.Config
	// NoErrorHandling is for peers whose ucx_error_handling_mode is "none".
	NoErrorHandling bool
}

// An Agent is a named participant in NIXL's transfers.
type Agent struct {
	name          string
	config        Config
	worker        *ucx.Worker
	notifications chan Notification
	ctx           context.Context
	stop          context.CancelFunc
	running       sync.WaitGroup

	mu       sync.Mutex
	memories []*ucx.Memory
	peers    map[string]*Peer
	known    int           // bytes of peers' metadata
	loaded   chan struct{} // closed, and replaced, when metadata is loaded
}

// A Notification is a message from another agent.
type Notification struct {
	From    string // the name that the sender gives
	Message []byte
}

const (
	notificationID = 0
	// MaxNotification is the longest message of a notification.
	MaxNotification = 1 << 20
	maxName         = 4 << 10
)

// NewAgent makes an agent. Its name must be unique among the agents that it meets.
func NewAgent(name string, config Config) (*Agent, error) {
	if name == "" || len(name) > maxName {
		return nil, fmt.Errorf("%w: an agent's name has 1 to %d bytes", ucs.ErrInvalid, maxName)
	}
	a := &Agent{name: name, config: config, notifications: make(chan Notification), peers: map[string]*Peer{}, loaded: make(chan struct{})}
	config.UCX.PeerErrorMode = !config.NoErrorHandling
	config.UCX.EagerLimit = 2 * MaxNotification // NIXL takes no rendezvous
	config.UCX.Handlers = map[uint16]ucx.Handler{notificationID: a.onNotification}
	var err error
	if a.worker, err = ucx.NewWorker(config.UCX); err != nil {
		return nil, err
	}
	a.ctx, a.stop = context.WithCancel(context.Background())
	return a, nil
}

// Name returns the agent's name.
func (a *Agent) Name() string { return a.name }

// Register adds buf to the agent's metadata, so that peers which load it afterwards can
// access buf with the given permissions. Peers see its first byte at Memory.Address,
// which is a random number and not its real address.
func (a *Agent) Register(buf []byte, access ucx.Access) (*ucx.Memory, error) {
	return a.publish(a.worker.Register(buf, access))
}

// Allocate is Register for new memory, as in ucx.Worker.Allocate.
func (a *Agent) Allocate(size int, access ucx.Access) (*ucx.Memory, error) {
	return a.publish(a.worker.Allocate(size, access))
}

// RegisterGPU is Register for a buffer on a GPU, as in ucx.Worker.RegisterGPU. Peers see it
// as VRAM, with the GPU's index as its device.
func (a *Agent) RegisterGPU(buf ucx.GPUBuffer, access ucx.Access) (*ucx.Memory, error) {
	return a.publish(a.worker.RegisterGPU(buf, access))
}

func (a *Agent) publish(m *ucx.Memory, err error) (*ucx.Memory, error) {
	if err != nil {
		return nil, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.memories) == cap(a.memories) {
		a.forgetClosed()
		a.memories = slices.Grow(a.memories, len(a.memories))
	}
	a.memories = append(a.memories, m)
	return m, nil
}

func (a *Agent) forgetClosed() {
	a.memories = slices.DeleteFunc(a.memories, func(m *ucx.Memory) bool {
		_, onGPU := m.GPU()
		return m.Bytes() == nil && !onGPU
	})
}

// Metadata returns what a NIXL agent passes to add_remote_agent or loadRemoteMD. It
// opens all the memory that is registered now to whoever has it.
func (a *Agent) Metadata() ([]byte, error) {
	address, err := a.worker.Address()
	if err != nil {
		return nil, err
	}
	md := metadata{name: a.name, address: address}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.forgetClosed()
	for _, m := range a.memories {
		r := Region{Address: m.Address(), Len: m.Len()}
		if index, onGPU := m.GPU(); onGPU {
			r.Kind, r.Device = VRAM, uint64(index)
		}
		md.regions = append(md.regions, region{r, m.Key()})
	}
	return md.bytes(), nil
}

func (a *Agent) onNotification(_ *ucx.Conn, _, data []byte) {
	n, err := parseNotification(data)
	if err != nil {
		a.warn("nixl: dropped a notification", "error", err)
		return
	}
	select {
	case a.notifications <- n:
	case <-a.ctx.Done():
	}
}

func (a *Agent) warn(message string, args ...any) {
	if logger := a.config.UCX.Logger; logger != nil {
		logger.Warn(message, args...)
	}
}

// NextNotification waits for a notification. Those from one peer arrive in order. The
// program must keep receiving them, because a peer is blocked once its notifications fill
// ucx.Config.Window.
func (a *Agent) NextNotification(ctx context.Context) (Notification, error) {
	select {
	case n := <-a.notifications:
		return n, nil
	case <-ctx.Done():
		return Notification{}, ctx.Err()
	case <-a.ctx.Done():
		return Notification{}, ucx.ErrClosed
	}
}

// Close closes the agent's connections, listeners and memory.
func (a *Agent) Close() error {
	a.mu.Lock()
	a.stop()
	a.mu.Unlock()
	a.running.Wait()
	return a.worker.Close()
}
