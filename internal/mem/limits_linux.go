package mem

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// The Go runtime dies if it cannot map memory, so we stop short of the kernel's limits.
const (
	spareMappings  = 1000
	spareAddresses = 192 << 20 // the heap grows by 64 MiB, and asks for twice that to align it
)

// admitMapping returns an error if one more mapping of size bytes would take the
// process too near a limit.
func admitMapping(size int) error {
	if limit, used := mappings.estimate(); used >= limit-min(spareMappings, limit/16) {
		return fmt.Errorf("%w: the process has %d of the %d mappings that vm.max_map_count allows; raise that limit", unix.ENOMEM, used, limit)
	}
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_AS, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return nil
	}
	pages, _ := readNumber(root, "proc/self/statm")
	if used := uint64(pages) * uint64(os.Getpagesize()); used+uint64(size)+spareAddresses > limit.Cur {
		return fmt.Errorf("%w: the process has %d of the %d bytes of addresses that RLIMIT_AS allows; raise it with ulimit -v", unix.ENOMEM, used, limit.Cur)
	}
	return nil
}

func mapFailed(size int, err error) error {
	if errors.Is(err, unix.ENOMEM) {
		return fmt.Errorf("map %d bytes: %w (see vm.max_map_count, vm.overcommit_memory and ulimit -d)", size, err)
	}
	return fmt.Errorf("map %d bytes: %w", size, err)
}

func nameDescriptorLimit(err error) error {
	if errors.Is(err, unix.EMFILE) {
		return fmt.Errorf("%w; raise RLIMIT_NOFILE with ulimit -n", err)
	}
	return err
}

// A census knows about how many mappings the process has. The kernel tells only by
// listing them all, which takes tens of milliseconds near the limit. So our own are
// counted as they come and go, and the others again whenever that costs little.
type census struct {
	limit, others atomic.Int64

	counting sync.Mutex
	due      time.Time
}

var mappings census

// censusRest is how many times its own duration passes between two counts.
const censusRest = 30

func (c *census) estimate() (limit, used int64) {
	if c.counting.TryLock() { // otherwise the last count will do
		if start := time.Now(); start.After(c.due) {
			c.count()
			c.due = time.Now().Add(censusRest * time.Since(start))
		}
		c.counting.Unlock()
	}
	limit = c.limit.Load()
	if limit == 0 {
		limit = math.MaxInt32 // not known
	}
	return limit, c.others.Load() + live.Load()
}

// count leaves the figures as they are if it cannot read them.
func (c *census) count() {
	if limit, err := readNumber(root, "proc/sys/vm/max_map_count"); err == nil {
		c.limit.Store(limit)
	}
	maps, err := root.Open("proc/self/maps")
	if err != nil {
		return
	}
	defer func() { _ = maps.Close() }()
	ours := live.Load()
	var lines int64
	for buf := make([]byte, 4096); err == nil; { // the kernel gives a page at a time
		var n int
		n, err = maps.Read(buf)
		lines += int64(bytes.Count(buf[:n], []byte{'\n'}))
	}
	if errors.Is(err, io.EOF) {
		c.others.Store(max(0, lines-ours))
	}
}
