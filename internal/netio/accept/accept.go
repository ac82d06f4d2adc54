// Package accept runs the loops of listeners, and bounds what strangers can make them hold.
package accept

import (
	"container/list"
	"context"
	"errors"
	"fmt"
	"iter"
	"net"
	"sync"
	"time"

	"github.com/gouct/gouct/ucs"
)

const (
	// MaxStrangers bounds the handshakes under way. More wait in the kernel's backlog.
	MaxStrangers = 4096
	// SilenceAllowed is how long a connection may say nothing while others wait for its place.
	SilenceAllowed = time.Second
	// Pause is the wait for a place, and after a failed accept, as for lack of descriptors.
	Pause = 10 * time.Millisecond
)

// errCrowdedOut ends the context of a silent connection whose place is needed.
var errCrowdedOut = fmt.Errorf("a silent handshake was %w to make room for others", ucs.ErrCanceled)

// Loop calls serve on a goroutine of its own for each connection, until l is closed or ctx
// ends. It returns once they all have, so serve heeds its context.
//
// serve calls heard once the peer has said something sensible. Until then, and never after,
// its context may be ended to make room. A failed accept is passed to failed, unless that
// is nil, and tried again unless the listener is closed.
func Loop(ctx context.Context, l net.Listener, serve func(ctx context.Context, conn net.Conn, heard func()), failed func(error)) {
	var (
		serving sync.WaitGroup
		room    lobby
	)
	defer serving.Wait()
	for conn := range connections(ctx, l, room.pause, failed) {
		handshake, cancel := context.WithCancelCause(ctx)
		place := room.enter(cancel)
		serving.Go(func() {
			defer cancel(nil)
			defer room.leave(place)
			serve(handshake, conn, func() { room.spare(place) })
		})
		for room.isFull() && ctx.Err() == nil {
			room.pause()
		}
	}
}

// connections yields what l accepts, until it is closed or ctx ends. A failed accept is passed
// to failed, unless that is nil, and tried again after pause.
func connections(ctx context.Context, l net.Listener, pause func(), failed func(error)) iter.Seq[net.Conn] {
	return func(yield func(net.Conn) bool) {
		for ctx.Err() == nil {
			conn, err := l.Accept()
			if err == nil {
				if !yield(conn) {
					return
				}
				continue
			}
			if failed != nil && ctx.Err() == nil {
				failed(err)
			}
			if errors.Is(err, net.ErrClosed) {
				return
			}
			pause()
		}
	}
}

// A lobby holds the handshakes under way.
type lobby struct {
	mu     sync.Mutex
	count  int
	silent list.List // of stranger, oldest first
}

type stranger struct {
	since time.Time
	evict context.CancelCauseFunc
}

func (l *lobby) isFull() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.count == MaxStrangers
}

func (l *lobby) enter(evict context.CancelCauseFunc) *list.Element {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.count++
	return l.silent.PushBack(stranger{time.Now(), evict})
}

func (l *lobby) spare(place *list.Element) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.silent.Remove(place)
}

func (l *lobby) leave(place *list.Element) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.silent.Remove(place)
	l.count--
}

// pause waits for room, and makes some at the cost of those who have long been silent.
func (l *lobby) pause() {
	l.mu.Lock()
	for first := l.silent.Front(); first != nil && time.Since(first.Value.(stranger).since) > SilenceAllowed; first = l.silent.Front() {
		l.silent.Remove(first).(stranger).evict(errCrowdedOut)
	}
	l.mu.Unlock()
	time.Sleep(Pause)
}
