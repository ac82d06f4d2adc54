//go:build linux

package shm

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"hash/crc32"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/local"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/driver"
)

// A name identifies an interface. It is random, so no later one has it again.
type name [12]byte

const socketPrefix = "gouct-shm-"

func (n name) file() string     { return local.SocketFile(socketPrefix + hex.EncodeToString(n[:])) }
func (n name) abstract() string { return "@" + n.file() }

// An address is an interface's name, a byte for its AnyUser and a checksum, and for
// an endpoint its id. The checksum covers the domain's ID too, so that no socket is
// dialed but one that an interface of that domain has named.
type address struct {
	name     name
	anyUser  bool
	endpoint uint64 // zero for the interface itself
}

func (a address) interfaceBytes(domain uint64) []byte {
	b := append(a.name[:], 0)
	if a.anyUser {
		b[len(a.name)] = 1
	}
	sum := crc32.ChecksumIEEE(binary.LittleEndian.AppendUint64(slices.Clip(b), domain))
	return binary.LittleEndian.AppendUint32(b, sum)
}

func parseAddress(peer driver.Peer) (a address, err error) {
	if n := len(a.name); len(peer.Interface) > n {
		a.name, a.anyUser = name(peer.Interface), peer.Interface[n] == 1
	}
	if !bytes.Equal(peer.Interface, a.interfaceBytes(peer.Domain)) || len(peer.Endpoint) != 0 && len(peer.Endpoint) != 8 {
		return address{}, fmt.Errorf("%w: the shm address is malformed", ucs.ErrInvalid)
	}
	if len(peer.Endpoint) > 0 {
		a.endpoint = binary.LittleEndian.Uint64(peer.Endpoint)
	}
	return a, nil
}

// dial connects to the interface at a. It needs nothing of the peer but the
// kernel, so it also serves as the exact test of reachability.
func (t Transport) dial(a address) (fd int, peer *unix.Ucred, err error) {
	fd, err = local.Connect(a.name.abstract())
	if errors.Is(err, unix.ECONNREFUSED) && t.Directory != "" {
		fd, err = local.Connect(filepath.Join(t.Directory, a.name.file()))
	}
	switch {
	case errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT):
		return 0, nil, fmt.Errorf("%w: it has closed, is on another machine, or is in another network namespace with no shm Directory in common", ucs.ErrUnreachable)
	case errors.Is(err, unix.EAGAIN):
		return 0, nil, fmt.Errorf("%w: it has stopped accepting connections", ucs.ErrUnreachable)
	case err != nil:
		return 0, nil, fmt.Errorf("%w: %w", ucs.ErrUnreachable, err)
	}
	peer, err = local.Credentials(fd)
	if err == nil && !local.IsSameUser(peer) && (!t.AnyUser || !a.anyUser) {
		err = fmt.Errorf("%w: it belongs to user %d: set shm's AnyUser on both sides to allow that", ucs.ErrUnreachable, peer.Uid)
	}
	if err != nil {
		closeFDs(fd)
	}
	return fd, peer, err
}
