package main

import (
	"fmt"
	"time"

	"github.com/gouct/gouct/test/internal/bench"
)

// A sample is one run.
type sample struct{ server, client usage }

// rate is in requests a second.
func (s sample) rate() float64 { return float64(s.client.Requests) / s.client.Elapsed.Seconds() }

// p99 is in microseconds.
func (s sample) p99() float64 { return float64(s.client.P99) / float64(time.Microsecond) }

// cpu is both processes' time for a request, in microseconds.
func (s sample) cpu() float64 {
	return s.perRequest(func(u usage) float64 { return float64(u.CPU) / float64(time.Microsecond) })
}

func (s sample) allocations() float64 {
	return s.perRequest(func(u usage) float64 { return float64(u.Allocations) })
}

// perRequest goes by each process's own clock, since their timed spans differ a little.
func (s sample) perRequest(spent func(usage) float64) float64 {
	return (spent(s.server)/s.server.Elapsed.Seconds() + spent(s.client)/s.client.Elapsed.Seconds()) / s.rate()
}

// A pair is one run over a socket and one over gouct.
type pair struct{ socket, ours sample }

// A comparison is the pairs of one row.
type comparison struct {
	contender contender
	row       row
	distance  bench.Distance
	pairs     []pair
}

func (c comparison) name() string { return c.contender.name + "/" + c.row.name }

// ratio is how many times better than the socket gouct was.
func (c comparison) ratio(p pair) float64 {
	if c.row.rate > 0 {
		return p.socket.cpu() / p.ours.cpu()
	}
	return p.ours.rate() / p.socket.rate()
}

// allocates reports whether a row that must not allocate did. The runtime itself does now and then.
func (c comparison) allocates() bool {
	return c.row.noAllocations && bench.Median(c.pairs, func(p pair) float64 { return p.ours.allocations() }) >= 0.01
}

const tableRow = "| %-28s | %-4s | %17s | %15s | %15s | %13s | %6s | %-16s | %6s | %-10s |\n"

func tableHeader() string {
	return fmt.Sprintf(tableRow, "Row", "CPUs", "Requests/s", "p99 (µs)", "CPU (µs)", "Allocations", "Ratio", "Range", "Target", "Outcome") +
		"|---|---|--:|--:|--:|--:|--:|---|--:|---|\n"
}

// markdown returns a line of the table. A row that did not run has one too.
func (c comparison) markdown() string {
	if len(c.pairs) == 0 {
		return fmt.Sprintf(tableRow, c.name(), "", "", "", "", "", "", "", "", "not run")
	}
	var ratio, spread, target, outcome string
	judge := func(goal string, met bool) {
		target, outcome = goal, map[bool]string{true: "met", false: "**missed**"}[met]
	}
	if limit := c.row.maxP99; limit > 0 {
		judge(limit.String(), bench.Median(c.pairs, func(p pair) float64 { return float64(p.ours.client.P99) }) < float64(limit))
	} else {
		median, all := bench.Median(c.pairs, c.ratio), bench.Sorted(c.pairs, c.ratio)
		ratio, spread = bench.Times(median), bench.Times(all[0])+" to "+bench.Times(all[len(all)-1])
		if goal := c.contender.target(c.row); goal > 0 {
			judge(bench.Times(goal), median >= goal && !c.allocates())
		}
	}
	return fmt.Sprintf(tableRow, c.name(), c.distance, c.cell(sample.rate), c.cell(sample.p99), c.cell(sample.cpu),
		c.cell(sample.allocations), ratio, spread, target, outcome)
}

// cell gives the socket's median of a figure, if a socket ran, and gouct's.
func (c comparison) cell(figure func(sample) float64) string {
	ours := digits(bench.Median(c.pairs, func(p pair) float64 { return figure(p.ours) }))
	if c.row.maxP99 > 0 {
		return ours
	}
	return digits(bench.Median(c.pairs, func(p pair) float64 { return figure(p.socket) })) + ", " + ours
}

func digits(v float64) string {
	switch {
	case v < 10:
		return fmt.Sprintf("%.2f", v)
	case v < 100:
		return fmt.Sprintf("%.1f", v)
	}
	return fmt.Sprintf("%.0f", v)
}
