//go:build linux

package gpu

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
)

var betweenProcesses = []string{"shm", "tcp"}

// A block is n bytes at an offset on each side.
type block struct{ local, remote, n int }

// landings returns what getting the blocks writes, and what putting them does.
func landings(blocks []block, localSeed, remoteSeed uint64) (got, put []stretch) {
	for _, b := range blocks {
		got = append(got, stretch{b.local, b.n, remoteSeed, b.remote})
		put = append(put, stretch{b.remote, b.n, localSeed, b.local})
	}
	byOffset := func(a, b stretch) int { return a.Offset - b.Offset }
	slices.SortFunc(got, byOffset)
	slices.SortFunc(put, byOffset)
	return got, put
}

// exchange gets the blocks, and then puts other bytes there. It checks every byte of both sides.
func (r *rig) exchange(localKind, remoteKind kind, size int, blocks []block) {
	const localSeed, remoteSeed = 1, 2
	local, remote := r.local(localKind, size, localSeed), r.remote(remoteKind, size, remoteSeed)
	var spans []ucp.Span
	for _, b := range blocks {
		spans = append(spans, local.span(b.local, b.remote, b.n))
	}
	got, put := landings(blocks, localSeed, remoteSeed)

	require.NoError(r, remote.GetAll(r.ctx, spans))
	require.NoError(r, local.check(withGaps(got, size, localSeed)...))
	require.NoError(r, local.write(stretch{Len: size, Seed: localSeed}))
	if err := remote.PutAll(r.ctx, spans); remoteKind == readOnly {
		require.ErrorIs(r, err, ucs.ErrRemoteAccess)
		put = nil
	} else {
		require.NoError(r, err)
	}
	remote.check(withGaps(put, size, remoteSeed)...)
	remote.evict()
	require.NoError(r, remote.Close())
	require.NoError(r, local.close())
}

// ladder returns blocks of sizes from 1 B up, at all alignments, and the room that they take.
func ladder(top int) (blocks []block, size int) {
	random := rand.New(rand.NewPCG(1, 2))
	add := func(n int) {
		skew := random.IntN(16)
		blocks = append(blocks, block{size + skew, size + []int{skew, random.IntN(16)}[len(blocks)%2], n})
		size += (n + 47) &^ 15
	}
	for n := 1; n < 70; n++ {
		add(n)
	}
	for n := 128; n <= top; n *= 2 {
		add(n - 1)
		add(n)
		add(n + 1)
	}
	return blocks, size
}

func TestEachPairingOfMemories(t *testing.T) {
	onEach(t, []string{"shm", "tcp", "rc_mlx5"}, func(r *rig) {
		for _, local := range []kind{host, gpu} {
			for _, remote := range []kind{host, gpu, adopted, readOnly} {
				r.run(fmt.Sprint(local, " and ", remote), func(r *rig) {
					r.exchange(local, remote, 1, []block{{0, 0, 1}})
					blocks, size := ladder(min(longest/32, 32<<20))
					r.exchange(local, remote, size, blocks)
					n := longest
					if r.peer == nil {
						n = min(n, 100<<20) // the model is slow
					}
					if remote != readOnly {
						r.exchange(local, remote, n+64, []block{{19, 35, n}})
					}
				})
			}
		}
	})
}

func TestMoreBlocksThanOneLoadHolds(t *testing.T) {
	onEach(t, betweenProcesses, func(r *rig) {
		const count, pitch = 20_000, 64
		var blocks []block
		for i, place := range rand.New(rand.NewPCG(3, 4)).Perm(count) {
			blocks = append(blocks, block{i * pitch, place * pitch, 1 + i%pitch})
		}
		r.exchange(gpu, gpu, count*pitch, blocks)
		r.exchange(adopted, adopted, count*pitch, blocks)
	})
}

func TestGPUsOfOneHostNeedNoHostCopy(t *testing.T) {
	onEach(t, []string{"shm"}, func(r *rig) {
		const size = 65 << 20 // more than the relay holds
		before := stagings.Load()
		r.exchange(gpu, gpu, 1<<20, []block{{0, 0, 1 << 20}})
		require.Zero(r, r.ask(order{Do: "count"}).Served, "memory of its own is mapped")
		r.exchange(gpu, readOnly, 1<<20, []block{{0, 0, 1 << 20}})
		require.EqualValues(r, 1<<20, r.ask(order{Do: "count"}).Served, "a mapping could be written to")
		r.exchange(gpu, adopted, size, []block{{0, 0, size}})
		counts := r.ask(order{Do: "count"})
		require.EqualValues(r, 1<<20+2*size, counts.Served, "a mapping would open its neighbours")
		require.Zero(r, counts.Stagings)
		require.Equal(r, before, stagings.Load())
	})
}

func TestEachSpanFailsAlone(t *testing.T) {
	onEach(t, betweenProcesses, func(r *rig) {
		const n = 5000
		for _, k := range []kind{host, gpu, adopted} {
			local, closed := r.local(gpu, 8*n, 1), r.local(gpu, n, 1)
			good, evicted := r.remote(k, 2*n, 2), r.remote(k, n, 3)
			require.NoError(r, evicted.GetAll(r.ctx, []ucp.Span{closed.span(0, 0, n)}))
			require.NoError(r, closed.close())
			evicted.evict()
			onHost := make([]byte, n)
			spans := []ucp.Span{
				local.span(0, 0, n), local.span(n, 0, n), local.span(2*n, n+1, n), local.span(7*n+1, 0, n),
				closed.span(0, 0, n), {Buf: onHost}, local.span(3*n, n, n),
			}
			spans[1].Remote = evicted.Remote
			for _, direction := range []ucp.Direction{ucp.Get, ucp.Put} {
				transfer, err := r.conn.StartTransfer(ucp.TransferConfig{Direction: direction, Spans: spans, Remote: good.Remote})
				require.NoError(r, err)
				require.ErrorIs(r, transfer.Wait(r.ctx), ucs.ErrRemoteAccess)
				for i, want := range []error{nil, ucs.ErrRemoteAccess, ucs.ErrRemoteAccess, ucs.ErrInvalid, ucs.ErrClosed, nil, nil} {
					require.ErrorIs(r, transfer.Result(i), want, "span %d of %s memory", i, k)
				}
			}
			require.NoError(r, local.check(withGaps([]stretch{{0, n, 2, 0}, {3 * n, n, 2, n}}, 8*n, 1)...))
			require.Equal(r, stretch{Len: n, Seed: 2}.pattern(), onHost)
			good.check(stretch{Len: 2 * n, Seed: 2})
		}
	})
}

func TestTransfersRunSideBySide(t *testing.T) {
	onEach(t, betweenProcesses, func(r *rig) {
		const workers, n = 12, 100_000
		for _, k := range []kind{gpu, adopted} {
			local, remote := r.local(gpu, workers*n, 1), r.remote(k, workers*n, 2)
			var group errgroup.Group
			for i := range workers {
				group.Go(func() error {
					own := []ucp.Span{local.span(i*n, i*n, n)}
					for round := range uint64(5) {
						fresh := stretch{i * n, n, 10 + round, i * n}
						if err := cmp.Or(local.write(fresh), remote.PutAll(r.ctx, own), local.write(stretch{i * n, n, 1, 0}),
							remote.GetAll(r.ctx, own), local.check(fresh)); err != nil {
							return err
						}
					}
					return nil
				})
			}
			require.NoError(r, group.Wait())
			remote.check(stretch{Len: workers * n, Seed: 14})
		}
	})
}

func TestCancelWhileTheOwnerIsStopped(t *testing.T) {
	onEach(t, betweenProcesses, func(r *rig) {
		const n = 1 << 20
		local, remote := r.local(gpu, 2*n, 1), r.remote(adopted, 2*n, 2)
		r.peer.Stop()
		for range 2 { // the second finds the relay taken
			ctx, cancel := context.WithTimeout(r.ctx, 30*time.Millisecond)
			require.ErrorIs(r, remote.GetAll(ctx, []ucp.Span{local.span(0, 0, n)}), context.DeadlineExceeded)
			cancel()
		}
		r.peer.Resume()
		require.NoError(r, remote.GetAll(r.ctx, []ucp.Span{local.span(n, n, n)}))
		require.NoError(r, local.check(stretch{0, n, 1, 0}, stretch{n, n, 2, n}))
	})
}

func TestFullGPU(t *testing.T) {
	onEach(t, []string{"shm"}, func(r *rig) {
		const n = 1 << 20
		local, remote := r.local(gpu, n, 1), r.remote(adopted, n, 2)
		r.exchange(gpu, gpu, n, []block{{0, 0, n}})
		r.run("has no room for a relay", func(r *rig) {
			fillGPU(r.T)
			before := stagings.Load()
			require.NoError(r, remote.GetAll(r.ctx, []ucp.Span{local.span(0, 0, n)}))
			require.NoError(r, local.check(stretch{Len: n, Seed: 2}))
			require.Greater(r, stagings.Load(), before)
		})
	})
}

// awaitUsed waits until no more GPU memory is in use than before.
func (r *rig) awaitUsed(before int, used func() int) {
	r.Helper()
	const slack = 8 << 20 // for the driver's own tables
	for end := time.Now().Add(10 * time.Second); used() > before+slack; time.Sleep(5 * time.Millisecond) {
		require.True(r, time.Now().Before(end), "%d bytes of GPU memory have leaked", used()-before)
	}
}

func TestNothingLeaks(t *testing.T) {
	const size = 24 << 20
	program := ownerProgram(t)
	r := &rig{T: t}
	local := r.local(gpu, size, 1)
	some := []ucp.Span{local.span(0, 0, 4096)}
	alone := usedMemory()
	r = newRig(t, program, "shm")
	ownersUsed := func() int { return r.ask(order{Do: "count"}).Used }
	r.exchange(gpu, gpu, 1, []block{{0, 0, 1}}) // which starts the owner's context
	before, ownersBefore := usedMemory(), ownersUsed()

	// The owner closes memory that this side still has open.
	mapped := r.remote(gpu, size, 2)
	require.NoError(t, mapped.GetAll(r.ctx, some))
	require.GreaterOrEqual(t, usedMemory(), before+size)
	mapped.evict()
	require.ErrorIs(t, mapped.GetAll(r.ctx, some), ucs.ErrRemoteAccess)
	r.awaitUsed(before, usedMemory)

	// A connection that has a relay is closed.
	relayed := r.remote(adopted, 4096, 2)
	require.NoError(t, relayed.GetAll(r.ctx, some))
	require.NoError(t, r.conn.Close())
	r.awaitUsed(before, usedMemory)
	r.awaitUsed(ownersBefore, ownersUsed)

	// The owner dies during transfers.
	r.connect("shm")
	var group errgroup.Group
	for _, remote := range []remoteArea{r.remote(gpu, size, 2), r.remote(adopted, size, 2)} {
		require.NoError(t, remote.GetAll(r.ctx, some))
		group.Go(func() (err error) {
			for err == nil {
				err = remote.PutAll(r.ctx, []ucp.Span{local.span(0, 0, size)})
			}
			return err
		})
	}
	r.peer.Kill()
	require.ErrorIs(t, group.Wait(), ucs.ErrPeerFailed)
	r.awaitUsed(alone, usedMemory)
	require.NoError(t, local.check(stretch{4096, size - 4096, 1, 4096}), "the GPU still works")
}
