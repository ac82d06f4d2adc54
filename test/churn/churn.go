// Package churn runs checked transfers over a connection while it evicts their memory and
// cancels them. Its callers choose the transport, and may cut rails meanwhile.
package churn

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/gouct/gouct/ucp"
)

const (
	workers = 3
	// patience ends a run that hangs, or that never sees one of the outcomes.
	patience = 2 * time.Minute
)

// outcomes count spans by how they ended.
type outcomes struct{ moved, evicted, canceled atomic.Int64 }

func (o *outcomes) allSeen() bool {
	return min(o.moved.Load(), o.evicted.Load(), o.canceled.Load()) > 0
}

// Run has client transfer to and from memories of server, which must be in this process, for
// at least d, and until it has seen spans succeed, be evicted and be canceled. The seed
// decides the transfers, but not their timing. It fails the test unless
//
//   - every transfer ends once, and a span fails only for its eviction or a Cancel;
//   - no wrong byte lands anywhere, and none at all after its transfer has ended;
//   - a transfer's notification arrives once if it has succeeded, and otherwise never.
//
// Give the client a long Config.CancelTimeout, after which a write may land late.
func Run(t testing.TB, client, server *ucp.Conn, seed uint64, d time.Duration) {
	t.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), d+patience)
	defer cancel()
	group, running := errgroup.WithContext(ctx)
	seen, end := new(outcomes), time.Now().Add(d)
	for i := range uint64(workers) {
		group.Go(func() (err error) {
			w := &worker{client: client, server: server, seen: seen, tag: i << 32, random: rand.New(rand.NewPCG(seed, i))}
			defer func() { err = errors.Join(err, w.close()) }()
			if err := w.open(running); err != nil {
				return err
			}
			for time.Now().Before(end) || !seen.allSeen() {
				if err := w.step(running); err != nil {
					return fmt.Errorf("seed %d, worker %d, step %d: %w", seed, i, uint32(w.tag), err)
				}
			}
			return w.checkQuiet()
		})
	}
	require.NoError(t, group.Wait())
	const lastTag = workers << 32
	require.NoError(t, client.Send(ctx, lastTag, nil))
	got, err := server.Recv(ctx, 0, ucp.AnyTag, nil)
	require.NoError(t, err)
	require.EqualValues(t, lastTag, got.Tag, "a notification came twice, or for a transfer that failed")
	t.Logf("%d spans moved, %d were evicted and %d canceled", seen.moved.Load(), seen.evicted.Load(), seen.canceled.Load())
}
