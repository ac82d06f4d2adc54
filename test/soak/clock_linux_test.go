package soak

import (
	"sync"
	"testing"
	"time"
)

// A clock leaves out the time for which the whole machine stood still, as one does that
// is suspended or badly overloaded. A long run would otherwise take that for a hang.
type clock struct {
	mu     sync.Mutex
	last   time.Time
	lost   time.Duration
	stalls int
}

func newClock(t *testing.T) *clock {
	c, stop := &clock{last: time.Now()}, make(chan struct{})
	t.Cleanup(func() { close(stop) })
	go func() {
		for {
			select {
			case <-stop:
				return
			case <-time.After(timeout / 20):
				c.read()
			}
		}
	}()
	return c
}

// read also returns how often the machine has stood still for long enough to fail a connection.
func (c *clock) read() (now time.Time, stalls int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now = time.Now()
	if gap := now.Sub(c.last); gap > timeout/2 {
		c.lost += gap
		c.stalls++
	}
	c.last = now
	return now.Add(-c.lost), c.stalls
}

func (c *clock) now() time.Time {
	now, _ := c.read()
	return now
}

func (c *clock) since(t time.Time) time.Duration { return c.now().Sub(t) }
