package mem

import (
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// Linux does not refuse a page that it lacks: it kills a process. So an allocation first
// claims room for all its pages, and looks again as it takes them, since other
// processes may be taking the same room.
type budget struct {
	mu      sync.Mutex
	claimed int64 // what allocations under way have still to take
	// allowance may be taken until expiry without another look.
	allowance int64
	expiry    time.Time
}

var room budget

const (
	// rivals is how many processes can allocate at once before their allowances add up to
	// more than is there.
	rivals = 64
	// allowanceLife is about how long another process needs to take 20 MiB.
	allowanceLife = 5 * time.Millisecond
)

// A claim is the room that one allocation has still to take.
type claim struct{ left int64 }

func claimRoom(size int) (*claim, error) {
	if size <= 0 {
		return nil, fmt.Errorf("allocate %d bytes: %w", size, unix.EINVAL)
	}
	room.mu.Lock()
	defer room.mu.Unlock()
	c := &claim{min(int64(size), 1<<56)} // no sum of these overflows before it is refused
	if err := room.check(room.claimed + c.left); err != nil {
		return nil, err
	}
	room.claimed += c.left
	return c, nil
}

// CheckRoom returns Allocate's error for size bytes, if there would be one. It is for
// memory that must come from the Go heap, whose exhaustion no program survives.
func CheckRoom(size int) error {
	c, err := claimRoom(size)
	if err == nil {
		c.release()
	}
	return err
}

// spend calls take, which takes n bytes, if there is still room for the rest of the claim.
func (c *claim) spend(n int, take func() error) error {
	room.mu.Lock()
	var err error
	if int64(n) > room.allowance || time.Now().After(room.expiry) {
		err = room.look(c.left)
	}
	room.allowance -= int64(n)
	room.mu.Unlock()
	if err != nil {
		return err
	}
	defer c.giveUp(int64(n))
	return take()
}

func (c *claim) release() { c.giveUp(c.left) }

func (c *claim) giveUp(n int64) {
	room.mu.Lock()
	defer room.mu.Unlock()
	c.left -= n
	room.claimed -= n
}

func (b *budget) check(need int64) error {
	if need <= b.allowance && time.Now().Before(b.expiry) {
		return nil
	}
	return b.look(need)
}

func (b *budget) look(need int64) error {
	b.allowance = 0
	need += need / 256 // page tables, and a memfd's index
	least, err := scarcest(root, need)
	if err != nil {
		return nameDescriptorLimit(err)
	}
	if need > least.spare() {
		return fmt.Errorf("%w: %s has %d MiB, and can spare %d MiB", unix.ENOMEM, least.name, least.size>>20, max(0, least.spare())>>20)
	}
	b.allowance, b.expiry = least.spare()/rivals, time.Now().Add(allowanceLife)
	return nil
}
