package mlx5sim

// cq is a completion queue.
type cq struct {
	object
	adapter       *Adapter
	eq            *eq
	uar           uint32
	ring          region
	logSize       uint8
	entrySize     uint64
	ignoreOverrun bool

	consumer, armRecord word
	produced            uint32
	afterSolicited      uint32 // produced, as of the last solicited entry
	overrun             bool
	backlog             fifo[delayedCQE]

	armed, solicitedOnly bool
	armSequence          uint32 // of the current or last arming
	notified             bool   // an event answered that arming
}

type delayedCQE struct {
	entry cqe
	due   uint64
}

const (
	cqCounterMask = 1<<24 - 1
	// armTaken replaces an arm record that the model has read. Software only
	// ever writes that record, and zero is a valid request.
	armTaken = 0xffffffff
)

func (c *cq) release() { c.adapter.watchedCQs = remove(c.adapter.watchedCQs, c) }

// post delivers an entry, now or after a delay, and always in order.
func (c *cq) post(e *cqe) {
	if !e.isError() && !c.adapter.faults.RetireOnly { // an error has its syndrome there
		e.setTimestamp(uint64(c.adapter.fabric.now()))
	}
	if due := c.adapter.due(); due > 0 || c.backlog.len() > 0 {
		*c.backlog.push() = delayedCQE{*e, due}
		return
	}
	c.write(e)
}

// drain delivers the delayed entries.
func (c *cq) drain() {
	for ; c.backlog.len() > 0; c.backlog.drop(1) {
		c.write(&c.backlog.at(0).entry)
	}
}

func (c *cq) serve() (worked bool) {
	for ; c.backlog.len() > 0 && c.adapter.fabric.isDue(c.backlog.at(0).due); c.backlog.drop(1) {
		c.write(&c.backlog.at(0).entry)
		worked = true
	}
	if c.armRecord.p != nil && c.armRecord.load() != armTaken {
		c.arm(c.armRecord.swap(armTaken))
		worked = true
	}
	return worked
}

func (c *cq) write(e *cqe) {
	if !c.hasRoom() {
		return
	}
	if c.produced>>c.logSize&1 != 0 {
		e.setFlag(cqeOwner)
	}
	entry := e.body()
	if e.has(cqeScattered64) {
		entry = e[:]
	}
	end := (uint64(c.produced&(1<<c.logSize-1)) + 1) * c.entrySize
	c.ring.publish(end-uint64(len(entry)), entry)
	c.produced++
	c.count(e)

	solicited := e.has(cqeSolicited) || e.isError()
	if solicited {
		c.afterSolicited = c.produced
	}
	if c.armed && (solicited || !c.solicitedOnly) {
		c.notify()
	}
}

// resize ends the old ring with an entry that says so, and goes on in the new one.
// Software moves the entries that it has yet to read.
func (c *cq) resize(ring region, logSize uint8) {
	var e cqe
	e.setHeader(cqeResized, 0, 0, 0)
	c.write(&e)
	c.ring, c.logSize = ring, logSize
}

func (c *cq) count(e *cqe) {
	stats := &c.adapter.stats
	stats.Completions++
	if e.isError() {
		stats.ErrorCompletions++
	}
	if e.has(cqeScattered32 | cqeScattered64) {
		stats.ScatteredToCQE++
	}
}

func (c *cq) hasRoom() bool {
	if c.overrun || c.ignoreOverrun {
		return !c.overrun
	}
	consumed := c.consumer.load()
	if (c.produced-consumed)&cqCounterMask >= 1<<c.logSize {
		c.overrun = true
		c.adapter.violate("CQ %#x of %d entries overran: the device is at %#x and the doorbell record at %#x",
			c.num, 1<<c.logSize, c.produced&cqCounterMask, consumed&cqCounterMask)
		c.adapter.host.raise(event{kind: eventCQError, object: &c.object})
	}
	return !c.overrun
}

// arm takes a request for an event: a sequence number, whether only solicited
// entries count, and software's position.
func (c *cq) arm(request uint32) {
	sequence := request >> 28 & 3
	if c.notified && sequence == c.armSequence {
		return // software has yet to see the event that answered this one
	}
	solicitedOnly := request>>24&1 != 0
	c.solicitedOnly = solicitedOnly && (c.solicitedOnly || !c.armed)
	c.armed, c.armSequence, c.notified = true, sequence, false

	unread := (c.produced - request) & cqCounterMask
	if unread > 0 && (!c.solicitedOnly || c.produced-c.afterSolicited < unread) {
		c.notify()
	}
}

func (c *cq) notify() {
	c.armed, c.notified = false, true
	c.adapter.stats.CompletionEvents++
	c.adapter.host.raise(event{kind: eventCompletion, object: &c.object, queue: c.eq})
}
