package main

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/gouct/gouct/test/internal/bench"
)

// bands are the upper ends of the grid's columns.
var bands = []int{64, 2 << 10, 12 << 10, 48 << 10, 192 << 10, 2 * mib, 16 * mib, largest}

// cliffStep is how much the cost of a byte may jump between neighbouring sizes.
const cliffStep = 1.5

// surveyMarkdown returns a grid for each peer, and the cliffs.
func surveyMarkdown(findings []finding) string {
	var page strings.Builder
	var peer string
	var cliffs []string
	for _, f := range findings {
		if f.peer() != peer {
			peer = f.peer()
			page.WriteString(gridHeader(peer))
		}
		page.WriteString(f.gridLine())
		cliffs = append(cliffs, f.cliffs()...)
	}
	if len(cliffs) == 0 {
		return page.String() + "\nNo size is a cliff.\n"
	}
	return page.String() + "\nCliffs:\n\n" + strings.Join(cliffs, "")
}

func gridHeader(peer string) string {
	header := map[string]string{"ucx": "\n| Against UCX", "socket": "\n| Against sockets"}[peer] + " | CPUs |"
	for _, most := range bands {
		header += " ≤" + sizeName(most) + " |"
	}
	return header + "\n|---|---|" + strings.Repeat("--:|", len(bands)) + "\n"
}

// gridLine gives each band the ratio of its worst size, and says how many missed.
func (f finding) gridLine() string {
	if len(f.points) == 0 {
		return "| " + f.operation() + " | not run |" + strings.Repeat(" |", len(bands)) + "\n"
	}
	var d bench.Distance
	for _, p := range f.points {
		d = d.With(p.distance)
	}
	line, points := "| "+f.operation()+" | "+string(d)+" |", f.points
	for _, most := range bands {
		worst, misses := math.Inf(1), 0
		count := 0
		for ; count < len(points) && points[count].row.size <= most; count++ {
			ratio := points[count].median(pair.ratio)
			worst = min(worst, ratio)
			if ratio < 1 {
				misses++
			}
		}
		points = points[count:]
		switch {
		case count == 0:
			line += " |"
		case misses > 0:
			line += fmt.Sprintf(" **%s** (%d/%d) |", briefly(worst), misses, count)
		default:
			line += " " + briefly(worst) + " |"
		}
	}
	return line + "\n"
}

// briefly rounds down, as times does.
func briefly(ratio float64) string {
	switch {
	case ratio >= 10:
		return fmt.Sprint(int(ratio))
	case ratio >= 1:
		return fmt.Sprintf("%.1f", math.Floor(ratio*10)/10)
	}
	return strings.TrimSuffix(bench.Times(ratio), "x")
}

// isCliff reports whether our time jumps between neighbouring sizes, however their
// samples are matched: up by more than the size and the peer's time do, or down.
func isCliff(below, above comparison) bool {
	growth := float64(above.row.size) / float64(below.row.size)
	expected := max(growth, above.median(pair.ucxTime)/below.median(pair.ucxTime))
	before, after := below.sorted(pair.ourTime), above.sorted(pair.ourTime)
	// Between distant sizes the caches make jumps of their own.
	return growth < 2 && after[0] > slices.Max(before)*expected*cliffStep || slices.Max(after)*cliffStep < before[0]
}

func (f finding) cliffs() (lines []string) {
	for i := 1; i < len(f.points); i++ {
		if below, above := f.points[i-1], f.points[i]; isCliff(below, above) {
			lines = append(lines, fmt.Sprintf("- %s: %s ns at %d B, %s ns at %d B\n", f.name(),
				nanoseconds(below.median(pair.ourTime)), below.row.size, nanoseconds(above.median(pair.ourTime)), above.row.size))
		}
	}
	return lines
}

// surveyTable has a line for each size.
func surveyTable(findings []finding) string {
	var table strings.Builder
	table.WriteString(tableHeader("Peer"))
	for _, f := range findings {
		for _, p := range f.points {
			table.WriteString(p.line(f.name()+"/"+sizeName(p.row.size), 1))
		}
	}
	return table.String()
}
