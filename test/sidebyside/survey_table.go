package main

import (
	"cmp"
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
	var last peer
	var cliffs []string
	for _, f := range findings {
		if f.peer() != last {
			last = f.peer()
			page.WriteString(gridHeader(last))
		}
		page.WriteString(f.gridLine())
		cliffs = append(cliffs, f.cliffs()...)
	}
	if len(cliffs) == 0 {
		return page.String() + "\nNo size is a cliff.\n"
	}
	return page.String() + "\nCliffs:\n\n" + strings.Join(cliffs, "")
}

func gridHeader(p peer) string {
	header := "\n| Against " + peerTitles[p] + " | CPUs |"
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

// loss is the ratio under which a comparison is lost by more than noise.
const loss = 0.95

// lossTable has a line for each operation that lost at some size, the worst first.
func lossTable(findings []finding) string {
	byRatio := func(a, b comparison) int { return cmp.Compare(a.median(pair.ratio), b.median(pair.ratio)) }
	type loser struct {
		finding
		lost []comparison
	}
	var losers []loser
	var all, lost int
	for _, f := range findings {
		l := loser{f, slices.DeleteFunc(slices.Clone(f.points), func(p comparison) bool { return p.median(pair.ratio) >= loss })}
		all, lost = all+len(f.points), lost+len(l.lost)
		if len(l.lost) > 0 {
			slices.SortFunc(l.lost, byRatio)
			losers = append(losers, l)
		}
	}
	slices.SortFunc(losers, func(a, b loser) int { return byRatio(a.lost[0], b.lost[0]) })

	var table strings.Builder
	fmt.Fprintf(&table, "Of %d comparisons, %d are under %s.\n", all, lost, bench.Times(loss))
	if lost > 0 {
		table.WriteString("\n| Operation | Against | CPUs | Sizes lost | Worst size | Its ratio |\n|---|---|---|--:|--:|--:|\n")
	}
	for _, l := range losers {
		worst := l.lost[0]
		fmt.Fprintf(&table, "| %s | %s | %s | %d of %d | %s | %s |\n", l.operation(), peerTitles[l.peer()], worst.distance,
			len(l.lost), len(l.points), sizeName(worst.row.size), bench.Times(worst.median(pair.ratio)))
	}
	return table.String()
}
