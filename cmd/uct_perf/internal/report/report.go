// Package report writes the results of uct_perf: as ucx_perftest's table, as its
// CSV, or as JSON. Every format marks the timings of a software model.
package report

import (
	"encoding/csv"
	"encoding/json"
	"io"
	"strconv"
	"strings"

	"github.com/gouct/gouct/cmd/uct_perf/internal/bench"
)

// A Writer writes results, final or not. names are those of the test's line in
// each batch file.
type Writer interface {
	Write(names []string, r bench.Result) error
}

// Options shape a table or CSV.
type Options struct {
	// BatchFiles are the base names of the batch files.
	BatchFiles []string
	// FinalOnly says that no interim results will come.
	FinalOnly bool
	// Thousands separates the thousands of whole numbers in a table.
	Thousands bool
	// Sweep gives each size a row, with three percentiles.
	Sweep bool
	// Banner puts the description of the test above a table.
	Banner bool
	// SomeModel says that some result will be a model's.
	SomeModel bool
	// MixedRanks says that the percentile's rank is not the same in all results.
	MixedRanks bool
}

const (
	microsecond = 1e-6
	// mebibyte is what ucx_perftest calls MB.
	mebibyte = 1 << 20
)

// ModelNote explains the mark on a model's timings.
const ModelNote = "software model: its timings say nothing about a card's"

type csvWriter struct {
	out *csv.Writer
	Options
	started bool
}

// NewCSV returns a writer of ucx_perftest's columns. Those that Options add
// follow them.
func NewCSV(w io.Writer, o Options) Writer { return &csvWriter{out: csv.NewWriter(w), Options: o} }

func (w *csvWriter) Write(names []string, r bench.Result) error {
	var header, row []string
	add := func(name, value string) { header, row = append(header, name), append(row, value) }
	number := func(name string, v float64, decimals int) { add(name, strconv.FormatFloat(v, 'f', decimals, 64)) }
	for i, file := range w.BatchFiles {
		add(inert(file), inert(names[i]))
	}
	add("iterations", strconv.FormatUint(r.Iterations, 10))
	percentile := "percentile_lat"
	if !w.MixedRanks {
		percentile = rank(r) + "_" + percentile
	}
	number(percentile, r.Percentile/microsecond, 3)
	number("avg_lat", r.Recent.Latency/microsecond, 3)
	number("overall_lat", r.Overall.Latency/microsecond, 3)
	number("avg_bw", r.Recent.BytesPerSecond/mebibyte, 2)
	number("overall_bw", r.Overall.BytesPerSecond/mebibyte, 2)
	number("avg_mr", r.Recent.MessagesPerSecond, 0)
	number("overall_mr", r.Overall.MessagesPerSecond, 0)
	if w.Sweep {
		add("size", strconv.Itoa(r.Params.Size()))
		add("layout", string(r.Params.Layout))
		number("p50_lat", r.P50/microsecond, 3)
		number("p99_lat", r.P99/microsecond, 3)
		number("p99.9_lat", r.P999/microsecond, 3)
	}
	if w.MixedRanks {
		add("percentile_rank", rank(r))
	}
	if w.SomeModel {
		add("timing", timing(r))
	}
	if w.started {
		return w.out.WriteAll([][]string{row})
	}
	w.started = true
	return w.out.WriteAll([][]string{header, row})
}

// inert keeps a spreadsheet from running text as a formula.
func inert(text string) string {
	if strings.IndexAny(text, "=+-@") == 0 {
		return "'" + text
	}
	return text
}

// rank has one decimal, as in ucx_perftest, or as many as it needs.
func rank(r bench.Result) string {
	text := strconv.FormatFloat(r.Params.Percentile, 'f', -1, 64)
	if !strings.Contains(text, ".") {
		text += ".0"
	}
	return text
}

func timing(r bench.Result) string {
	if r.Model {
		return "model"
	}
	return "real"
}

// A Record is a result as JSON.
type Record struct {
	Names             []string `json:"names,omitempty"`
	Test              string   `json:"test"`
	Transport         string   `json:"transport"`
	Device            string   `json:"device"`
	Timing            string   `json:"timing"`
	Layout            string   `json:"layout,omitempty"`
	Threads           int      `json:"threads,omitempty"`
	Size              int      `json:"size"`
	Blocks            int      `json:"blocks,omitempty"`
	Outstanding       int      `json:"outstanding"`
	Verified          bool     `json:"verified"`
	TagOffload        bool     `json:"tag_offload"`
	Iterations        uint64   `json:"iterations"`
	Seconds           float64  `json:"seconds"`
	Latency           float64  `json:"latency_usec"`
	P50               float64  `json:"p50_usec"`
	P99               float64  `json:"p99_usec"`
	P999              float64  `json:"p999_usec"`
	BytesPerSecond    float64  `json:"bytes_per_sec"`
	MessagesPerSecond float64  `json:"messages_per_sec"`
}

type jsonWriter struct{ out *json.Encoder }

// NewJSON returns a writer of one Record a line, for each final result.
func NewJSON(w io.Writer) Writer { return jsonWriter{json.NewEncoder(w)} }

func (w jsonWriter) Write(names []string, r bench.Result) error {
	if !r.Final {
		return nil
	}
	p := &r.Params
	return w.out.Encode(Record{
		Names: names, Test: p.Test.Name, Transport: p.Transport, Device: p.Device, Timing: timing(r),
		Layout: string(p.Layout), Threads: p.Threads, Size: p.Size(), Blocks: p.Blocks, Outstanding: p.Window(), Verified: p.Verify, TagOffload: p.TagOffload,
		Iterations: r.Iterations, Seconds: r.Elapsed.Seconds(), Latency: r.Overall.Latency / microsecond,
		P50: r.P50 / microsecond, P99: r.P99 / microsecond, P999: r.P999 / microsecond,
		BytesPerSecond: r.Overall.BytesPerSecond, MessagesPerSecond: r.Overall.MessagesPerSecond,
	})
}
