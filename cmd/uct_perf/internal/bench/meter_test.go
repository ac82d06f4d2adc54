package bench

import (
	"context"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/gouct/gouct/internal/cpu/cycles"
)

// step ends an iteration, as the loops do.
func (m *meter) step() error {
	if m.tick(cycles.Now()) {
		return m.checkpoint()
	}
	return nil
}

func TestHistogramAgreesWithSorting(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		values := rapid.SliceOfN(rapid.Uint64(), 1, 200).Draw(t, "values")
		h := new(histogram)
		for _, v := range values {
			h.add(v)
		}
		for rank, want := range slices.Sorted(slices.Values(values)) {
			require.InDelta(t, float64(want), h.at(uint64(rank)), float64(want)/200)
		}
	})
}

// A ping-pong's iteration is two messages, and a percentile is of the last 2048.
func TestResultFollowsTheArithmeticOfUCX(t *testing.T) {
	m := &meter{subject: Result{Params: params(t, "am_lat")}}
	m.subject.Params.Sizes, m.subject.Params.Tails = []int{100, 28}, true
	for i := range uint64(10_000) {
		took := uint64(100)
		if i >= 8000 {
			took = 200
		}
		m.recent[i%recentSamples] = took
		m.total.iterations++
		m.countTails()
	}
	m.ticks = 1_200_000 // a tick is a microsecond
	m.total, m.reported = span{10_000, 1200 * time.Millisecond}, span{8000, 800 * time.Millisecond}

	r := m.result()
	for name, pair := range map[string][2]float64{
		"percentile":      {100e-6, r.Percentile},
		"p50":             {50e-6, r.P50},
		"p99":             {100e-6, r.P99},
		"overall latency": {60e-6, r.Overall.Latency},
		"recent latency":  {100e-6, r.Recent.Latency},
		"message rate":    {20_000 / 1.2, r.Overall.MessagesPerSecond},
		"bandwidth":       {128 * 20_000 / 1.2, r.Overall.BytesPerSecond},
	} {
		require.InEpsilon(t, pair[0], pair[1], 1e-9, name)
	}
}

func TestMeterReportsEachSecondAndStopsWhenCalledOff(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	var reports []Result
	m := &meter{ctx: ctx, subject: Result{Params: params(t, "am_bw")}, report: func(r Result) { reports = append(reports, r) }}
	m.start()
	for range 3 {
		m.lapTime, m.due = m.lapTime.Add(-reportInterval), 0
		require.NoError(t, m.step())
	}
	require.Len(t, reports, 3)
	require.EqualValues(t, 2, reports[1].Iterations)
	require.InEpsilon(t, reports[2].Recent.Latency, m.result().Recent.Latency, 1e-9, "a final result right after a report")

	cancel()
	m.due = math.MaxUint64
	require.NoError(t, m.step())
	m.due = 0
	require.ErrorIs(t, m.step(), context.Canceled)
}

func TestTailsCountEveryIterationOnce(t *testing.T) {
	m := &meter{ctx: t.Context(), subject: Result{Params: params(t, "am_bw")}}
	m.subject.Params.Tails = true
	m.start()
	for range 3*recentSamples + 5 {
		require.NoError(t, m.step())
		require.Less(t, m.total.iterations-m.counted, uint64(recentSamples))
	}
	m.result()
	var counted uint64
	for _, n := range &m.all {
		counted += n
	}
	require.Equal(t, m.total.iterations, counted)
}

func BenchmarkTick(b *testing.B) {
	m := &meter{ctx: b.Context()}
	m.start()
	for b.Loop() {
		if err := m.step(); err != nil {
			b.Fatal(err)
		}
	}
}
