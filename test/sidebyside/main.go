// Sidebyside times uct_perf against UCX's ucx_perftest, and prints the table of
// docs/performance.md. docs/tools.md describes its method and flags.
//
//	go run ./test/sidebyside [-survey] [-rows REGEXP] [-out DIR]
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/gouct/gouct/test/internal/bench"
)

type options struct {
	rows      *regexp.Regexp
	pairs     int
	cpus      [2]int
	size      int
	ucx, perf string
	out       string
	list      bool

	survey  bool
	sample  time.Duration
	profile string
}

func parseOptions() (options, error) {
	o := options{cpus: [2]int{0, 1}}
	flag.Func("rows", "run only the rows whose names match this `regexp`, and no plots", func(text string) (err error) {
		o.rows, err = regexp.Compile(text)
		return err
	})
	flag.BoolVar(&o.list, "list", false, "print the names of the rows")
	flag.IntVar(&o.size, "size", 0, "run the rows with messages of this many `bytes` instead")
	flag.IntVar(&o.pairs, "pairs", 5, "run each program this `many` times for a row (3 in the survey)")
	flag.BoolVar(&o.survey, "survey", false, "time every operation at every size, instead of the rows with targets")
	flag.DurationVar(&o.sample, "sample", 15*time.Millisecond, "how `long` the survey times each size")
	flag.StringVar(&o.profile, "cpuprofile", "", "write profiles of the survey's last workload to `prefix`.client and .server")
	flag.Func("cpus", "the `CPUs` of the server and the client (default 0,1)", func(text string) error {
		if _, err := fmt.Sscanf(text, "%d,%d", &o.cpus[0], &o.cpus[1]); err != nil || o.cpus[0] == o.cpus[1] {
			return errors.New("give two different CPUs, such as 0,1")
		}
		return nil
	})
	flag.StringVar(&o.ucx, "ucx", "", "the `prefix` of an installed UCX (default: the one on PATH, or else conda-forge's)")
	flag.StringVar(&o.perf, "perf", "", "the `path` of uct_perf (default: build it)")
	flag.StringVar(&o.out, "out", "", "write the table, without its targets, and the plots to this `directory`")
	flag.Parse()
	if o.survey {
		o.pairs = surveyPairs
		flag.Parse() // again, over the survey's default
	}
	switch {
	case flag.NArg() > 0:
		return o, fmt.Errorf("%q is not a flag: to choose rows, use -rows", flag.Arg(0))
	case o.pairs < 1 || o.size < 0 || o.sample <= 0:
		return o, errors.New("-pairs, -size and -sample must be above zero")
	case len(o.names()) == 0:
		return o, fmt.Errorf("no row matches %q: -list prints them", o.rows)
	}
	return o, nil
}

func (o options) names() (names []string) {
	if o.survey {
		for _, s := range o.chosenSweeps() {
			names = append(names, s.name())
		}
		return names
	}
	for _, r := range o.chosenRows() {
		names = append(names, r.name())
	}
	return names
}

func (o options) chosenRows() (chosen []row) {
	for _, r := range rows {
		if o.rows != nil && !o.rows.MatchString(r.name()) {
			continue
		}
		if o.size > 0 {
			r.size = o.size
		}
		chosen = append(chosen, r)
	}
	return chosen
}

func main() {
	status, err := run()
	if err != nil {
		fmt.Fprintln(os.Stderr, "sidebyside:", err)
		status = 1
	}
	os.Exit(status)
}

func run() (status int, err error) {
	if job := os.Getenv(workloadVariable); job != "" {
		return 0, beWorkload(job, os.Args[1:])
	}
	o, err := parseOptions()
	switch {
	case err != nil:
		return 0, err
	case o.list:
		fmt.Println(strings.Join(o.names(), "\n"))
		return 0, nil
	case bench.IsInside():
		return 0, o.measure()
	}
	// The tools are fetched first: inside there is no network.
	ucx, err := findUCX(o.ucx)
	if err != nil {
		return 0, err
	}
	dir, err := os.MkdirTemp("", "sidebyside")
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if o.perf == "" {
		o.perf, err = buildPerf(dir)
	} else {
		o.perf, err = absolute(o.perf)
	}
	if err != nil {
		return 0, err
	}
	return bench.RunInside(slices.Concat(os.Args[1:], []string{"-ucx", filepath.Dir(filepath.Dir(ucx)), "-perf", o.perf}))
}

// measure goes on past a row that cannot run, and fails at the end. A missed
// target is a result, not a failure.
func (o options) measure() error {
	ucx, err := findUCX(o.ucx)
	if err != nil {
		return err
	}
	if err := setUpLoopback(); err != nil {
		return err
	}
	if o.survey {
		return o.runSurvey(ucx)
	}
	g := o.newRig(ucx)
	var table strings.Builder
	say := func(text string) { table.WriteString(text); fmt.Print(text) }
	say(fmt.Sprintf("%s. Medians of %d pairs, in nanoseconds a message.\n\n", describeMachine(ucx), o.pairs) + tableHeader("UCX"))
	var bars []bench.Bar
	var errs []error
	for _, r := range o.chosenRows() {
		c, err := g.compare(r, o.pairs)
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", r.name(), err))
		} else {
			bars = append(bars, bench.Bar{Name: r.name(), Ratio: c.median(pair.ratio)})
		}
		say(c.markdown())
	}
	if o.out == "" {
		return errors.Join(errs...)
	}
	errs = append(errs, o.write("table.md", bench.WithoutTargets(table.String())),
		o.write("ratios.svg", bench.RatioChart("How many times as fast as UCX", bars)))
	if o.rows == nil {
		errs = append(errs, o.plot(g))
	}
	return errors.Join(errs...)
}

func (o options) newRig(ucx string) rig {
	run := func(r row, p program) (float64, error) {
		times, err := p.run(r.link, o.cpus)
		return times[""], err
	}
	return rig{
		ucx: func(r row) (float64, error) {
			if r.variant == ownCopies {
				return r.copyBlocks(o.cpus[1])
			}
			return run(r, r.ucx(ucx))
		},
		ours: func(r row) (float64, error) {
			ns, err := run(r, r.ours(o.perf))
			return ns / r.perIteration(), err
		},
		distance: func() (bench.Distance, error) { return bench.MeasureDistance(o.cpus) },
	}
}

func (o options) plot(g rig) error {
	for _, ch := range charts {
		var curves [][]comparison
		for _, l := range []link{shm, tcp} {
			var points []comparison
			for _, r := range curve(l, ch.test) {
				c, err := g.compare(r, o.pairs)
				if err != nil {
					return fmt.Errorf("%s: %w", r.name(), err)
				}
				fmt.Fprintf(os.Stderr, "%s: %s, %s, %s\n", ch.file, r.name(), c.distance, bench.Times(c.median(pair.ratio)))
				points = append(points, c)
			}
			curves = append(curves, points)
		}
		if err := o.write(ch.file, ch.svg(curves)); err != nil {
			return err
		}
	}
	return nil
}

func (o options) write(name, text string) error { return bench.Write(o.out, name, text) }
