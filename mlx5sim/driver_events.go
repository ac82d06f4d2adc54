package mlx5sim

import (
	"encoding/binary"
	"os"
	"slices"

	"github.com/gouct/gouct/devx"
)

// channel is an event channel: a pipe, and the cookies for which it had no room.
type channel struct {
	owner   *driver
	reader  *os.File // the caller's
	writer  pipeWriter
	backlog fifo[uint64]
}

type subscription struct {
	kind    eventType
	channel *channel
	cookie  uint64
}

func (d *driver) EQN(int) (eqn uint32, err error) {
	err = d.step("EQN", func() error {
		eqn = d.host.eq.num
		return nil
	})
	return eqn, err
}

func (d *driver) OpenEvents() (reader *os.File, err error) {
	err = d.step("OpenEvents", func() (err error) {
		d.host.reapChannels()
		c := &channel{owner: d}
		if c.reader, c.writer, err = openPipe(); err == nil {
			reader, d.host.channels = c.reader, append(d.host.channels, c)
		}
		return err
	})
	return reader, err
}

func (d *driver) Subscribe(reader *os.File, h devx.Handle, kind devx.EventType, cookie uint64) error {
	return d.step("Subscribe", func() error {
		i := slices.IndexFunc(d.host.channels, func(c *channel) bool { return c.reader == reader && c.owner == d })
		if i < 0 || kind > 0xff {
			return invalid("not an event channel of this context, or no event %#x", kind)
		}
		var on *object // nil stands for the device
		if h != devx.NoHandle {
			kept, err := d.lookup(h)
			if err != nil {
				return err
			}
			on = kept.object
		}
		all := d.host.subscriptions
		all[on] = append(all[on], subscription{eventType(kind), d.host.channels[i], cookie})
		return nil
	})
}

func (p *process) raise(e event) {
	for _, s := range p.subscriptions[e.object] {
		if s.kind == e.kind {
			*s.channel.backlog.push() = s.cookie
			s.channel.flush()
		}
	}
}

// serve resolves page faults, and delivers events for which there was no room.
func (p *process) serve() (worked bool) {
	worked = p.serveFaults()
	for _, c := range p.channels {
		worked = c.flush() || worked
	}
	return worked
}

func (c *channel) flush() (worked bool) {
	for ; c.backlog.len() > 0; c.backlog.drop(1) {
		var b [8]byte
		binary.NativeEndian.PutUint64(b[:], *c.backlog.at(0))
		if full := c.writer.write(b); full {
			break
		}
		worked = true
	}
	return worked
}

// reapChannels frees the channels whose files have been closed.
func (p *process) reapChannels() {
	p.dropChannels(func(c *channel) bool {
		raw, err := c.reader.SyscallConn()
		return err != nil || raw.Control(func(uintptr) {}) != nil
	})
}

func (p *process) closeChannels(owner *driver) {
	p.dropChannels(func(c *channel) bool { return c.owner == owner })
}

func (p *process) dropChannels(drop func(*channel) bool) {
	p.channels = slices.DeleteFunc(p.channels, func(c *channel) bool {
		dropped := drop(c)
		if dropped {
			c.writer.close()
			p.subscriptions[nil] = slices.DeleteFunc(p.subscriptions[nil], func(s subscription) bool { return s.channel == c })
		}
		return dropped
	})
}
