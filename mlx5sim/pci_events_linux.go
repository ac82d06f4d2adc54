package mlx5sim

// eqe is an entry of an event queue.
type eqe [eqeSize]byte

const (
	eqeData   = 32
	eqeNumber = eqeData + 24 // of a CQ, a QP or a shared queue
)

// queueFor returns the event queue that asked for a type of event, or nil.
func (c *card) queueFor(kind eventType) *eq {
	for _, q := range c.adapter.eqs.slots {
		if q != nil && q.wanted>>kind&1 != 0 {
			return q
		}
	}
	return nil
}

func (c *card) raise(ev event) {
	const overrun = 1
	var e eqe
	if ev.kind == eventCQError {
		be.PutUint32(e[eqeData:], ev.object.num)
		e[eqeData+11] = overrun
	} else {
		be.PutUint32(e[eqeNumber:], ev.object.num)
	}
	q := ev.queue
	if q == nil {
		q = c.queueFor(ev.kind)
	}
	if q != nil {
		c.post(q, ev.kind, &e)
	}
}

func (c *card) requestPages(f pageFault) bool {
	const memoryScheme, lastOfFault = 2, 0x80
	q := c.queueFor(eventPageFault)
	if q == nil {
		return false
	}
	e := eqe{3: memoryScheme, eqeData: lastOfFault}
	be.PutUint32(e[eqeData+8:], f.token)
	be.PutUint32(e[eqeData+12:], uint32(f.pages)<<logPageSize)
	be.PutUint32(e[eqeData+16:], f.key.num<<8|uint32(f.key.variant))
	be.PutUint64(e[eqeData+20:], f.addr)
	c.post(q, eventPageFault, &e)
	return true
}

func (c *card) post(q *eq, kind eventType, e *eqe) {
	if (q.produced-q.consumed)&cqCounterMask >= 1<<q.logSize {
		c.adapter.violate("EQ %#x of %d entries overran", q.num, 1<<q.logSize)
		return
	}
	e[1], e[eqeSize-1] = byte(kind), byte(q.produced>>q.logSize&1)
	q.ring.publish(uint64(q.produced&(1<<q.logSize-1))*eqeSize, e[:])
	q.produced++
	c.interrupt(q)
}

// interrupt signals a queue's vector once for each arming.
func (c *card) interrupt(q *eq) {
	if q.armed && (q.produced-q.consumed)&cqCounterMask != 0 {
		q.armed = false
		c.Interrupt(q.vector)
	}
}
