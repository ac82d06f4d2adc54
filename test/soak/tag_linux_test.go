package soak

import (
	"encoding/binary"
	"errors"
	"io"
	"time"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A tagReceiver keeps a few receives in the device's list, so that some tagged
// messages match there and others are unexpected.
type tagReceiver struct {
	*pollingAPI
	region   *uct.Region
	receives [8]uct.TagReceive
	posted   [8]bool
	timer    *uct.Timer
	stopped  bool
}

const maxTagReceive = 64 << 10

func newTagReceiver(p *pollingAPI) *tagReceiver {
	t, iface := &tagReceiver{pollingAPI: p}, p.node.Interface
	var err error
	t.region, err = p.node.Domain.Allocate(len(t.receives)*maxTagReceive, 0)
	p.check(errors.Join(err,
		iface.SetTagHandlers(uct.TagHandlers{Eager: t.unexpectedEager, Rendezvous: t.unexpectedRendezvous}),
		iface.SetHandler(fetchedID, t.fetched),
	), "setting up tags")
	poison(t.region.Bytes())
	t.timer = p.node.Worker.NewTimer(t.tick)
	t.tick()
	return t
}

// tick refills the list, and cancels one receive.
func (t *tagReceiver) tick() {
	for i, posted := range t.posted {
		if !posted {
			t.postReceive(i)
		}
	}
	t.node.Interface.CancelTagReceive(&t.receives[t.random.IntN(len(t.receives))], false)
	t.timer.Reset(2 * time.Millisecond)
}

func (t *tagReceiver) postReceive(i int) {
	buf := t.region.Bytes()[i*maxTagReceive:][:pick(t.random, 100, t.attr.Tag.MaxBcopy, maxTagReceive)]
	t.check(stillPoisoned(buf), "a tagged receive's buffer was written after it was handed back")
	t.receives[i] = uct.TagReceive{
		Tag: t.random.Uint64(), Mask: t.random.Uint64N(2), Buf: buf, Region: t.region,
		Consumed: func(r *uct.TagReceive) {
			if (r.Result.Tag^r.Tag)&r.Mask != 0 {
				t.fault("the tag %#x matched %#x under the mask %#x", r.Result.Tag, r.Tag, r.Mask)
			}
			t.arrived(stamp(r.Result.Tag))
		},
		Done: func(*uct.TagReceive) { t.done(i) },
	}
	err := t.node.Interface.PostTagReceive(&t.receives[i])
	t.posted[i] = err == nil
	if !errors.Is(err, uct.ErrTagListFull) {
		t.check(err, "posting a tagged receive")
	}
}

func (t *tagReceiver) done(i int) {
	if !t.posted[i] {
		t.fault("a tagged receive ended twice")
	}
	t.posted[i] = false
	buf, result := t.receives[i].Buf, t.receives[i].Result
	switch s := stamp(result.Tag); {
	case result.Rendezvous != nil:
		t.rendezvous(result.TagEnvelope, result.Rendezvous)
	case result.Err == nil || errors.Is(result.Err, io.ErrShortBuffer):
		t.checkData(result.TagEnvelope, result.Length, buf[:min(result.Length, len(buf))])
		if (result.Err != nil) != (s.length() > len(buf)) {
			t.fault("%v of %d bytes ended a receive of %d with: %v", s, s.length(), len(buf), result.Err)
		}
	case !errors.Is(result.Err, ucs.ErrCanceled) && !errors.Is(result.Err, ucs.ErrPeerFailed) && !errors.Is(result.Err, ucs.ErrRemoteAccess):
		t.check(result.Err, "a tagged receive")
	}
	poison(buf)
	if !t.stopped && !oneIn(t.random, 8) {
		t.postReceive(i)
	}
}

// checkData checks the start of a message of the given length.
func (t *tagReceiver) checkData(envelope uct.TagEnvelope, length int, start []byte) {
	s := stamp(envelope.Tag)
	if length != s.length() || envelope.Imm != 0 && envelope.Imm != immediate(s) {
		t.fault("%v came with %d bytes of %d, and the immediate %#x", s, length, s.length(), envelope.Imm)
		return
	}
	t.check(difference(s.payload()[:len(start)], start), s)
}

func (t *tagReceiver) unexpectedEager(envelope uct.TagEnvelope, m uct.Message) {
	t.arrived(stamp(envelope.Tag))
	t.checkData(envelope, len(m.Data), m.Data)
}

func (t *tagReceiver) unexpectedRendezvous(envelope uct.TagEnvelope, r *uct.Rendezvous) {
	t.arrived(stamp(envelope.Tag))
	t.rendezvous(envelope, r)
}

func (t *tagReceiver) endpointOf(s stamp) *endpoint {
	if e := t.end(s.connection()); e != nil && e.carrier != nil {
		return e.carrier.(*endpoint)
	}
	return nil
}

// rendezvous does in software what the device did not: it reads the start of the
// data, and tells the sender.
func (t *tagReceiver) rendezvous(envelope uct.TagEnvelope, r *uct.Rendezvous) {
	if r.Length == 0 {
		t.checkData(envelope, len(r.Header), r.Header)
		return
	}
	s := stamp(envelope.Tag)
	t.check(difference(s.bytes(), r.Header), s)
	p, key, length := t.endpointOf(s), r.Key, r.Length
	if p == nil || envelope.From == nil {
		return
	}
	if envelope.From != p.ep {
		t.fault("%v came from another connection's endpoint", s)
	}
	p.spawn(slot{}, func(l *lane) error {
		buf := make([]byte, min(length, t.attr.Get.MaxBcopy))
		if err := l.do(len(buf), func(c *ucs.Completion) error { return p.ep.GetBcopy(buf, &key, 0, c) }); err != nil {
			return err
		}
		t.checkData(envelope, length, buf)
		return l.post(0, func() error { return p.ep.AmShort(fetchedID, uint64(s), nil) })
	})
}

func (t *tagReceiver) fetched(m uct.Message) {
	s := stamp(binary.LittleEndian.Uint64(m.Data))
	if p := t.endpointOf(s); p != nil {
		if id, ok := p.offers[s]; ok {
			p.ep.CancelRendezvous(id)
		}
	}
}

func (t *tagReceiver) stop() {
	if t != nil {
		t.stopped = true
		t.timer.Stop()
	}
}

// close follows the closing of the interface.
func (t *tagReceiver) close() error {
	if t == nil {
		return nil
	}
	if t.posted != [len(t.posted)]bool{} {
		t.fault("tagged receives outlived their interface: %v", t.posted)
	}
	return errors.Join(stillPoisoned(t.region.Bytes()), t.region.Close())
}
