package main

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/gouct/gouct/test/internal/bench"
)

// A chart is one quantity against the size of a message, on logarithmic axes.
type chart struct {
	file, title, test string
	// value turns a message's size and nanoseconds into the quantity.
	value func(size int, ns float64) float64
}

var charts = []chart{
	{"latency.svg", "One-way latency in µs (tag_lat): lower is better", "tag_lat", func(_ int, ns float64) float64 { return ns / 1000 }},
	{"bandwidth.svg", "Bandwidth in GB/s (tag_bw): higher is better", "tag_bw", func(size int, ns float64) float64 { return float64(size) / ns }},
}

// The picture's size, and the edges of the axes in it.
const (
	width, height = 760, 440
	left, right   = 60, 620
	top, bottom   = 44, 380
)

// An axis maps values from least to most onto pixels.
type axis struct{ least, most, from, to float64 }

func (a axis) at(v float64) float64 {
	return a.from + (a.to-a.from)*math.Log(v/a.least)/math.Log(a.most/a.least)
}

type canvas struct {
	strings.Builder
	x, y axis
}

func (c *canvas) add(format string, args ...any) { fmt.Fprintf(&c.Builder, format+"\n", args...) }

func (c *canvas) label(x, y float64, anchor, text string) {
	c.add(`<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>`, x, y, anchor, text)
}

// svg draws each curve twice: ours solid, and UCX's dashed.
func (ch chart) svg(curves [][]comparison) string {
	c := ch.canvasFor(curves)
	c.add(`<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" width="%[1]d" font-family="sans-serif" font-size="13">`, width, height)
	c.add(`<title>%s</title><rect width="100%%" height="100%%" fill="white"/>`, ch.title)
	c.label((left+right)/2, top-18, "middle", ch.title)
	c.label((left+right)/2, bottom+44, "middle", "Message size in bytes. Filled points: the CPUs were near. Hollow: far, or moving.")
	c.grid()
	legend := float64(top + 10)
	for i, curve := range curves {
		colour := []string{"#0072b2", "#d55e00"}[i%2]
		for _, line := range []struct {
			name, dashes string
			time         func(pair) float64
		}{{"gouct", "none", pair.ourTime}, {"UCX", "6 4", pair.ucxTime}} {
			style := fmt.Sprintf(`fill="none" stroke="%s" stroke-width="2" stroke-dasharray="%s"`, colour, line.dashes)
			c.curve(curve, style, colour, func(p comparison) float64 { return ch.value(p.row.size, p.median(line.time)) })
			c.add(`<path d="M%d %.1fh30" %s/>`, right+16, legend, style)
			c.label(right+52, legend+4, "start", line.name+" "+curve[0].row.link.name)
			legend += 22
		}
	}
	c.add("</svg>")
	return c.String()
}

// canvasFor spans whole powers of ten.
func (ch chart) canvasFor(curves [][]comparison) *canvas {
	least, most := math.Inf(1), 0.0
	for _, curve := range curves {
		for _, p := range curve {
			ucx, ours := ch.value(p.row.size, p.median(pair.ucxTime)), ch.value(p.row.size, p.median(pair.ourTime))
			least, most = min(least, ucx, ours), max(most, ucx, ours)
		}
	}
	sizes := curves[0]
	return &canvas{
		x: axis{float64(sizes[0].row.size), float64(sizes[len(sizes)-1].row.size), left, right},
		y: axis{math.Pow10(int(math.Floor(math.Log10(least)))), math.Pow10(int(math.Floor(math.Log10(most))) + 1), bottom, top},
	}
}

func (c *canvas) grid() {
	for size := int(c.x.least); size <= int(c.x.most); size *= 8 {
		x := c.x.at(float64(size))
		c.add(`<path d="M%.1f %dV%d" stroke="#ddd"/>`, x, top, bottom)
		c.label(x, bottom+18, "middle", sizeName(size))
	}
	for power := int(math.Round(math.Log10(c.y.least))); math.Pow10(power) <= c.y.most; power++ {
		y := c.y.at(math.Pow10(power))
		c.add(`<path d="M%d %.1fH%d" stroke="#ddd"/>`, left, y, right)
		c.label(left-8, y+4, "end", strconv.FormatFloat(math.Pow10(power), 'f', -1, 64))
	}
}

func (c *canvas) curve(points []comparison, style, colour string, value func(comparison) float64) {
	var line, dots string
	for _, p := range points {
		x, y, fill := c.x.at(float64(p.row.size)), c.y.at(value(p)), colour
		if p.distance != bench.Near {
			fill = "white"
		}
		line += fmt.Sprintf(" %.1f,%.1f", x, y)
		dots += fmt.Sprintf(`<circle cx="%.1f" cy="%.1f" r="3.5" fill="%s" stroke="%s"/>`, x, y, fill, colour)
	}
	c.add(`<polyline points="%s" %s/>%s`, line[1:], style, dots)
}
