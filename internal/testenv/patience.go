package testenv

import (
	"context"
	"fmt"
	"time"
)

// Patience returns a context that ends after this process has been able to run for
// d. Time for which the machine stood still, or was overloaded, does not count, so
// a test can bound a wait without timing the machine.
func Patience(parent context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	const step = 50 * time.Millisecond
	ctx, cancel := context.WithCancelCause(parent)
	go func() {
		ticker := time.NewTicker(step) // which drops the ticks that nobody takes
		defer ticker.Stop()
		for left := d; left > 0; left -= step {
			select {
			case <-ticker.C:
			case <-ctx.Done():
				return
			}
		}
		cancel(fmt.Errorf("still waiting after %v", d))
	}()
	return ctx, func() { cancel(nil) }
}
