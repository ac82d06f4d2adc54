package udproto

import (
	"fmt"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// An endpoint is the driver of a uct.Endpoint: one stream of a session.
type endpoint struct {
	stream
	iface   *iface
	host    *driver.EndpointHost
	partner uint64   // the peer's endpoint, or zero if connected to its interface
	caller  *session // of a partner that has connected first
	index   int      // in session.endpoints
	flushes fifo.Queue[*ucs.Completion]
	refused bool // a reply has failed the endpoint, so later ones mean nothing
}

func (i *iface) NewEndpoint(host *driver.EndpointHost) (driver.Endpoint, error) {
	// A session that exists already would hide from Connect that the port has changed.
	if backend, ok := i.domain.backend.(OnPort); ok {
		if _, err := backend.Port().Current(); err != nil {
			return nil, err
		}
	}
	i.lastID++
	e := &endpoint{stream: stream{subject: i.lastID, kind: recordRequest}, iface: i, host: host}
	i.endpoints[e.subject] = e
	return e, nil
}

func (e *endpoint) Address() []byte { return le.AppendUint64(nil, e.subject) }

func (e *endpoint) Connect(peer driver.Peer) error {
	if n := len(peer.Endpoint); n != 0 && n != 8 {
		return fmt.Errorf("%w: a UD endpoint's address cannot have %d bytes", ucs.ErrInvalid, n)
	}
	address, err := parseAddress(peer.Interface)
	if err != nil {
		return err
	}
	s, opened, err := e.iface.sessionWith(&address)
	if err != nil {
		return err
	}
	e.session, e.index, e.caller, e.partner = s, len(s.endpoints), nil, 0
	s.endpoints = append(s.endpoints, e)
	if opened {
		s.sendHello(address.qpn, 0, flagAnswer)
	}
	if len(peer.Endpoint) > 0 {
		e.partner = le.Uint64(peer.Endpoint)
		s.notify(recordOpened, e.subject, e.partner)
	}
	e.iface.ring()
	return nil
}

func (e *endpoint) fenced() bool { return e.access != nil && e.access.Fenced() }

func (e *endpoint) AmShort(id uct.AmID, header uint64, payload []byte) error {
	if e.fenced() {
		return ucs.ErrNoResource
	}
	s, size := e.session, uct.AmHeaderSize+len(payload)
	switch p := s.iface.pool.spare; {
	case s.sentSubject != e.subject:
	case s.unhindered() && p != nil && size <= s.maxRecord():
		putShort(p.buf[bodyAt:], header, payload)
		if s.sendAlone(p, recordKind(id), size) {
			return nil
		}
	case s.iface.holds > 0 && s.ready && s.fits(size): // the end of the hold sends it
		putShort(s.open.append(recordKind(id), size)[recordHeaderSize:], header, payload)
		return nil
	}
	d, ok := s.begin(e.subject, size)
	if !ok {
		return ucs.ErrNoResource
	}
	putShort(d.body, header, payload)
	s.commit(d, recordKind(id), size)
	return nil
}

func putShort(body []byte, header uint64, payload []byte) {
	le.PutUint64(body, header)
	if len(payload) > 0 {
		copy(body[uct.AmHeaderSize:], payload)
	}
}

func (e *endpoint) AmBcopy(id uct.AmID, size int, pack uct.Packer) (int, error) {
	if e.fenced() {
		return 0, ucs.ErrNoResource
	}
	return e.pack(recordKind(id), nil, size, pack)
}

// AmZcopy copies. A message is at most one packet, and holding its buffers
// until the ack would cost their owner more than the copy does.
func (e *endpoint) AmZcopy(id uct.AmID, header []byte, iov []uct.IOV, comp *ucs.Completion) error {
	err := driver.CopyZcopy(e, id, header, iov)
	if err == nil {
		e.host.Finished(comp)
	}
	return err
}

func (e *endpoint) BeginBatch() { e.iface.holds++ }
func (e *endpoint) EndBatch()   { e.iface.release() }

func (e *endpoint) Flush(scope uct.FlushScope, comp *ucs.Completion) error {
	s := e.session
	switch {
	case e.access != nil && !e.access.Idle():
		// An ack would not say whether the target has allowed the accesses.
		e.access.Cover()
		return e.access.Flush(scope, comp)
	case s.queue.length == 0:
		e.host.Finished(comp)
	default:
		comp.Begin()
		e.flushes.Push(comp)
		s.flushes.Push(flush{s.acked + uint32(s.queue.length), e})
		s.hurry()
	}
	return nil
}

// endFlush leaves the callback to the host, behind those of earlier operations.
func (e *endpoint) endFlush() {
	if e.flushes.Len() > 0 { // else Close has ended it
		comp := e.flushes.Pop()
		e.host.Finished(comp)
		comp.End(nil)
	}
}

func (e *endpoint) Probe() {
	s := e.session
	s.startCheck()
	s.sendHello(s.peer.qpn, s.remote, flagAnswer)
	e.iface.ring()
}

func (e *endpoint) Close(reason error) error {
	delete(e.iface.endpoints, e.subject)
	s := e.session
	if s == nil {
		if e.caller != nil {
			e.caller.notify(recordClosed, e.subject, e.partner)
		}
		return nil
	}
	last := len(s.endpoints) - 1
	s.endpoints[e.index], s.endpoints[last].index = s.endpoints[last], e.index
	s.endpoints[last] = nil
	s.endpoints = s.endpoints[:last]
	if e.partner != 0 || e.access != nil {
		s.notify(recordClosed, e.subject, e.partner)
	}
	if e.access != nil {
		e.access.Abort(reason)
	}
	for e.flushes.Len() > 0 {
		e.flushes.Pop().End(reason)
	}
	return nil
}
