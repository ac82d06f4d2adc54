package report

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/gouct/gouct/cmd/uct_perf/internal/bench"
)

// columns are the widths of the table's columns, which are ucx_perftest's.
var columns = []int{14, 14, 10, 9, 9, 10, 10, 11, 11}

const innerWidth = 106

var layerNames = map[bench.Layer]string{bench.UCT: "transport layer", bench.UCP: "protocol layer"}

// rule returns a horizontal line over columns of the given widths.
func rule(widths ...int) string {
	line := "+"
	for _, width := range widths {
		line += strings.Repeat("-", width) + "+"
	}
	return line + "\n"
}

// Banner describes a test, in a box.
func Banner(p bench.Params, model bool) string {
	return bannerTop(p, model, strconv.Itoa(p.Size()), string(p.Layout)) + rule(innerWidth)
}

func bannerTop(p bench.Params, model bool, size, layout string) string {
	device := p.Transport + "/" + p.Device
	if model {
		device += " (" + ModelNote + ")"
	}
	memory := "host"
	if p.GoMemory {
		memory = "host (Go heap)"
	}
	if p.Test.Scattered() {
		size += fmt.Sprintf(" in each of %d blocks", p.BlockCount())
	}
	text := rule(innerWidth)
	for _, line := range [][2]string{
		{"API", layerNames[p.Test.Layer]}, {"Test", p.Test.Description}, {"Device", device}, {"Data layout", cmp.Or(layout, "(automatic)")},
		{"Send memory", cmp.Or(string(p.Memory[0]), memory)}, {"Recv memory", cmp.Or(string(p.Memory[1]), memory)},
		{"Message size", size}, {"Window size", strconv.Itoa(p.Window())},
	} {
		text += fmt.Sprintf("| %-14s%-91s|\n", line[0]+":", line[1])
	}
	return text
}

type tableWriter struct {
	out io.Writer
	Options
	started bool
	names   []string // of the last result
}

// NewTable returns a writer of ucx_perftest's table.
func NewTable(w io.Writer, o Options) Writer { return &tableWriter{out: w, Options: o} }

func (w *tableWriter) Write(names []string, r bench.Result) error {
	var text string
	if !w.started {
		w.started = true
		text = w.header(r)
	}
	name := strings.Join(names, "/")
	if (w.Sweep || !w.FinalOnly) && !slices.Equal(names, w.names) {
		line := rule(columns...)
		text += "+" + name + line[min(1+utf8.RuneCountInString(name), len(line)-1):]
	}
	w.names = names
	text += w.row(name, r) + Marks(r)
	if w.MixedRanks && !w.Sweep {
		text += "  (" + rank(r) + "%ile)"
	}
	_, err := io.WriteString(w.out, text+"\n")
	return err
}

func (w *tableWriter) header(r bench.Result) (text string) {
	p := r.Params
	switch {
	case w.Banner && w.Sweep:
		text = bannerTop(p, r.Model, "(by row)", "(by row)")
	case w.Banner:
		text = bannerTop(p, r.Model, strconv.Itoa(p.Size()), string(p.Layout))
	}
	timed := "overhead"
	if p.Test.MeasuresLatency() && len(w.BatchFiles) == 0 {
		timed = "latency"
	}
	if w.Sweep {
		return text + rule(14, 14, 41, 10, 11, 11) +
			fmt.Sprintf("|%14s|%14s|%21s (usec)%13s|%10s|%11s|%11s|\n", "", "", timed, "", "", "", "") + rule(columns...) +
			"|  size (bytes)| # iterations |    p50   |   p99   |  p99.9  |  overall |   MB/s   |   msg/s   |  layout   |\n" + rule(columns...)
	}
	first, percentile := "Stage", "%ile"
	if !w.MixedRanks {
		percentile = rank(r) + percentile
	}
	if w.FinalOnly {
		first = "Test"
	}
	return text + rule(14, 14, 30, 21, 23) +
		fmt.Sprintf("|%14s|%14s|%15s (usec)        |   bandwidth (MB/s)  |  message rate (msg/s) |\n", "", "", timed) + rule(columns...) +
		fmt.Sprintf("|%9s     | # iterations |%9s | average | overall |  average |  overall |  average  |  overall  |\n", first, percentile) +
		rule(columns...)
}

func (w *tableWriter) row(name string, r bench.Result) string {
	iterations, rate := w.whole(float64(r.Iterations)), w.whole(r.Overall.MessagesPerSecond)
	if w.Sweep {
		return fmt.Sprintf("%14s %13s %10.3f %9.3f %9.3f %11.3f %10.2f %11s %11s",
			w.whole(float64(r.Params.Size())), iterations, r.P50/microsecond, r.P99/microsecond, r.P999/microsecond,
			r.Overall.Latency/microsecond, r.Overall.BytesPerSecond/mebibyte, rate, r.Params.Layout)
	}
	switch {
	case !r.Final:
		name = "[thread 0]"
	case !w.FinalOnly:
		name = "Final:"
	}
	return fmt.Sprintf("%s %*s %10.3f %9.3f %9.3f %11.2f %10.2f %11s %11s",
		name, max(27-utf8.RuneCountInString(name), 0), iterations, r.Percentile/microsecond, r.Recent.Latency/microsecond, r.Overall.Latency/microsecond,
		r.Recent.BytesPerSecond/mebibyte, r.Overall.BytesPerSecond/mebibyte, w.whole(r.Recent.MessagesPerSecond), rate)
}

// Marks follow the numbers of a row, where scripts that count fields ignore them.
func Marks(r bench.Result) (text string) {
	if r.Params.Verify && r.Final {
		text += "  verified"
	}
	if r.Model {
		text += "  (model timing)"
	}
	return text
}

func (w *tableWriter) whole(v float64) string {
	digits := strconv.FormatFloat(v, 'f', 0, 64)
	for at := len(digits) - 3; w.Thousands && at > 0; at -= 3 {
		digits = digits[:at] + "," + digits[at:]
	}
	return digits
}
