package vfiouser

import (
	"slices"
	"syscall"

	"golang.org/x/sys/unix"
)

// Machine is the memory and interrupts of the virtual machine. It changes only
// while the [Function] is locked.
type Machine struct {
	ranges  []memoryRange
	files   map[fileID][]byte
	vectors []int // eventfds, or -1
}

type memoryRange struct {
	addr  uint64
	bytes []byte
}

type fileID struct{ device, inode uint64 }

// At returns at most n bytes from the physical address addr on, and none if it
// is not memory. They stay mapped until [Function.Reset] ends the connection.
func (m *Machine) At(addr uint64, n int) []byte {
	for _, r := range m.ranges {
		if off := addr - r.addr; off < uint64(len(r.bytes)) {
			b := r.bytes[off:]
			return b[:min(n, len(b))]
		}
	}
	return nil
}

// Interrupt signals an MSI-X vector, if the machine has set it up.
func (m *Machine) Interrupt(vector int) {
	if fd := m.vectors[vector]; fd >= 0 {
		_, _ = unix.Write(fd, le.AppendUint64(nil, 1)) // it fails only if one is pending
	}
}

// mapRange makes part of a file memory. A machine moves its ranges many times as
// it starts, so each file is mapped once, whole.
func (m *Machine) mapRange(fd int, offset, addr, size uint64) syscall.Errno {
	var stat unix.Stat_t
	if unix.Fstat(fd, &stat) != nil {
		return unix.EBADF
	}
	id := fileID{stat.Dev, stat.Ino}
	if m.files[id] == nil {
		b, err := unix.Mmap(fd, 0, int(stat.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
		if err != nil {
			return unix.ENOMEM
		}
		m.files[id] = b
	}
	file := m.files[id]
	if offset > uint64(len(file)) || size > uint64(len(file))-offset {
		return unix.EINVAL
	}
	m.ranges = append(m.ranges, memoryRange{addr, file[offset : offset+size]})
	return 0
}

func (m *Machine) unmapRanges(addr, size uint64) {
	m.ranges = slices.DeleteFunc(m.ranges, func(r memoryRange) bool { return r.addr-addr < size })
}

// setVectors replaces count vectors from start on with fds, or with none.
func (m *Machine) setVectors(start, count int, fds []int) {
	vectors := m.vectors[start : start+count]
	closeAll(vectors)
	for i := copy(vectors, fds); i < count; i++ {
		vectors[i] = -1
	}
}

func (m *Machine) close() {
	closeAll(m.vectors)
	for _, b := range m.files {
		_ = unix.Munmap(b) // which cannot fail for a whole mapping
	}
}
