// Package accept runs a listener whose connections begin with a handshake.
package accept

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"
)

const (
	// MaxStrangers bounds the connections that have yet to say who they are. More wait
	// in the kernel's backlog, so that none is evicted for a newer one.
	MaxStrangers = 1024
	// Pause is the wait after a failed accept, as for lack of descriptors.
	Pause = 10 * time.Millisecond
)

// Loop calls serve on a goroutine of its own for each connection, until l is closed.
// It returns once they all have, so the caller also ends ctx, and serve heeds that.
//
// A connection is a stranger until serve calls known or returns. A failed accept is
// passed to failed, unless that is nil, and tried again.
func Loop(ctx context.Context, l net.Listener, serve func(conn net.Conn, known func()), failed func(error)) {
	var serving sync.WaitGroup
	defer serving.Wait()
	strangers := make(chan struct{}, MaxStrangers)
	for {
		select {
		case strangers <- struct{}{}:
		case <-ctx.Done():
			return
		}
		known := sync.OnceFunc(func() { <-strangers })
		conn, err := l.Accept()
		if err == nil {
			serving.Go(func() {
				defer known()
				serve(conn, known)
			})
			continue
		}
		if errors.Is(err, net.ErrClosed) {
			return
		}
		known()
		if failed != nil {
			failed(err)
		}
		time.Sleep(Pause)
	}
}
