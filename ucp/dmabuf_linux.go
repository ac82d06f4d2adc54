package ucp

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucs"
)

// RegisterDMABuf is Register for size bytes at offset in a dma-buf, which is Linux's handle
// to memory that devices share. An RDMA card reaches the memory directly. Other transports
// go through a mapping, which Bytes returns, so the dma-buf must be one that the CPU can
// map. Touching that mapping after Close crashes the program. fd may be closed afterwards.
func RegisterDMABuf(fd int, offset int64, size int, access Access) (*Memory, error) {
	if err := checkMemory(size, access); err != nil {
		return nil, err
	}
	d, err := mapDMABuf(fd, offset, size, access&ReadOnly == 0)
	if err != nil {
		return nil, fmt.Errorf("ucp: register %d bytes of a dma-buf: %w", size, err)
	}
	bytes := d.mapping[len(d.mapping)-size:]
	m := &Memory{bytes: bytes, access: access, mayFault: true, dmaBuf: d, registered: fabric.NewDMABuf(bytes, d.fd, uint64(offset), access)}
	m.enter()
	return m, nil
}

// mappedDMABuf is the part of a Memory that is a dma-buf.
type mappedDMABuf struct {
	fd      int
	mapping []byte // from the start of a page to the Memory's end
}

func mapDMABuf(fd int, offset int64, size int, writable bool) (*mappedDMABuf, error) {
	var fs unix.Statfs_t
	var file unix.Stat_t
	if unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.DMA_BUF_MAGIC || unix.Fstat(fd, &file) != nil {
		return nil, fmt.Errorf("%w: descriptor %d is not a dma-buf", ucs.ErrInvalid, fd)
	}
	if offset < 0 || offset > file.Size-int64(size) {
		return nil, fmt.Errorf("%w: at offset %d they do not fit its %d", ucs.ErrInvalid, offset, file.Size)
	}
	inset, protection := offset%int64(os.Getpagesize()), unix.PROT_READ
	if writable {
		protection |= unix.PROT_WRITE
	}
	mapping, err := unix.Mmap(fd, offset-inset, int(inset)+size, protection, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("the CPU cannot map it: %w", err)
	}
	own, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, errors.Join(os.NewSyscallError("dup", err), unix.Munmap(mapping))
	}
	return &mappedDMABuf{own, mapping}, nil
}

// close does nothing on nil.
func (d *mappedDMABuf) close() error {
	if d == nil {
		return nil
	}
	return errors.Join(os.NewSyscallError("munmap", unix.Munmap(d.mapping)), os.NewSyscallError("close", unix.Close(d.fd)))
}
