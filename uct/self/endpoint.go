package self

import (
	"encoding/binary"
	"slices"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// An endpoint finishes each operation inside its call, so it has nothing to
// fence, flush or cancel. Once the peer has closed it has no resources, until Progress
// has delivered the peer's last messages and failed it.
type endpoint struct {
	host  *driver.EndpointHost
	iface *iface
	port  *port

	peer   *port
	target *iface
}

func (ep *endpoint) Address() []byte { return ep.port.address() }

func (ep *endpoint) Connect(peer driver.Peer) (err error) {
	ep.peer, err = findPort(peer, ep)
	if err == nil {
		ep.target = ep.peer.iface
	}
	return err
}

func (ep *endpoint) AmShort(id uct.AmID, header uint64, payload []byte) error {
	_, err := ep.AmBcopy(id, uct.AmHeaderSize+len(payload), func(dst []byte) int {
		binary.LittleEndian.PutUint64(dst, header)
		return uct.AmHeaderSize + copy(dst[uct.AmHeaderSize:], payload)
	})
	return err
}

func (ep *endpoint) AmBcopy(id uct.AmID, size int, pack uct.Packer) (int, error) {
	if ep.peer.closed.Load() {
		return 0, ucs.ErrNoResource
	}
	return ep.target.post(ep.iface, id, size, pack)
}

func (ep *endpoint) AmZcopy(id uct.AmID, header []byte, iov []uct.IOV, comp *ucs.Completion) error {
	return ep.finished(comp, driver.CopyZcopy(ep, id, header, iov))
}

func (ep *endpoint) finished(comp *ucs.Completion, err error) error {
	if err == nil {
		ep.host.Finished(comp)
	}
	return err
}

func (ep *endpoint) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	if ep.peer.closed.Load() {
		return ucs.ErrNoResource
	}
	return ep.target.table.Write(softrma.KeyOf(key), offset, data)
}

func (ep *endpoint) PutBcopy(size int, pack uct.Packer, key *uct.RemoteKey, offset uint64) (int, error) {
	ep.iface.scratch = slices.Grow(ep.iface.scratch, size)
	n, err := driver.Pack(pack, ep.iface.scratch[:size])
	if err != nil {
		return 0, err
	}
	return n, ep.PutShort(ep.iface.scratch[:n], key, offset)
}

func (ep *endpoint) PutZcopy(iov []uct.IOV, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	return ep.finished(comp, ep.copyEach(iov, key, offset, ep.target.table.Write))
}

func (ep *endpoint) GetBcopy(dst []byte, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	return ep.GetZcopy([]uct.IOV{{Buf: dst}}, key, offset, comp)
}

func (ep *endpoint) GetZcopy(iov []uct.IOV, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	return ep.finished(comp, ep.copyEach(iov, key, offset, ep.target.table.Read))
}

func (ep *endpoint) copyEach(iov []uct.IOV, key *uct.RemoteKey, offset uint64, move func(softrma.Key, uint64, []byte) error) error {
	if ep.peer.closed.Load() {
		return ucs.ErrNoResource
	}
	for _, v := range iov {
		if err := move(softrma.KeyOf(key), offset, v.Buf); err != nil {
			return err
		}
		offset += uint64(len(v.Buf))
	}
	return nil
}

func (ep *endpoint) Atomic(a uct.Atomic, key *uct.RemoteKey, offset uint64, result []byte, comp *ucs.Completion) error {
	if ep.peer.closed.Load() {
		return ucs.ErrNoResource
	}
	return ep.finished(comp, ep.target.table.Atomic(softrma.KeyOf(key), offset, a, result))
}

func (*endpoint) Fence() {}
func (*endpoint) Probe() {}

func (ep *endpoint) Flush(_ uct.FlushScope, comp *ucs.Completion) error {
	return ep.finished(comp, nil)
}

func (ep *endpoint) Close(error) error {
	if ep.peer != nil {
		ep.peer.hangUp(ep)
	}
	ep.port.close()
	return nil
}
