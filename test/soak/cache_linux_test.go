package soak

import (
	"errors"
	"time"

	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
)

// In a cache lane each end publishes one block after another, and evicts each while
// the other end's transfers read it, or write the same bytes to it again.

// A block's tag says its size and its bytes. Most blocks stay until the other end's
// first transfer has sent its notification, and the others race with its Open.
func (s stamp) awaitsNotification() bool { return s.number()%4 != 3 }

func (c *conn) startCache(s slot, lane int) {
	owning := s.fork()
	c.spawn(func() error { return c.publish(owning, lane) })
	c.spawn(func() error { return c.fetch(s, lane) })
}

// publish ends with an empty block.
func (c *conn) publish(s slot, lane int) (err error) {
	var evicted []byte
	for number := uint64(0); err == nil && c.goesOn(s); number++ {
		previous := evicted
		evicted, err = c.publishBlock(s, lane, c.tag(lane, number, sizeUpTo(s.random, c.Slot)))
		c.check(stillPoisoned(previous), "a block was written after its eviction")
	}
	if err != nil {
		return err
	}
	return c.Send(c.ctx, c.anyOf(lane), nil)
}

// publishBlock returns the evicted block, poisoned, if it was a Go slice.
func (c *conn) publishBlock(s slot, lane int, block stamp) (ours []byte, err error) {
	var memory *ucp.Memory
	if oneIn(s.random, 2) {
		memory, err = ucp.Allocate(block.length(), ucp.RemoteAll)
	} else {
		ours = make([]byte, block.length())
		memory, err = ucp.Register(ours, ucp.RemoteAll)
	}
	if err != nil {
		return nil, err
	}
	copy(memory.Bytes(), block.payload())
	defer func() {
		c.check(memory.Close(), "evicting a block")
		c.check(difference(block.payload()[:len(ours)], ours), "a block that the peer has written")
		poison(ours)
	}()
	descriptor, err := memory.Descriptor()
	if err == nil {
		err = c.SendSync(c.ctx, uint64(block), descriptor)
	}
	if err == nil && block.awaitsNotification() {
		var got ucp.Received
		got, err = c.Recv(c.ctx, c.anyOf(notifyTopic+lane), topicMask, nil)
		if err == nil && stamp(got.Tag).number() != block.number() {
			c.fault("the notification of block %d came in place of %d's", stamp(got.Tag).number(), block.number())
		}
	}
	life := time.Duration(sizeUpTo(s.random, 2000)) * time.Microsecond
	if guest.Inside() {
		life += time.Second // each eviction costs the peer a queue pair, which is slow to make there
	}
	time.Sleep(life)
	return ours, err
}

func (c *conn) fetch(s slot, lane int) error {
	for {
		tag, descriptor, err := c.RecvNew(c.ctx, c.anyOf(lane), topicMask, 4096)
		if err != nil || stamp(tag).length() == 0 {
			return err
		}
		if err := c.useBlock(s, lane, stamp(tag), descriptor); err != nil {
			return err
		}
		c.evicted.Add(1)
	}
}

// useBlock transfers a block until it has been evicted.
func (c *conn) useBlock(s slot, lane int, block stamp, descriptor []byte) error {
	var notification *ucp.Notification
	if block.awaitsNotification() {
		notification = &ucp.Notification{Tag: uint64(c.tag(notifyTopic+lane, block.number(), 0))}
	}
	remote, err := c.Open(c.ctx, descriptor)
	if err == nil {
		defer func() { c.check(remote.Close(), "closing a Remote") }()
	}
	for err == nil {
		time.Sleep(c.rest(s))
		var canceled bool
		canceled, err = c.transferBlock(s, block, remote, notification)
		switch {
		case canceled:
			c.canceled.Add(1)
			err = nil
		case err == nil:
			notification = nil
		}
	}
	if errors.Is(err, ucs.ErrRemoteAccess) && notification == nil {
		return nil
	}
	return err
}

// transferBlock checks each span that has succeeded, whatever became of the others.
func (c *conn) transferBlock(s slot, block stamp, remote *ucp.Remote, notification *ucp.Notification) (canceled bool, err error) {
	put, want := oneIn(s.random, 3), block.payload()
	buf := c.lend(s, 0, len(want))
	if put {
		buf = s.source(want)
	}
	defer poison(buf)
	spans := s.cut(buf, 0)
	config := transferConfig(remote, put, spans)
	config.Notification = notification
	t, err := c.StartTransfer(config)
	if err != nil {
		return false, err
	}
	canceled, err = c.await(s, t)
	for i, span := range spans {
		if t.Result(i) == nil {
			c.count(len(span.buf))
			c.check(difference(want[span.offset:][:len(span.buf)], span.buf), "a span of a block")
		}
	}
	return canceled, err
}
