package mem

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
)

// Left to itself, the kernel gives the next mapping the addresses of the last one that
// was freed, and a stale slice would then reach somebody else's data. So blocks for
// users go one after another through a window of addresses that lies far from all that
// the kernel and the Go runtime hand out. A closed block is simply unmapped, and costs
// no mapping and no page table.
//
// The window has 10 TiB or more, where addresses have 47 bits. A process that has been
// through all of it starts again at its beginning, rather than fail for ever.
type window struct {
	mu               sync.Mutex
	start, next, end uint64
}

var addresses window

// place maps b at the window's next free addresses.
func place(b *Block, size int) error {
	for skip := uint64(0); ; skip = 2*skip + hugePage {
		addr, err := addresses.take(skip, uint64(size))
		if err != nil {
			return err
		}
		if err := b.mapAt(addr, size, readWrite); !errors.Is(err, unix.EEXIST) {
			return err
		}
	}
}

func (w *window) take(skip, size uint64) (uint64, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.end == 0 {
		used, err := usedAddresses()
		if err != nil {
			return 0, err
		}
		w.start, w.end = middleOfWidestGap(used)
		w.next = w.start
	}
	if skip+size > w.end-w.start {
		return 0, fmt.Errorf("%w: the process has no %d free addresses in a row", unix.ENOMEM, size)
	}
	page := uint64(os.Getpagesize())
	alignment := page
	if size >= hugePage {
		alignment = hugePage
	}
	addr := roundUp(w.next+skip, alignment)
	if addr+size > w.end {
		addr = w.start
	}
	// A page stays free after each block. Blocks that touched would merge into one
	// mapping, and closing one could then fail for want of a mapping to split it.
	w.next = roundUp(addr+size, page) + page
	return addr, nil
}

func roundUp(n, unit uint64) uint64 { return (n + unit - 1) / unit * unit }

type span struct{ start, end uint64 }

// usedAddresses returns the process's mappings, in order.
func usedAddresses() ([]span, error) {
	maps, err := os.ReadFile("/proc/self/maps")
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, fs.ErrPermission) {
		return landmarks()
	} else if err != nil {
		return nil, nameDescriptorLimit(err)
	}
	var used []span
	for line := range strings.Lines(string(maps)) {
		var s span
		if _, err := fmt.Sscanf(line, "%x-%x", &s.start, &s.end); err == nil && s.end < 1<<63 { // not the kernel's vsyscall page
			used = append(used, s)
		}
	}
	return used, nil
}

// landmarks stands in for /proc with the Go heap, and the place where the kernel maps.
func landmarks() ([]span, error) {
	mapped, err := Map(os.Getpagesize())
	if err != nil {
		return nil, err
	}
	points := []uint64{0, Addr(mapped), Addr(slices.Repeat(mapped[:1], len(mapped)))}
	slices.Sort(points)
	return []span{{points[0], points[0]}, {points[1], points[1]}, {points[2], points[2]}}, Unmap(mapped)
}

// middleOfWidestGap leaves a quarter of the gap at each end for the neighbours to grow into.
func middleOfWidestGap(used []span) (start, end uint64) {
	for i := 1; i < len(used); i++ {
		if from, to := used[i-1].end, used[i].start; to > from && to-from > end-start {
			start, end = from, to
		}
	}
	quarter := (end - start) / 4
	return roundUp(start+quarter, hugePage), end - quarter
}
