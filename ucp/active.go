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
	defer c.end(w)
	return c.await(ctx, w, c.ep.SendActive(id, buf, &w.Request))
}

// An activeQueue takes active messages out of the lock, one at a time, to a
// goroutine that lasts while they keep coming.
type activeQueue struct {
	handler Handler // of the message in data, or nil
	data    []byte
	dropped uint64
	serving bool
	serve   func() // serveActive, bound once
	idle    chan struct{}
}

// maxIdleData is the largest buffer that a quiet connection keeps.
const maxIdleData = 8 << 10

func (c *Conn) takeActive(id uint16, data []byte) bool {
	q := &c.active
	if q.handler != nil {
		return false
	}
	if q.handler = c.node.config.Handlers[id]; q.handler == nil {
		q.dropped++
		return true
	}
	if len(data) > cap(q.data) && len(data) <= cap(c.node.activeData) {
		q.data, c.node.activeData = c.node.activeData, nil
	}
	q.data = append(q.data[:0], data...)
	if !q.serving {
		q.serving, c.node.spawned = true, true
		go q.serve()
	}
	return true
}

func (c *Conn) serveActive() {
	n, q := c.node, &c.active
	for q.handler(c, q.data); ; q.handler(c, q.data) {
		n.lock()
		q.handler = nil
		if c.ep.ResumeActive(); q.handler == nil {
			break
		}
		n.unlock()
	}
	if cap(q.data) > maxIdleData {
		q.data, n.activeData = nil, q.data
	}
	if q.serving = false; q.idle != nil {
		close(q.idle)
		q.idle = nil
	}
	n.unlock()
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
