// Package stagger tries the addresses of a host so that one which is unreachable
// costs a moment, not a timeout.
package stagger

import (
	"context"
	"time"
)

// headStart is how long one attempt has before the next begins as well.
const headStart = 100 * time.Millisecond

// Start starts an attempt for each candidate in turn, until ctx ends. start must
// not block, and its attempt calls over when it ends.
func Start[C any](ctx context.Context, candidates []C, start func(candidate C, over func())) {
	for _, c := range candidates {
		if ctx.Err() != nil {
			return
		}
		turn, over := context.WithTimeout(ctx, headStart)
		start(c, over)
		<-turn.Done()
	}
}
