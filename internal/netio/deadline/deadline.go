// Package deadline lets a context end a read or write that knows only deadlines.
package deadline

import (
	"context"
	"time"
)

// OnCancel calls set with a time in the past when ctx ends. The function that it
// returns calls that off, and leaves no deadline behind for the next caller.
//
// The errors of set are dropped: it fails only on a closed file, and closing
// wakes the reader too.
func OnCancel(ctx context.Context, set func(time.Time) error) (restore func()) {
	expired := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = set(time.Unix(1, 0))
		close(expired)
	})
	return func() {
		if !stop() {
			<-expired
			_ = set(time.Time{})
		}
	}
}
