package pmi

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"

	"github.com/gouct/gouct/internal/netio/deadline"
	"github.com/gouct/gouct/ucs"
)

// A wire carries one request and its reply at a time. A call that its context
// cuts short leaves its remains for the next to clear.
type wire struct {
	conn   net.Conn
	unsent []byte
	unread []byte
	owed   bool // a reply is on its way
}

func (w *wire) exchange(ctx context.Context, d *dialect, fields []string) (message, error) {
	if w.owed {
		if _, err := w.receive(ctx, d); err != nil {
			return nil, err
		}
	}
	w.unsent, w.owed = d.format(fields), true
	return w.receive(ctx, d)
}

// receive sends what is unsent, and reads a message.
func (w *wire) receive(ctx context.Context, d *dialect) (message, error) {
	defer deadline.OnCancel(ctx, w.conn.SetDeadline)()
	if len(w.unsent) > 0 {
		n, err := w.conn.Write(w.unsent)
		w.unsent = w.unsent[n:]
		if err != nil {
			return nil, explain(ctx, err)
		}
	}
	for {
		reply, used, err := d.parse(w.unread)
		if err != nil {
			return nil, err
		}
		if reply != nil {
			w.unread, w.owed = slices.Delete(w.unread, 0, used), false
			return reply, nil
		}
		w.unread = slices.Grow(w.unread, 2048)
		n, err := w.conn.Read(w.unread[len(w.unread):cap(w.unread)])
		w.unread = w.unread[:len(w.unread)+n]
		if err != nil {
			return nil, explain(ctx, err)
		}
	}
}

func explain(ctx context.Context, err error) error {
	if errors.Is(err, os.ErrDeadlineExceeded) && ctx.Err() != nil {
		return ctx.Err()
	}
	return fmt.Errorf("%w: the launcher is gone: %w", ucs.ErrPeerFailed, err)
}
