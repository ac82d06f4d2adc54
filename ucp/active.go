package ucp

import (
	"context"
	"sync/atomic"

	"github.com/gouct/gouct/ucp/core"
)

// A Handler is given an active message. data is valid until it returns. The
// handlers of one connection run one at a time, in order, and may block and call
// any method but Wait; meanwhile, later messages wait.
type Handler func(c *Conn, data []byte)

// SendActive sends buf to the handler of id in the peer's Config.Handlers. It
// returns when buf may be reused.
func (c *Conn) SendActive(ctx context.Context, id uint16, buf []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	w := c.begin()
	return c.finish(ctx, w, c.ep.SendActive(id, buf, &w.Request))
}

// An activeQueue runs handlers outside the lock, on a goroutine that lasts while
// messages keep coming.
type activeQueue struct {
	closed  atomic.Bool // no further handler may start
	dropped uint64
	serving bool
	arrived bool    // since the last batch
	waiter  *waiter // with which the goroutine looks for more
	serve   func()  // serveActive, bound once
	idle    chan struct{}
}

func (c *Conn) startServing() {
	q := &c.active
	if q.arrived = true; !q.serving {
		q.serving, c.shard.spawned = true, true
		go q.serve()
	}
}

// A batch of short messages shares one taking of the lock.
const (
	batchMessages = 32
	batchBytes    = 32 << 10
)

func (c *Conn) serveActive() {
	s, q := c.shard, &c.active
	var room [batchMessages]core.Active
	s.lock()
	for {
		batch := room[:c.ep.TakeActive(room[:], batchBytes)]
		if q.arrived = false; len(batch) == 0 {
			if c.linger() {
				continue
			}
			break
		}
		s.unlock()
		dropped := c.handle(batch)
		s.lock()
		q.dropped += dropped
		for i := range batch {
			batch[i].Release()
		}
	}
	if q.serving = false; q.idle != nil {
		close(q.idle)
		q.idle = nil
	}
	s.unlock()
}

// linger polls for a while, and reports whether another message came. The handler of
// a busy connection thus runs on the goroutine that finds its message.
func (c *Conn) linger() bool {
	s, q := c.shard, &c.active
	if q.waiter == nil {
		q.waiter = &waiter{habit: spinThenLeave, wants: func() bool { return !q.arrived && c.ep.Err() == nil }}
	}
	s.unload(0)
	if s.keeper.waits++; s.readied == 0 {
		s.stand(q.waiter)
	}
	return q.arrived
}

func (c *Conn) handle(batch []core.Active) (dropped uint64) {
	var handler Handler
	for i := 0; i < len(batch) && !c.active.closed.Load(); i++ {
		m := &batch[i]
		if i == 0 || m.ID != batch[i-1].ID {
			handler = c.node.config.Handlers[m.ID]
		}
		if handler != nil {
			handler(c, m.Data)
		} else {
			dropped++
		}
	}
	return dropped
}

// whenIdle returns a channel that is closed once no handler runs.
func (q *activeQueue) whenIdle() <-chan struct{} {
	idle := q.idle
	if idle == nil {
		idle = make(chan struct{})
	}
	if q.serving {
		q.idle = idle
	} else {
		close(idle)
	}
	return idle
}
