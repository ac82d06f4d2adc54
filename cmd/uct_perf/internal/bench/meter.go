package bench

import (
	"context"
	"math/bits"
	"slices"
	"time"

	"github.com/gouct/gouct/internal/cpu/cycles"
)

// A Result is what a test has measured so far. Times are in seconds, and those
// of a ping-pong are half an iteration's.
type Result struct {
	// Params has the layout, the transport and the device that were chosen.
	Params Params
	// Model says that the timings are those of a software model of the device.
	Model bool
	// Final is false in the reports that come while the test runs.
	Final      bool
	Iterations uint64
	Elapsed    time.Duration
	// Percentile is of the last 2048 iterations, as in ucx_perftest.
	Percentile float64
	// P50, P99 and P999 are of all iterations, to within half a percent. They
	// need Params.Tails.
	P50, P99, P999 float64
	// Recent is the average since the last report, Overall since the start.
	Recent, Overall Rates
}

// Rates are averages over some iterations. The latency is one thread's, and the others
// are those of all threads together.
type Rates struct {
	Latency           float64
	BytesPerSecond    float64
	MessagesPerSecond float64
}

const (
	recentSamples  = 2048
	reportInterval = time.Second
	// checkpointTicks is a millisecond or so on amd64, and a tenth of a second on
	// the slowest of Arm's counters.
	checkpointTicks = 1 << 21
)

// A meter times iterations. It never calibrates the cycle counter: the run
// itself, which both clocks time, gives its rate.
type meter struct {
	total  span
	last   uint64 // the counter at the end of the last iteration
	due    uint64 // the counter at the next checkpoint
	full   uint64 // the iteration that fills recent, or zero if that needs nothing done
	recent [recentSamples]uint64

	all     histogram
	counted uint64 // the iterations in all

	ctx      context.Context
	subject  Result
	report   func(Result) // nil for no reports
	reported span         // the total at the last report
	before   span         // and at the one before
	ticks    uint64       // the counter's share of total.elapsed
	lapTime  time.Time
	lapTicks uint64
}

// A span is some iterations and their time.
type span struct {
	iterations uint64
	elapsed    time.Duration
}

func (m *meter) start() {
	m.countTails()
	m.lapTime, m.lapTicks = time.Now(), cycles.Now()
	m.last, m.due = m.lapTicks, m.lapTicks+checkpointTicks
}

// lap adds the time since start, or since the last lap, to the total.
func (m *meter) lap() {
	now, ticks := time.Now(), cycles.Now()
	m.total.elapsed += now.Sub(m.lapTime)
	m.ticks += ticks - m.lapTicks
	m.lapTime, m.lapTicks = now, ticks
}

// tick ends an iteration at the given count, and reports whether a checkpoint is
// due. It leaves both calls to the loop, so that it is inlined there.
func (m *meter) tick(now uint64) bool {
	m.recent[m.total.iterations%recentSamples] = now - m.last
	m.last = now
	m.total.iterations++
	return now >= m.due || m.total.iterations == m.full
}

// checkpoint fails once the test has been called off.
func (m *meter) checkpoint() error {
	m.countTails()
	m.lap()
	m.reportIfDue()
	m.last = cycles.Now()
	m.due = m.last + checkpointTicks
	return context.Cause(m.ctx)
}

// countTails empties recent into the histogram, if that is wanted. Doing it in
// every tick would cost half as much again as reading the counter.
func (m *meter) countTails() {
	if !m.subject.Params.Tails {
		return
	}
	for i := m.counted; i < m.total.iterations; i++ {
		m.all.add(m.recent[i%recentSamples])
	}
	m.counted, m.full = m.total.iterations, m.total.iterations+recentSamples
}

func (m *meter) reportIfDue() {
	if m.report != nil && m.total.elapsed-m.reported.elapsed >= reportInterval {
		m.report(m.result())
		m.before, m.reported = m.reported, m.total
	}
}

func (m *meter) result() Result {
	r := m.subject
	r.Iterations, r.Elapsed = m.total.iterations, m.total.elapsed
	r.Overall = m.total.rates(&r.Params)
	from := m.reported
	if from.iterations == r.Iterations { // the last iteration brought a report
		from = m.before
	}
	r.Recent = span{r.Iterations - from.iterations, r.Elapsed - from.elapsed}.rates(&r.Params)

	secondsPerTick := m.total.elapsed.Seconds() / float64(max(m.ticks, 1)) / r.Params.Test.messages()
	recent := slices.Sorted(slices.Values(m.recent[:min(r.Iterations, recentSamples)]))
	r.Percentile = float64(recent[rank(uint64(len(recent)), r.Params.Percentile)]) * secondsPerTick
	if !r.Params.Tails {
		return r
	}
	m.countTails()
	r.P50 = m.all.at(rank(r.Iterations, 50)) * secondsPerTick
	r.P99 = m.all.at(rank(r.Iterations, 99)) * secondsPerTick
	r.P999 = m.all.at(rank(r.Iterations, 99.9)) * secondsPerTick
	return r
}

func (s span) rates(p *Params) Rates {
	rate := float64(s.iterations) * p.Test.messages() / max(s.elapsed, 1).Seconds()
	total := rate * float64(p.threads())
	return Rates{Latency: 1 / rate, BytesPerSecond: total * float64(p.Size()*p.BlockCount()), MessagesPerSecond: total}
}

// rank returns the index of a percentile among n sorted samples.
func rank(n uint64, percentile float64) uint64 { return uint64(float64(n-1) * percentile / 100) }

// A histogram counts values by their first histogramBits significant bits.
type histogram [64 << (histogramBits - 1)]uint64

const histogramBits = 8

func (h *histogram) add(v uint64) {
	shift := uint64(bits.Len64(v|1<<(histogramBits-1))-histogramBits) % 64
	h[(shift<<(histogramBits-1)+v>>shift)%uint64(len(h))]++
}

// at returns the middle of the bucket that holds the value of the given rank.
func (h *histogram) at(rank uint64) float64 {
	bucket := 0
	for ; rank >= h[bucket]; bucket++ {
		rank -= h[bucket]
	}
	shift := max(bucket>>(histogramBits-1)-1, 0)
	return float64(uint64(bucket-shift<<(histogramBits-1))<<shift) + float64(uint64(1)<<shift-1)/2
}
