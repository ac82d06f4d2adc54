package ucttest

import (
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// mapFile maps a new file of size bytes that has no name, until the node is closed.
func (n *Node) mapFile(size, prot int) (*os.File, []byte) {
	file, err := os.CreateTemp("", "ucttest")
	require.NoError(n.T, err)
	require.NoError(n.T, os.Remove(file.Name()))
	require.NoError(n.T, file.Truncate(int64(size)))
	b, err := syscall.Mmap(int(file.Fd()), 0, size, prot, syscall.MAP_SHARED)
	require.NoError(n.T, err)
	n.mapped = append(n.mapped, b)
	return file, b
}

// truncatedRegion registers a mapped file, and then cuts off its second half.
func (n *Node) truncatedRegion(size int) *uct.Region {
	file, b := n.mapFile(size, syscall.PROT_READ|syscall.PROT_WRITE)
	region, err := n.Domain.Register(b, uct.RemoteAll)
	require.NoError(n.T, err)
	require.NoError(n.T, file.Truncate(int64(size/2)))
	require.NoError(n.T, file.Close())
	return region
}

var exposeTruncated = Remote(func(n *Node, size int) []byte {
	packed, err := n.truncatedRegion(size).PackKey()
	require.NoError(n.T, err)
	return packed
})

// A transfer is a zcopy operation between buf and the same place in a peer's region.
type transfer func(ep *uct.Endpoint, buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error

const truncatedSize = 512 << 10

// failsAtEachSize tries transfers that end in the missing half of a file.
func (p *Pair) failsAtEachSize(name string, move transfer, local *uct.Region, key *uct.RemoteKey, limit int, want error) {
	for _, n := range []int{8, 5000, 100_000, truncatedSize} {
		ep, at := p.Connect(p.Peer), truncatedSize-min(n, limit)
		err := p.outcome(ep, func(comp *ucs.Completion) error { return move(ep, local.Bytes()[at:], local, key, uint64(at), comp) })
		require.ErrorIs(p.t, err, want, "%s of %d bytes", name, n)
		require.NoError(p.t, ep.Close())
		closeLastEndpoint(p.Peer, None{})
	}
}

// A device keeps the pages that it has pinned, but a CPU that touches them faults.
func testTruncatedFiles(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		p.need(p.attr.CPUAtomics && !s.Slow, "access that a CPU serves")
		put, get := transfer((*uct.Endpoint).PutZcopy), transfer((*uct.Endpoint).GetZcopy)

		key, err := p.Domain.UnpackKey(exposeTruncated(p.Peer, truncatedSize))
		require.NoError(p.t, err)
		whole := p.local(kind, truncatedSize).Region
		p.failsAtEachSize("a put to the file", put, whole, key, truncatedSize, ucs.ErrRemoteAccess)
		p.failsAtEachSize("a get from the file", get, whole, key, truncatedSize, ucs.ErrRemoteAccess)
		p.failsAtEachSize("an atomic", func(ep *uct.Endpoint, _ []byte, _ *uct.Region, key *uct.RemoteKey, offset uint64, _ *ucs.Completion) error {
			return ep.AtomicPost64(uct.AtomicAdd, 1, key, offset)
		}, whole, key, 8, ucs.ErrRemoteAccess)

		file, key := p.truncatedRegion(truncatedSize), p.window(kind, truncatedSize).Key
		p.failsAtEachSize("a put from the file", put, file, key, truncatedSize, mem.ErrFault)
		p.failsAtEachSize("a get into the file", get, file, key, truncatedSize, mem.ErrFault)
		p.failsAtEachSize("a message", func(ep *uct.Endpoint, buf []byte, region *uct.Region, _ *uct.RemoteKey, _ uint64, comp *ucs.Completion) error {
			return ep.AmZcopy(1, nil, []uct.IOV{{Buf: buf, Region: region}}, comp)
		}, file, key, p.attr.Am.MaxZcopy, mem.ErrFault)
		p.Works(p.Endpoint)
	})
}

func testReadOnlyMapping(t *testing.T, s Subject) {
	p := NewPair(t, s)
	file, b := p.mapFile(4096, syscall.PROT_READ)
	require.NoError(t, file.Close())
	for _, access := range []uct.Access{uct.RemoteWrite, uct.RemoteAtomic} {
		_, err := p.Domain.Register(b, access)
		require.ErrorIs(t, err, ucs.ErrInvalid)
	}
}
