package bench

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
)

// Write writes a file of results, and makes its directory if need be.
func Write(dir, name, text string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644)
}

// WithoutTargets returns a page of Markdown without the last two columns of its table, which
// hold the targets and their outcomes. Those are for developers, not for the manual.
func WithoutTargets(page string) string {
	var kept strings.Builder
	for line := range strings.Lines(page) {
		if cells := strings.Split(line, "|"); cells[0] == "" {
			line = strings.Join(cells[:len(cells)-3], "|") + "|\n"
		}
		kept.WriteString(line)
	}
	return kept.String()
}

// A Bar is one comparison in a chart. A Ratio above 1 is a win.
type Bar struct {
	Name  string
	Ratio float64
}

// RatioChart returns an SVG picture of bars on a logarithmic axis. Wins run to the right of
// 1x, and losses to the left.
func RatioChart(title string, bars []Bar) string {
	const width, left, right, top, pitch = 760, 270, 700, 56, 17
	least, most := -1.0, 1.0 // powers of two
	for _, b := range bars {
		least, most = min(least, math.Floor(math.Log2(b.Ratio))), max(most, math.Ceil(math.Log2(b.Ratio)))
	}
	at := func(power float64) float64 { return left + (right-left)*(power-least)/(most-least) }
	bottom := top + pitch*len(bars)

	var svg strings.Builder
	add := func(format string, args ...any) { fmt.Fprintf(&svg, format+"\n", args...) }
	label := func(x float64, y int, anchor, text string) {
		add(`<text x="%.1f" y="%d" text-anchor="%s">%s</text>`, x, y, anchor, text)
	}
	add(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" width="%[1]d" font-family="sans-serif" font-size="12">`, width, bottom+10)
	add(`<title>%s</title><rect width="100%%" height="100%%" fill="white"/>`, title)
	label(width/2, 20, "middle", title)
	for power := least; power <= most; power++ {
		add(`<path d="M%.1f %dV%d" stroke="#ddd"/>`, at(power), top-4, bottom)
		label(at(power), top-10, "middle", fmt.Sprintf("%gx", math.Exp2(power)))
	}
	for i, b := range bars {
		y, even, end, colour := top+pitch*i, at(0), at(math.Log2(b.Ratio)), "#0072b2"
		if b.Ratio < 1 {
			colour = "#d55e00"
		}
		label(left-12, y+11, "end", b.Name)
		add(`<rect x="%.1f" y="%d" width="%.1f" height="%d" fill="%s"/>`, min(even, end), y+1, math.Abs(end-even), pitch-5, colour)
		label(max(even, end)+5, y+11, "start", Times(b.Ratio))
	}
	add("</svg>")
	return svg.String()
}
