package ucp

import "context"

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
	dropped uint64
	serving bool
	serve   func() // serveActive, bound once
	idle    chan struct{}
}

func (c *Conn) startServing() {
	if q := &c.active; !q.serving {
		q.serving, c.shard.spawned = true, true
		go q.serve()
	}
}

func (c *Conn) serveActive() {
	s, q := c.shard, &c.active
	s.lock()
	defer s.unlock()
	for m, ok := c.ep.NextActive(); ok; m, ok = c.ep.NextActive() {
		if handler := c.node.config.Handlers[m.ID]; handler != nil {
			c.handle(handler, m.Data)
		} else {
			q.dropped++
		}
		m.Release()
	}
	if q.serving = false; q.idle != nil {
		close(q.idle)
		q.idle = nil
	}
}

func (c *Conn) handle(handler Handler, data []byte) {
	c.shard.unlock()
	defer c.shard.lock()
	handler(c, data)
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
