package ucttest

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"syscall"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/uct"
)

// A Node is one side of a test: a domain with one interface, and what has
// arrived there.
type Node struct {
	// T takes the node's assertions, in whichever process it is.
	T         require.TestingT
	Domain    *uct.Domain
	Worker    *uct.Worker
	Interface *uct.Interface
	// Endpoints are those that the rig made, in order.
	Endpoints []*uct.Endpoint
	// Failures has the error of each call to their OnFailure.
	Failures []error

	inbox    []message
	streams  streamLog
	memories []*memory
	mapped   [][]byte
	kept     []uct.Kept
	paused   bool
	stop     func() // ends progress in the background
}

type message struct {
	ID   uct.AmID
	Data []byte
}

// Every id goes to the inbox, but for these.
const (
	streamID uct.AmID = 20 + iota
	discardID
)

func newNode(t require.TestingT, open func() (*uct.Domain, error), config uct.InterfaceConfig) *Node {
	n := &Node{T: t}
	var err error
	n.Domain, err = open()
	require.NoError(t, err)
	n.Worker, err = uct.NewWorker()
	require.NoError(t, err)
	n.Interface, err = n.Domain.OpenInterface(n.Worker, config)
	require.NoError(t, err)
	for id := range uct.AmID(uct.NumAmIDs) {
		n.handle(id, n.logger(id))
	}
	n.handle(streamID, n.streams.receive)
	n.handle(discardID, func(uct.Message) {})
	return n
}

func (n *Node) handle(id uct.AmID, handler uct.Handler) {
	require.NoError(n.T, n.Interface.SetHandler(id, handler))
}

func (n *Node) logger(id uct.AmID) uct.Handler {
	return func(m uct.Message) { n.inbox = append(n.inbox, message{id, bytes.Clone(m.Data)}) }
}

func (n *Node) endpointConfig() uct.EndpointConfig {
	return uct.EndpointConfig{OnFailure: func(_ *uct.Endpoint, err error) { n.Failures = append(n.Failures, err) }}
}

func (n *Node) newEndpoint() *uct.Endpoint {
	ep, err := n.Interface.NewEndpoint(n.endpointConfig())
	require.NoError(n.T, err)
	n.Endpoints = append(n.Endpoints, ep)
	return ep
}

// background makes progress on another goroutine until foreground. It sleeps
// without spinning first, so that a lost wake-up shows.
func (n *Node) background() {
	if n.paused || n.stop != nil {
		return
	}
	var stopping atomic.Bool
	done := make(chan struct{})
	n.stop = func() {
		stopping.Store(true)
		n.Worker.Wake()
		<-done
	}
	go func() {
		defer close(done)
		// Progress comes first, or a quick run of calls could starve the node.
		for {
			idle := n.Worker.Progress() == 0
			if stopping.Load() || idle && n.Worker.Wait(context.Background()) != nil {
				return
			}
		}
	}()
}

func (n *Node) foreground() {
	if n.stop != nil {
		n.stop()
		n.stop = nil
	}
}

func (n *Node) close() error {
	n.foreground()
	n.paused = true
	err := errors.Join(n.Worker.Close(), n.Domain.Close())
	for _, b := range n.mapped {
		err = errors.Join(err, syscall.Munmap(b))
	}
	n.mapped = nil
	return err
}
