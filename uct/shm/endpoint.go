//go:build linux

package shm

import (
	"encoding/binary"
	"errors"
	"sync/atomic"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// An endpoint is the dialer's side of a channel. Two endpoints that connect to
// each other have a channel each.
type endpoint struct {
	channel
	host     *driver.EndpointHost
	general  driver.CopyPath
	peerGone *uint64
	last     lastAccess
	id       uint64
	pid      int      // the peer's, in this namespace, or zero
	inbound  *channel // from the peer's endpoint
	ready    bool     // the welcome has come
	paired   bool     // with an endpoint, which will dial back
	called   bool     // it has
	wish     *wish
}

func (i *iface) NewEndpoint(host *driver.EndpointHost) (driver.Endpoint, error) {
	i.lastEndpoint++
	ep := &endpoint{host: host, general: host.General(), last: noAccess, id: i.lastEndpoint}
	ep.iface, ep.endpoint = i, ep
	i.endpoints[ep.id] = ep
	i.board.expect(ep.id)
	return ep, nil
}

func (ep *endpoint) Address() []byte { return binary.LittleEndian.AppendUint64(nil, ep.id) }

func (ep *endpoint) Connect(peer driver.Peer) error {
	i := ep.iface
	to, err := parseAddress(peer)
	if err != nil {
		return err
	}
	memory, err := mem.NewSegment("channel", segmentSize, true)
	if err != nil {
		return err
	}
	fd, owner, err := i.domain.config.dial(to)
	if err != nil {
		return errors.Join(err, memory.Close())
	}
	defer memory.CloseFD()
	conn := &connection{fd: fd, side: dialer, memory: memory, segment: memory.Bytes()}
	// Most endpoints never get a reply, so they start out parked.
	atomic.StoreUint64(conn.segment.word(dialer, parked), wantsFrames)
	if err := i.board.call(conn, note{From: i.address.name, Endpoint: to.endpoint}, memory.FD()); err != nil {
		conn.release()
		return err
	}
	ep.init(i, conn, to.name, ep.host)
	i.connecting = append(i.connecting, ep)
	ep.peer.endpoints[ep] = struct{}{}
	ep.peerGone = ep.theirs(gone)
	ep.paired = to.endpoint != 0
	ep.pid = int(owner.Pid)
	ep.host.UseFastPath((*fastPath)(ep))
	return nil
}

func (ep *endpoint) welcomed(e *event) {
	ep.meet(e)
	if p := ep.peer; p.ledger == nil {
		var err error
		p.ledgerMemory, err = mapForeign(e.fds[0], ledgerSize, false)
		if err != nil {
			ep.fail(err)
			return
		}
		p.ledger = p.ledgerMemory.Bytes()
		if !ep.iface.domain.config.NoCrossMemory {
			p.cross = newCrossMemory(ep.pid, e.note, p.ledger)
		}
	}
	ep.ready = true
}

// dismissed reports whether the peer has closed. Its goodbye will fail the endpoint,
// but from now on its memory must be left alone.
func (ep *endpoint) dismissed() bool { return atomic.LoadUint64(ep.peerGone) != 0 }

func (ep *endpoint) AmShort(id uct.AmID, header uint64, payload []byte) error {
	_, err := ep.AmBcopy(id, uct.AmHeaderSize+len(payload), func(dst []byte) int {
		binary.LittleEndian.PutUint64(dst, header)
		return uct.AmHeaderSize + mem.HandOver(dst[uct.AmHeaderSize:], payload)
	})
	return err
}

func (ep *endpoint) AmBcopy(id uct.AmID, size int, pack uct.Packer) (int, error) {
	if ep.link.Fenced() {
		return 0, ucs.ErrNoResource
	}
	return ep.send(uint8(id), size, pack)
}

func (ep *endpoint) AmZcopy(id uct.AmID, header []byte, iov []uct.IOV, comp *ucs.Completion) error {
	err := driver.CopyZcopy(ep, id, header, iov)
	if err == nil {
		ep.host.Finished(comp)
	}
	return err
}

func (ep *endpoint) Fence() {
	fullBarrier()
	ep.link.FenceAll()
	ep.last = noAccess
	_ = ep.posted(nil)
}

// Flush need not wait for messages to be read, since they outlive their sender. But
// the peer must have mapped the ring, and must not have closed with some unread.
func (ep *endpoint) Flush(scope uct.FlushScope, comp *ucs.Completion) error {
	ep.endBurst()
	fullBarrier()
	if (!ep.ready || ep.dismissed()) && !ep.tx.drained() {
		return ucs.ErrNoResource // until the welcome, or the failure
	}
	return ep.link.Flush(scope, comp)
}

// Probe has nothing to add: the kernel reports the end of a peer.
func (*endpoint) Probe() {}

func (ep *endpoint) Close(reason error) error {
	delete(ep.iface.endpoints, ep.id)
	ep.iface.board.revoke(ep.id, ep.called)
	if ep.connection != nil {
		delete(ep.peer.endpoints, ep)
		ep.close(farewellFor(reason))
	}
	if ep.inbound != nil {
		ep.inbound.close(farewellFor(reason))
	}
	if ep.link != nil {
		ep.link.Abort(reason)
	}
	return nil
}
