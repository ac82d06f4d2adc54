package ucp

import (
	"sync/atomic"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/uct"
)

// Access is what peers that are given a Memory's key may do to it.
type Access = uct.Access

// The kinds of access.
const (
	RemoteRead   = uct.RemoteRead
	RemoteWrite  = uct.RemoteWrite
	RemoteAtomic = uct.RemoteAtomic
	RemoteAll    = uct.RemoteAll
	// ReadOnly, alone or with RemoteRead, lets RDMA register memory that cannot be
	// written, such as a file that is mapped for reading.
	ReadOnly = uct.ReadOnly
)

// Memory is memory that moves without a copy, and that peers can be given access
// to. It serves all connections of the Listener, Dialer or Mesh that it came
// from: pass any slice of it to any call. It lasts until its own Close.
type Memory struct {
	node   *node
	memory *core.Memory
	shared atomic.Bool
	closed atomic.Bool
}

// An allocator gives a node's memory calls to the types that embed it.
type allocator struct{ node *node }

// Allocate returns size zeroed bytes of the fastest kind of memory. It is outside
// the Go heap: touching it after Close crashes the program.
//
// If RemoteRead is its only remote access, a peer that is sent a long message from the
// memory fetches it itself, and so gets the key to read all of the memory.
func (a *allocator) Allocate(size int, access Access) (*Memory, error) {
	return a.adopt(func(w *core.Worker) (*core.Memory, error) { return w.Allocate(size, access) })
}

// Register is Allocate for memory that the caller has, such as a Go slice.
func (a *allocator) Register(buf []byte, access Access) (*Memory, error) {
	return a.adopt(func(w *core.Worker) (*core.Memory, error) { return w.Register(buf, access) })
}

func (a *allocator) adopt(create func(*core.Worker) (*core.Memory, error)) (*Memory, error) {
	n := a.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.users == 0 {
		return nil, ErrClosed
	}
	n.lockShards()
	defer n.unlockShards()
	memory, err := create(n.home.worker)
	if err != nil {
		return nil, err
	}
	n.users++
	return &Memory{node: n, memory: memory}, nil
}

// Bytes returns the memory, or nil after Close.
func (m *Memory) Bytes() []byte {
	if m.closed.Load() {
		return nil
	}
	return m.memory.Bytes()
}

// Close revokes the memory's keys, and frees it if it came from Allocate. It
// returns ucs.ErrBusy while a call needs it. Closing twice does nothing.
//
// A peer that then uses a key breaks its connection, as on any RDMA device: have
// peers finish with the memory first.
func (m *Memory) Close() error {
	if freed, err := m.free(); !freed {
		return err
	}
	if m.shared.Load() {
		m.node.services.Add(-1)
	}
	return m.node.release()
}

// free reports whether this call was the one that closed the memory.
func (m *Memory) free() (bool, error) {
	n := m.node
	n.mu.Lock()
	defer n.mu.Unlock()
	if m.closed.Load() {
		return false, nil
	}
	n.lockShards()
	for _, s := range n.shards {
		defer s.unlock() // it may have a peer to tell
	}
	err := m.memory.Close()
	m.closed.Store(err == nil)
	return err == nil, err
}
