package mlx5_test

import (
	"math"
	"runtime"
	"testing"
	"time"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/rc"
)

// One op is one 8-byte message through the public endpoint, with the real
// barriers and doorbell, to queues in plain memory. The device only retires
// entries, between bursts, and neither that nor the polling is timed.

const (
	batchSize = 16
	burstSize = 7 * batchSize // what the default send queue takes, in whole batches
)

type poster struct {
	ep     *uct.Endpoint
	region *uct.Region
	key    *uct.RemoteKey
	data   []byte
	ops    []uct.BatchOp
	comp   ucs.Completion
}

// test/instructions counts what runs inside the functions named burst*.

func burstAmShort(p *poster, n int) error {
	ep := p.ep
	for ; n > 0; n-- {
		if err := ep.AmShort(0, uint64(n), nil); err != nil {
			return err
		}
	}
	return nil
}

func burstAmPayload(p *poster, n int) error {
	for ; n > 0; n-- {
		if err := p.ep.AmShort(0, uint64(n), p.data); err != nil {
			return err
		}
	}
	return nil
}

func burstAmBcopy(p *poster, n int) error {
	for ; n > 0; n-- {
		if _, err := p.ep.AmBcopy(0, len(p.data), func(dst []byte) int { return copy(dst, p.data) }); err != nil {
			return err
		}
	}
	return nil
}

func burstPutShort(p *poster, n int) error {
	for ; n > 0; n-- {
		if err := p.ep.PutShort(p.data, p.key, 0); err != nil {
			return err
		}
	}
	return nil
}

func burstPutZcopy(p *poster, n int) error {
	ep, data, region, key := p.ep, p.data, p.region, p.key
	for ; n > 0; n-- {
		if err := ep.PutZcopy(data, region, key, 0, nil); err != nil {
			return err
		}
	}
	return nil
}

func burstPutZcopyCompletion(p *poster, n int) error {
	for ; n > 0; n-- {
		if err := p.ep.PutZcopy(p.data, p.region, p.key, 0, &p.comp); err != nil {
			return err
		}
	}
	return nil
}

func burstGetZcopy(p *poster, n int) error {
	for ; n > 0; n-- {
		if err := p.ep.GetZcopy(p.data, p.region, p.key, 0, &p.comp); err != nil {
			return err
		}
	}
	return nil
}

func burstAtomicAdd(p *poster, n int) error {
	for ; n > 0; n-- {
		if err := p.ep.AtomicPost64(uct.AtomicAdd, 1, p.key, 0); err != nil {
			return err
		}
	}
	return nil
}

func burstBatch(p *poster, n int) error {
	for ; n > 0; n -= batchSize {
		if _, err := p.ep.PostBatch(p.ops[:min(n, batchSize)]); err != nil {
			return err
		}
	}
	return nil
}

func BenchmarkPost(b *testing.B) {
	b.Run("am_short", timePosts(8, burstSize, 0, burstAmShort))
	b.Run("put_short", timePosts(8, burstSize, 0, burstPutShort))
	b.Run("put_zcopy", timePosts(8, burstSize, 0, burstPutZcopy))
	b.Run("atomic_add", timePosts(8, burstSize, 0, burstAtomicAdd))
}

func BenchmarkPostBatch(b *testing.B) {
	b.Run("am_short", timePosts(8, burstSize, uct.OpAmShort, burstBatch))
	b.Run("put_short", timePosts(8, burstSize, uct.OpPutShort, burstBatch))
}

// BenchmarkOtherPosts has the sizes and forms around those with a target.
func BenchmarkOtherPosts(b *testing.B) {
	b.Run("am_short_27B", timePosts(19, burstSize, 0, burstAmPayload))
	b.Run("am_short_128B", timePosts(120, burstSize/4, 0, burstAmPayload))
	b.Run("am_bcopy_1KiB", timePosts(1024, burstSize/4, 0, burstAmBcopy))
	b.Run("put_short_128B", timePosts(128, burstSize/4, 0, burstPutShort))
	b.Run("put_zcopy_completion", timePosts(4096, burstSize, 0, burstPutZcopyCompletion))
	b.Run("get_zcopy", timePosts(4096, burstSize, 0, burstGetZcopy))
}

//go:noinline
func burstProgress(worker *uct.Worker) {
	for worker.Progress() > 0 {
	}
}

// BenchmarkPoll times the receiving of messages that are in the CQ already: the poll,
// the handler's call, the credits and the refill. The longer one does not fit its CQE.
func BenchmarkPoll(b *testing.B) {
	b.Run("8B", func(b *testing.B) { timePolls(b, nil) })
	b.Run("128B", func(b *testing.B) { timePolls(b, make([]byte, 120)) })
}

func timePolls(b *testing.B, payload []byte) {
	burstSize := 64
	if payload != nil {
		burstSize = 32 // what the send queue takes
	}
	r := newRig(b)
	_, receiver, ep := r.pair(mlx5sim.Config{}, mlx5.Transport{})
	received := 0
	if err := receiver.iface.SetHandler(0, func(uct.Message) { received++ }); err != nil {
		b.Fatal(err)
	}
	var polling time.Duration
	for left := b.N; left > 0; left -= burstSize {
		for range min(left, burstSize) {
			r.post(func() error { return ep.AmShort(0, 0, payload) })
		}
		r.fabric.Settle()
		runtime.Gosched()
		start := time.Now()
		burstProgress(receiver.worker)
		polling += time.Since(start)
		r.settle()
	}
	b.ReportMetric(float64(polling)/float64(b.N), "ns/op")
	if received != b.N {
		b.Fatalf("%d messages of %d arrived", received, b.N)
	}
}

func timePosts(size, burstSize int, batched uct.Op, burst func(*poster, int) error) func(*testing.B) {
	return timePostsOn(func(r *rig) *host { return r.host(mlx5sim.Config{}, mlx5.Transport{RC: endlessWindow}) }, size, burstSize, batched, burst)
}

// Nothing is delivered, so no credit comes back.
var endlessWindow = rc.Config{Window: math.MaxInt32}

// BenchmarkPostDC is BenchmarkPost during an endpoint's turn on an initiator.
func BenchmarkPostDC(b *testing.B) {
	for _, link := range []string{"ib", "roce"} {
		newHost := func(r *rig) *host { return r.dcHost(mlx5sim.Config{RoCE: link == "roce"}, mlx5.DC{RC: endlessWindow}) }
		const size, burst = 8, burstSize / 2 // an entry may take two blocks
		b.Run(link+"_am_short", timePostsOn(newHost, size, burst, 0, burstAmShort))
		b.Run(link+"_put_short", timePostsOn(newHost, size, burst, 0, burstPutShort))
		b.Run(link+"_put_zcopy", timePostsOn(newHost, size, burst, 0, burstPutZcopy))
		b.Run(link+"_atomic_add", timePostsOn(newHost, size, burst, 0, burstAtomicAdd))
	}
}

func timePostsOn(newHost func(*rig) *host, size, burstSize int, batched uct.Op, burst func(*poster, int) error) func(*testing.B) {
	return func(b *testing.B) {
		r := newRig(b)
		sender, target := newHost(r), newHost(r)
		ep, _ := sender.connect(target)
		sender.adapter.SetFaults(mlx5sim.Faults{RetireOnly: true})
		p := &poster{ep: ep, region: sender.allocate(size)}
		p.data = p.region.Bytes()
		_, p.key = target.expose(size, sender)
		op := uct.BatchOp{Op: batched, Key: p.key}
		if batched == uct.OpPutShort {
			op.Data = p.data
		}
		for range batchSize {
			p.ops = append(p.ops, op)
		}

		timeBursts(b, burstSize, p, burst, func() {
			if err := ep.Flush(uct.FlushLocal, nil); err != nil {
				b.Fatal(err)
			}
			r.fabric.Step()
			for sender.worker.Progress() > 0 {
			}
		})
		if retired := sender.adapter.Stats().Retired; retired < uint64(b.N) {
			b.Fatalf("the device retired %d entries of %d", retired, b.N)
		}
	}
}

// timeBursts posts b.N messages, and times only the posting.
func timeBursts(b *testing.B, burstSize int, p *poster, burst func(*poster, int) error, between func()) {
	var posting time.Duration
	b.ReportAllocs()
	b.ResetTimer()
	origin := time.Now()
	for left := b.N; left > 0; left -= burstSize {
		runtime.Gosched() // so that no preemption falls inside the burst
		start := time.Since(origin)
		err := burst(p, min(left, burstSize))
		posting += time.Since(origin) - start
		if err != nil {
			b.Fatal(err)
		}
		between()
	}
	b.StopTimer()
	b.ReportMetric(float64(posting)/float64(b.N), "ns/op")
}
