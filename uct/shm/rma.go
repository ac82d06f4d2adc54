//go:build linux

package shm

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// locate returns key's region if it is mapped here, and nil if the operation must
// go another way. The first use of a region that can be mapped asks the peer's
// switchboard for it, and meanwhile there is no resource.
func (ep *endpoint) locate(key *uct.RemoteKey) (*mapping, error) {
	if !ep.ready || ep.link.Fenced() || ep.dismissed() {
		return nil, ucs.ErrNoResource
	}
	p, slot, digest := ep.peer, driver.KeyOf(key).Binding.Key, driver.KeyOf(key).Binding.Digest
	if m := p.recentFor(key); m.serves(key) {
		return m, nil
	}
	if !packedOf(key).mappable() || !p.ledger.vouchesFor(key) {
		return nil, nil
	}
	if m := p.mappings[digest]; m != nil {
		if m.bytes == nil {
			return nil, nil
		}
		p.recent[slot%recentMappings] = m
		return m, nil
	}
	if ep.wish == nil {
		ep.wish = &wish{mapping{digest: digest, entry: p.ledger.entry(slot)}, key.Len(), writable(key.Access())}
		ep.connection.asking.Store(true)
		if sendNote(ep.connection.fd, note{Kind: noteRequest, Key: *packedOf(key)}) != nil {
			ep.wish = nil
			return nil, nil
		}
	}
	return nil, ucs.ErrNoResource
}

// answered takes the peer's answer to the endpoint's wish.
func (ep *endpoint) answered(fds []int) {
	if ep.wish != nil {
		ep.iface.mapRegion(ep.peer, ep.wish, fds)
		ep.wish = nil
	}
}

// posted makes sure that Progress sends what the link has left over.
func (ep *endpoint) posted(err error) error {
	if ep.link.Busy() {
		ep.busy = true
		ep.iface.activate(&ep.channel)
	}
	return err
}

func (ep *endpoint) PutShort(data []byte, key *uct.RemoteKey, offset uint64) error {
	region, err := ep.locate(key)
	if region != nil {
		mem.Copy(region.bytes[offset:], data)
	} else if err == nil {
		err = ep.link.PutShort(data, key, offset)
	}
	return err
}

func (ep *endpoint) PutBcopy(size int, pack uct.Packer, key *uct.RemoteKey, offset uint64) (int, error) {
	switch region, err := ep.locate(key); {
	case err != nil:
		return 0, err
	case region != nil:
		return driver.Pack(pack, region.bytes[offset:][:size])
	}
	return ep.link.PutBcopy(size, pack, key, offset)
}

func (ep *endpoint) PutZcopy(iov []uct.IOV, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	switch region, err := ep.locate(key); {
	case err != nil:
		return err
	case region != nil:
		if err := driver.Gather(region.bytes[offset:], iov); err != nil {
			return err
		}
	case !ep.crossPut(iov, key, offset):
		return ep.posted(ep.link.PutZcopy(iov, key, offset, comp))
	}
	ep.host.Finished(comp)
	return nil
}

func (ep *endpoint) GetBcopy(dst []byte, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	return ep.GetZcopy([]uct.IOV{{Buf: dst}}, key, offset, comp)
}

func (ep *endpoint) GetZcopy(iov []uct.IOV, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
	region, err := ep.locate(key)
	if err != nil {
		return err
	}
	var done bool
	if region != nil {
		if err := driver.Scatter(iov, region.bytes[offset:]); err != nil {
			return err
		}
		done = region.open()
	} else {
		done = ep.crossGet(iov, key, offset)
	}
	if !done {
		return ep.posted(ep.link.GetZcopy(iov, key, offset, comp))
	}
	ep.host.Finished(comp)
	return nil
}

func (ep *endpoint) Atomic(a uct.Atomic, key *uct.RemoteKey, offset uint64, result []byte, comp *ucs.Completion) error {
	region, err := ep.locate(key)
	if err != nil {
		return err
	}
	// Only a forged key gets a misaligned word past uct.
	if region != nil && offset&uint64(a.Size-1) == 0 {
		softrma.Apply(a, region.bytes[offset:], result)
		if region.open() {
			ep.host.Finished(comp)
			return nil
		}
	}
	return ep.link.Atomic(a, key, offset, result, comp)
}
