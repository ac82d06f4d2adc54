package tcp

import (
	"encoding/binary"
	"fmt"
	"net"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// endpoint is the driver.Endpoint. Its Link does the remote access.
type endpoint struct {
	*softrma.Link
	stream    *stream
	pairing   *pairing
	attached  net.Conn // until Connect
	connected bool
}

func (i *iface) NewEndpoint(host *driver.EndpointHost) (driver.Endpoint, error) {
	s := i.newStream(host, newOutbox(&i.buffers))
	i.lastEndpoint++
	return &endpoint{Link: s.link, stream: s, pairing: i.board.newPairing(i.lastEndpoint, s)}, nil
}

func (e *endpoint) Address() []byte {
	return binary.LittleEndian.AppendUint64(nil, e.pairing.mine.from.endpoint)
}

func (e *endpoint) Connect(peer driver.Peer) error {
	to, routes, err := e.stream.iface.resolve(peer)
	if err != nil {
		return err
	}
	if to == e.pairing.mine.from {
		to.endpoint = 0 // a socket needs two ends
	}
	switch {
	case e.attached != nil:
		err = e.connectAttached(to)
	case len(routes) == 0 && len(e.stream.iface.board.listeners) == 0:
		err = fmt.Errorf("%w: neither side listens where the other can dial, and there was no Attach", ucs.ErrUnreachable)
	default:
		e.pairing.connect(to, routes)
	}
	e.connected = err == nil
	return err
}

func (e *endpoint) AmShort(id uct.AmID, header uint64, payload []byte) error {
	if e.Fenced() {
		return ucs.ErrNoResource
	}
	var b [uct.AmHeaderSize]byte
	binary.LittleEndian.PutUint64(b[:], header)
	e.Cover()
	return e.stream.send(frameType(id), b[:], payload)
}

func (e *endpoint) AmBcopy(id uct.AmID, size int, pack uct.Packer) (int, error) {
	if e.Fenced() {
		return 0, ucs.ErrNoResource
	}
	e.Cover()
	return e.stream.sendPacked(frameType(id), nil, size, pack)
}

func (e *endpoint) AmZcopy(id uct.AmID, header []byte, iov []uct.IOV, comp *ucs.Completion) (err error) {
	if e.Fenced() {
		return ucs.ErrNoResource
	}
	e.Cover()
	if uct.TotalLen(iov) < directBytes {
		err = driver.CopyZcopy(e, id, header, iov)
	} else if fault := mem.Guard(func() { err = e.stream.sendParts(frameType(id), header, iov) }); fault != nil {
		err = driver.LocalFault(fault)
	}
	if err == nil {
		e.stream.host.Finished(comp)
	}
	return err
}

func (e *endpoint) PutZcopy(iov []uct.IOV, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	err := e.Link.PutZcopy(iov, key, offset, comp)
	if e.Busy() {
		e.stream.attend()
	}
	return err
}

func (e *endpoint) Flush(scope uct.FlushScope, comp *ucs.Completion) error {
	s, before := e.stream, e.stream.sent
	err := e.Link.Flush(scope, comp)
	if s.sent != before {
		s.flushed = before
	}
	s.push()
	return err
}

func (e *endpoint) BeginBatch() { e.stream.batching = true }

func (e *endpoint) EndBatch() {
	e.stream.batching = false
	e.stream.push()
}

func (e *endpoint) Probe() { e.stream.out.probe() }

func (e *endpoint) Close(reason error) error {
	e.pairing.abandon()
	if e.attached != nil {
		_ = e.attached.Close() // it carried nothing of ours
	}
	return e.stream.close(reason)
}
