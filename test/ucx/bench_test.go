package ucx_test

import (
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucx"
)

// A load is tagged messages between two processes, where we play one role of the
// peer's bench command.
type load struct {
	role        string
	size, count int
	target      float64 // our speed over UCX's
}

var loads = []load{
	{"ping", 8, 10000, 0.9}, {"ping", 4 << 10, 10000, 0.9}, {"ping", 64 << 10, 3000, 0.9}, {"ping", 1 << 20, 300, 0.9},
	{"source", 8, 50000, 5},
	{"source", 4 << 10, 30000, 1}, {"source", 64 << 10, 10000, 1}, {"source", 1 << 20, 1000, 1},
	{"sink", 4 << 10, 30000, 1}, {"sink", 64 << 10, 10000, 1}, {"sink", 1 << 20, 1000, 1},
}

var opposite = map[string]string{"ping": "pong", "source": "sink", "sink": "source"}

// window is how many messages each side keeps in flight, as in ucx_perftest.
const window = 32

// BenchmarkAgainstUCX times each load between two UCX peers, and then with us in the
// place of one. It reports the medians of five such pairs. Run it with -benchtime 1x.
func BenchmarkAgainstUCX(b *testing.B) {
	const pairs = 5
	for _, l := range loads {
		b.Run(fmt.Sprintf("%s/%d", l.role, l.size), func(b *testing.B) {
			start := func() *peer { return newest(b).startPeer(b, "PEER_POLLS=y") }
			near, far, s := start(), start(), newPair(b, start(), ucx.Config{})
			near.do("connect", far.do("address"), 0)
			far.do("connect", near.do("address"), 0)
			ways["we connect first"](s)
			theirs := func() { near.do("bench", l.role, l.size, l.count, window) }
			var ours, ucxs, ratios []float64
			for range 1 + pairs {
				u, o := l.time(far, theirs), l.time(s.peer, func() { l.play(s) })
				ucxs, ours, ratios = append(ucxs, u), append(ours, o), append(ratios, u/o)
			}
			b.ReportMetric(0, "ns/op")
			b.ReportMetric(median(ucxs[1:]), "UCX-µs") // the first pair warms up
			b.ReportMetric(median(ours[1:]), "our-µs")
			b.ReportMetric(median(ratios[1:]), "ratio")
			b.ReportMetric(l.target, "target")
		})
	}
}

func median(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }

// time returns the microseconds for one message, or for one round trip.
func (l load) time(other *peer, play func()) float64 {
	began := time.Now()
	other.begin("bench", opposite[l.role], l.size, l.count, window)
	play()
	other.end()
	return float64(time.Since(began).Microseconds()) / float64(l.count)
}

func (l load) play(s *pair) {
	data := pattern(l.size, 0)
	check := func(err error) {
		if err != nil {
			assert.NoError(s.tb, err)
		}
	}
	receive := func(tag uint64, buf []byte) {
		_, err := s.worker.Recv(s.ctx, tag, ucx.ExactTag, buf)
		check(err)
	}
	// A long message waits for its receiver, so a second goroutine fills the gap.
	inTurn := func(move func()) {
		callers := 1
		if l.size > 256<<10 {
			callers = 2
		}
		var all sync.WaitGroup
		for range callers {
			all.Go(func() {
				for range l.count / callers {
					move()
				}
			})
		}
		all.Wait()
	}
	switch {
	case l.role == "ping":
		for range l.count {
			check(s.conn.Send(s.ctx, 1, data))
			receive(1, data)
		}
	case l.role == "sink":
		inTurn(func() { receive(1, data) })
		require.NoError(s.tb, s.conn.Send(s.ctx, 2, nil))
	case l.size > 4<<10:
		inTurn(func() { check(s.conn.Send(s.ctx, 1, data)) })
		receive(2, nil)
	default:
		batch := slices.Repeat([]ucx.Message{{Tag: 1, Buf: data}}, window)
		for left := l.count; left > 0; left -= window {
			_, err := s.conn.SendAll(s.ctx, batch[:min(left, window)])
			check(err)
		}
		receive(2, nil)
	}
}
