package accept

import (
	"context"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

// A Limit bounds the open sockets of any number of listeners. It is for servers that keep a
// goroutine for as long as a socket lasts, where Loop bounds only handshakes.
type Limit struct {
	Max  int
	open atomic.Int64
}

// Serve serves each socket on a goroutine of running's, until ctx ends, and then closes
// the listener. A socket is closed when serve returns, or at once if it is past the
// limit. failed is told why.
func (limit *Limit) Serve(ctx context.Context, l net.Listener, running *sync.WaitGroup, serve func(net.Conn) error, failed func(peer net.Addr, err error)) {
	context.AfterFunc(ctx, func() { _ = l.Close() })
	for socket := range connections(ctx, l, func() { time.Sleep(Pause) }, nil) {
		admitted := limit.open.Add(1) <= int64(limit.Max)
		running.Go(func() {
			defer limit.open.Add(-1)
			var err error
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
