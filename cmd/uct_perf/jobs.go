package main

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/gouct/gouct/cmd/uct_perf/internal/bench"
	"github.com/gouct/gouct/cmd/uct_perf/internal/report"
	"github.com/gouct/gouct/uct/catalog"
)

// sweepTime is how long each size of a sweep runs, unless flags say otherwise.
const sweepTime = 200 * time.Millisecond

// runJobs runs the tests of the command line and the batch files. As in
// ucx_perftest, one that fails does not stop the others.
func (c *command) runJobs(connect func() (*bench.Client, error)) (err error) {
	jobs, err := expand(c.job, c.batchFiles)
	if err != nil {
		return err
	}
	// A lone test that cannot run should not use up the server.
	if len(c.batchFiles) == 0 {
		if err := cmp.Or(c.Check(), c.checkTransport()); err != nil {
			return err
		}
	}
	client, err := connect()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, client.Close()) }()
	out := c.newWriter(jobs)
	for _, j := range jobs {
		if err := c.runJob(client, j, out); err != nil {
			if len(j.names) > 0 {
				err = fmt.Errorf("%s: %w", strings.Join(j.names, "/"), err)
			}
			if client.Broken() {
				return err
			}
			c.fail(err)
		}
	}
	return nil
}

func (j *job) checkTransport() (err error) {
	if j.Transport != "" {
		_, err = catalog.Find(j.Transport)
	}
	return err
}

func (c *command) runJob(client *bench.Client, j job, out report.Writer) error {
	if j.absent != nil {
		return j.absent
	}
	if looksLikeThousands(j.Sizes) {
		c.notef("-s gives %d pieces of %d bytes in all: its commas do not separate thousands", len(j.Sizes), j.Size())
	}
	j.Tails = c.json || c.sweep != nil
	if c.sweep != nil && j.Duration == 0 && !j.counted {
		j.Duration = sweepTime
	}
	if j.Test.Scattered() && j.Duration == 0 && !j.counted {
		j.Duration = blocksTime
	}
	if j.Duration > 0 && !j.counted {
		j.Iterations = 0
	}
	if c.sweep == nil {
		return c.runTest(client, j, out)
	}
	// A sweep covers the part of its range that the transport takes.
	var refusals []error
	for _, size := range c.sweep {
		j.Sizes = []int{size}
		if err := c.runTest(client, j, out); errors.Is(err, errors.ErrUnsupported) {
			refusals = append(refusals, err)
		} else if err != nil {
			return err
		}
	}
	switch len(refusals) {
	case len(c.sweep):
		return refusals[0]
	case 0:
	default:
		c.notef("the sweep left out %d of its sizes: %v", len(refusals), refusals[0])
	}
	return nil
}

func (c *command) runTest(client *bench.Client, j job, out report.Writer) error {
	var interim func(bench.Result)
	if !c.finalOnly && c.sweep == nil {
		interim = func(r bench.Result) { _ = out.Write(j.names, r) } // the final write reports a fault
	}
	result, err := client.Run(j.Params, interim)
	if err != nil {
		return err
	}
	if used := result.Params.Transport + "/" + result.Params.Device; j.Transport == "" && used != c.chosen {
		c.chosen = used
		c.notef("the transport is %s; -x chooses another", used)
	}
	return out.Write(j.names, result)
}

func (c *command) newWriter(jobs []job) report.Writer {
	o := report.Options{
		FinalOnly: c.finalOnly, Thousands: c.thousands, Sweep: c.sweep != nil,
		Banner:     c.loopback && len(c.batchFiles) == 0,
		MixedRanks: slices.ContainsFunc(jobs, func(j job) bool { return j.Percentile != jobs[0].Percentile }),
	}
	for _, file := range c.batchFiles {
		o.BatchFiles = append(o.BatchFiles, filepath.Base(file))
	}
	switch {
	case c.json:
		return report.NewJSON(c.stdout)
	case c.csv:
		o.SomeModel = namesModel(jobs)
		return report.NewCSV(c.stdout, o)
	}
	return report.NewTable(c.stdout, o)
}

// namesModel reports whether some job runs on a model, which only its name opens.
func namesModel(jobs []job) bool {
	devices := map[string]bool{}
	for _, j := range jobs {
		devices[j.Device] = true
	}
	delete(devices, "")
	return slices.ContainsFunc(slices.Collect(maps.Keys(devices)), catalog.IsModel)
}

// blocksTime takes the place of the default count, since an iteration moves thousands of blocks.
const blocksTime = 3 * time.Second
