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
	host    *driver.EndpointHost
	last    lastAccess
	id      uint64
	pid     int      // the peer's, in this namespace, or zero
	inbound *channel // from the peer's endpoint
	ready   bool     // the welcome has come
	paired  bool     // with an endpoint, which will dial back
	wish    *wish
}

func (i *iface) NewEndpoint(host *driver.EndpointHost) (driver.Endpoint, error) {
	i.lastEndpoint++
	ep := &endpoint{host: host, last: noAccess, id: i.lastEndpoint}
	ep.iface, ep.endpoint = i, ep
	i.endpoints[ep.id] = ep
	return ep, nil
}

func (ep *endpoint) Address() []byte { return binary.LittleEndian.AppendUint64(nil, ep.id) }

func (ep *endpoint) Connect(peer driver.Peer) error {
	i := ep.iface
	to, err := parseAddress(peer)
	if err != nil {
		return err
	}
	memory, err := newSharedMemfd("channel", segmentSize, true)
	if err != nil {
		return err
	}
	fd, owner, err := i.domain.config.dial(to)
	if err != nil {
		return errors.Join(err, memory.Close())
	}
	defer closeFDs(memory.fd)
	conn := &connection{fd: fd, side: dialer, segment: memory.bytes}
	// Most endpoints never get a reply, so they start out parked.
	atomic.StoreUint64(conn.segment.word(dialer, parked), wantsFrames)
	if err := i.board.call(conn, note{From: i.address.name, Endpoint: to.endpoint}, memory.fd); err != nil {
		conn.release()
		return err
	}
	ep.init(i, conn, to.name, ep.host)
	i.dialing, i.eager = ep, eagerPolls
	ep.paired = to.endpoint != 0
	ep.pid = int(owner.Pid)
	ep.host.UseFastPath((*fastPath)(ep))
	return nil
}

func (ep *endpoint) welcomed(e event) {
	p, err := ep.peer, ep.meet(e)
	if err == nil && p.ledger == nil {
		p.ledger, err = mapForeign(e.fds[2], ledgerSize, false)
		if err == nil && !ep.iface.domain.config.NoCrossMemory {
			p.cross = newCrossMemory(ep.pid, e.note, p.ledger)
		}
	}
	if ep.ready = err == nil; err != nil {
		ep.fail(err)
	}
}

func (ep *endpoint) AmShort(id uct.AmID, header uint64, payload []byte) error {
	_, err := ep.AmBcopy(id, uct.AmHeaderSize+len(payload), func(dst []byte) int {
		binary.LittleEndian.PutUint64(dst, header)
		return uct.AmHeaderSize + mem.Copy(dst[uct.AmHeaderSize:], payload)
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
	_, err := ep.AmBcopy(id, len(header)+uct.TotalLen(iov), func(dst []byte) int {
		n := copy(dst, header)
		return n + gather(dst[n:], iov)
	})
	if err == nil {
		ep.host.Finished(comp)
	}
	return err
}

func gather(dst []byte, iov []uct.IOV) (n int) {
	for i := range iov {
		n += mem.Copy(dst[n:], iov[i].Buf)
	}
	return n
}

func (ep *endpoint) Fence() {
	fullBarrier()
	ep.link.FenceAll()
	ep.last = noAccess
	_ = ep.posted(nil)
}

// Flush has only the link to wait for: a message in the ring outlives its sender.
func (ep *endpoint) Flush(scope uct.FlushScope, comp *ucs.Completion) error {
	fullBarrier()
	return ep.link.Flush(scope, comp)
}

// Probe has nothing to add: the kernel reports the end of a peer.
func (*endpoint) Probe() {}

func (ep *endpoint) Close(reason error) error {
	delete(ep.iface.endpoints, ep.id)
	if ep.connection != nil {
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
