// Package accept runs a TCP listener's loop, with a limit on open sockets.
package accept

import (
	"context"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A Limit bounds the open sockets of any number of listeners.
type Limit struct {
	Max  int
	open atomic.Int64
}

// pause follows an error such as a shortage of descriptors.
const pause = 50 * time.Millisecond

// All serves each socket on a goroutine of running's, until ctx ends, and then closes
// the listener. A socket is closed when serve returns, or at once if it is past the
// limit. failed is told why.
func All(ctx context.Context, listener net.Listener, running *sync.WaitGroup, limit *Limit, serve func(net.Conn) error, failed func(peer net.Addr, err error)) {
	context.AfterFunc(ctx, func() { _ = listener.Close() })
	for {
		socket, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		} else if err != nil {
			time.Sleep(pause)
			continue
		}
		admitted := limit.open.Add(1) <= int64(limit.Max)
		running.Go(func() {
			defer limit.open.Add(-1)
			if admitted {
				err = serve(socket)
			} else {
				err = fmt.Errorf("%d sockets are open, which is the limit", limit.Max)
			}
			if err != nil && ctx.Err() == nil {
				failed(socket.RemoteAddr(), err)
			}
			_ = socket.Close()
		})
	}
}
