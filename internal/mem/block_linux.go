package mem

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// hugePage is the size of a huge page where pages have 4 KiB. It is also how much one
// system call fills or frees: meanwhile nobody in the process, the Go runtime
// included, can map anything.
const hugePage = 2 << 20

const readWrite = unix.PROT_READ | unix.PROT_WRITE

// Allocate returns private memory for a user. It takes every page now, so a shortage
// is an error that matches ENOMEM, and no process is killed for it later. The
// addresses are not used again (see place), so a touch after Close faults. A large
// block takes a while: hold no lock that others need.
func Allocate(size int) (*Block, error) {
	return allocate(&Block{fd: -1}, size)
}

// AllocateShared is Allocate in a memfd, which peers can map but not resize, and can
// write to only if peersWrite is set. Close frees writable pages even if a peer still
// maps them.
func AllocateShared(size int, peersWrite bool) (*Block, error) {
	b, err := newMemfd("region", size)
	if err != nil {
		return nil, err
	}
	b.owner = peersWrite // the seal against writing forbids freeing pages too
	if _, err := allocate(b, size); err != nil {
		return nil, err
	}
	return b.sealed(peersWrite)
}

// NewSegment returns a sealed memfd for the library's own use, such as a ring. Its pages
// are taken as they are touched, and last until every process has closed it.
func NewSegment(name string, size int, peersWrite bool) (*Block, error) {
	b, err := newMemfd(name, size)
	if err != nil {
		return nil, err
	}
	if err := b.mapAt(0, size, readWrite); err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return b.sealed(peersWrite)
}

// MapPeer maps size bytes of a descriptor from a peer, if touching them can never
// fault, and otherwise returns ErrUnsealed. The descriptor stays the caller's.
func MapPeer(fd, size int, writable bool) (*Block, error) {
	var file unix.Stat_t
	var fs unix.Statfs_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 ||
		unix.Fstat(fd, &file) != nil || file.Size < int64(size) ||
		unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return nil, fmt.Errorf("%w of %d bytes", ErrUnsealed, size)
	}
	prot := unix.PROT_READ
	if writable {
		prot = readWrite
	}
	b := &Block{fd: fd}
	if err := b.mapAt(0, size, prot); err != nil {
		return nil, err
	}
	b.fd = -1
	return b, nil
}

func newMemfd(name string, size int) (*Block, error) {
	fd, err := unix.MemfdCreate("gouct-"+name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, nameDescriptorLimit(os.NewSyscallError("memfd_create", err))
	}
	b := &Block{fd: fd}
	if err := unix.Ftruncate(fd, int64(size)); err != nil {
		b.CloseFD()
		return nil, os.NewSyscallError("ftruncate", err)
	}
	return b, nil
}

// sealed fixes what peers may do. The creator's own mapping stays writable.
func (b *Block) sealed(peersWrite bool) (*Block, error) {
	seals := unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
	if !peersWrite {
		seals |= unix.F_SEAL_FUTURE_WRITE
	}
	if _, err := unix.FcntlInt(uintptr(b.fd), unix.F_ADD_SEALS, seals); err != nil {
		return nil, errors.Join(os.NewSyscallError("sealing a memfd", err), b.Close())
	}
	return b, nil
}

// allocate gives b its addresses and its pages, or closes it.
func allocate(b *Block, size int) (*Block, error) {
	claim, err := claimRoom(size)
	if err == nil {
		defer claim.release()
		err = place(b, size)
	}
	if err == nil {
		err = b.fill(claim)
	}
	if err != nil {
		return nil, errors.Join(err, b.Close())
	}
	return b, nil
}

// mapAt maps b at addr, or where the kernel likes if addr is 0. It returns EEXIST if
// something else is there.
func (b *Block) mapAt(addr uint64, size, prot int) error {
	flags := unix.MAP_SHARED
	if b.fd < 0 {
		flags = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
	}
	if addr != 0 {
		flags |= unix.MAP_FIXED_NOREPLACE
	}
	if err := admitMapping(size); err != nil {
		return err
	}
	p, err := unix.MmapPtr(b.fd, 0, *(*unsafe.Pointer)(unsafe.Pointer(&addr)), uintptr(size), prot, flags)
	if err != nil {
		return mapFailed(size, err)
	}
	if addr != 0 && uint64(uintptr(p)) != addr { // an emulator has taken it for a hint
		return errors.Join(unix.EEXIST, unix.MunmapPtr(p, uintptr(size)))
	}
	live.Add(1)
	b.bytes = unsafe.Slice((*byte)(p), size)
	if size >= hugePage {
		_ = unix.Madvise(b.bytes, unix.MADV_HUGEPAGE) // fails where the kernel has none
	}
	return nil
}

// fill takes b's pages, for as long as there is room for the rest of them.
func (b *Block) fill(claim *claim) error {
	for at := 0; at < len(b.bytes); at += hugePage {
		if at > 0 {
			runtime.Gosched()
		}
		n := min(hugePage, len(b.bytes)-at)
		if err := claim.spend(n, func() error { return b.populate(at, n) }); err != nil {
			return err
		}
	}
	return nil
}

func (b *Block) populate(at, n int) error {
	pages := b.bytes[at : at+n]
	err := unix.Madvise(pages, unix.MADV_POPULATE_WRITE)
	if errors.Is(err, unix.EINVAL) { // the kernel is older than 5.14
		err = b.reserve(at, n)
	}
	if err != nil {
		return fmt.Errorf("%w: the kernel refused the pages (%w)", unix.ENOMEM, err)
	}
	// This is for such a kernel, and for an emulator that ignores advice.
	for page := range slices.Chunk(pages, os.Getpagesize()) {
		page[0] = 0
	}
	return nil
}

// reserve keeps a touch of a memfd from raising SIGBUS for want of a page.
func (b *Block) reserve(at, n int) error {
	for b.fd >= 0 {
		if err := unix.Fallocate(b.fd, 0, int64(at), int64(n)); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
	return nil
}

// CloseFD closes the descriptor, once no further peer needs it. The memory stays.
func (b *Block) CloseFD() {
	if b.fd >= 0 {
		_ = unix.Close(b.fd) // it has no data left to write
		b.fd = -1
	}
}

// Close frees the block. Closing it again, or closing nil, does nothing. Like Allocate,
// it takes a while for a large one.
func (b *Block) Close() error {
	if b == nil {
		return nil
	}
	defer b.CloseFD() // last, so that the file's pages are not freed inside munmap
	if b.bytes == nil {
		return nil
	}
	bytes := b.bytes
	b.bytes = nil
	if b.owner || len(bytes) > hugePage {
		advice := unix.MADV_DONTNEED
		if b.owner {
			advice = unix.MADV_REMOVE
		}
		for pages := range slices.Chunk(bytes, hugePage) {
			_ = unix.Madvise(pages, advice) // what this leaves, munmap frees
			if len(bytes) > hugePage {
				runtime.Gosched()
			}
		}
	}
	if err := unix.MunmapPtr(unsafe.Pointer(&bytes[0]), uintptr(len(bytes))); err != nil {
		return os.NewSyscallError("munmap", err)
	}
	live.Add(-1)
	return nil
}
