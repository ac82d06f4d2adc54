package main

import (
	"fmt"

	"github.com/gouct/gouct/test/internal/bench"
)

const (
	tableRow  = "| %-26s | %-6s | %-4s | %9s | %10s | %6s | %-14s | %6s | %-7s |\n"
	tableRule = "|---|---|---|--:|--:|--:|---|--:|---|\n"
)

func tableHeader(peer string) string {
	return fmt.Sprintf(tableRow, "Row", "Layout", "CPUs", peer+" (ns)", "gouct (ns)", "Ratio", "Range", "Target", "Outcome") + tableRule
}

// markdown returns a line of the table. A row that did not run has one too.
func (c comparison) markdown() string { return c.line(c.row.name(), c.target()) }

func (c comparison) line(name string, target float64) string {
	if len(c.pairs) == 0 {
		return fmt.Sprintf(tableRow, name, c.row.layout, "", "", "", "", "", "", "not run")
	}
	ratio, ratios, outcome := c.median(pair.ratio), c.sorted(pair.ratio), "met"
	if ratio < target {
		outcome = "**missed**"
	}
	return fmt.Sprintf(tableRow, name, c.row.layout, c.distance,
		nanoseconds(c.median(pair.ucxTime)), nanoseconds(c.median(pair.ourTime)), bench.Times(ratio),
		bench.Times(ratios[0])+" to "+bench.Times(ratios[len(ratios)-1]), bench.Times(target), outcome)
}

func nanoseconds(ns float64) string {
	if ns < 100 {
		return fmt.Sprintf("%.1f", ns)
	}
	return fmt.Sprintf("%.0f", ns)
}
