// Realprograms times unmodified net/http and grpc-go, and raw echoes and streams,
// over gouct and over the kernel's sockets. Client and server are two processes.
// docs/tools.md describes its method and flags.
//
//	go -C test/realprograms run . [-quick] [-rows REGEXP] [-transports shm,tcp]
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gouct/gouct/test/internal/bench"
)

type options struct {
	rows       *regexp.Regexp
	transports []string
	pairs      int
	time       time.Duration
	cpus       []int
	bulk       int
	verify     bool
	isolate    bool
	profiles   string
	out        string
	list       bool
}

func parseOptions() (options, error) {
	o := options{rows: regexp.MustCompile(""), cpus: []int{0, 1}, transports: []string{"shm", "tcp"}}
	flag.Func("rows", "run only the rows whose names match this `regexp`", func(text string) (err error) {
		o.rows, err = regexp.Compile(text)
		return err
	})
	flag.Func("transports", "the `transports` to run, or all (default shm,tcp)", func(text string) error {
		o.transports = splitList(text)
		if slices.Equal(o.transports, []string{"all"}) {
			o.transports = nil
		}
		for _, name := range o.transports {
			if _, err := findContender(name); err != nil {
				return err
			}
		}
		return nil
	})
	flag.Func("cpus", "the `CPUs` that client and server share (default 0,1)", func(text string) (err error) {
		o.cpus, err = parseCPUs(text)
		return err
	})
	flag.BoolVar(&o.list, "list", false, "print the names of the rows")
	flag.IntVar(&o.pairs, "pairs", 5, "run each side this `many` times for a row")
	flag.DurationVar(&o.time, "time", 400*time.Millisecond, "how `long` each run is timed; slow rows take a few times as long")
	flag.IntVar(&o.bulk, "bulk", 1<<30, "the `bytes` that the latency rows transfer or allocate meanwhile")
	flag.BoolVar(&o.verify, "verify", false, "compare the bytes of every request, not only of each caller's first")
	flag.BoolVar(&o.isolate, "isolate", true, "give each run a network namespace; false uses this machine's loopback")
	flag.StringVar(&o.profiles, "cpuprofile", "", "write CPU profiles of both processes of every run to this `directory`")
	flag.StringVar(&o.out, "out", "", "write the table, without its targets, and a plot to this `directory`")
	quick := flag.Bool("quick", false, "change the defaults to -pairs 1 -time 200ms -bulk 268435456")
	flag.Parse()
	if *quick {
		o.pairs, o.time, o.bulk = 1, 200*time.Millisecond, 256<<20
		flag.Parse() // again, over those defaults
	}
	switch {
	case flag.NArg() > 0:
		return o, fmt.Errorf("%q is not a flag: to choose rows, use -rows", flag.Arg(0))
	case o.pairs < 1 || o.time <= 0 || o.bulk < 1:
		return o, errors.New("-pairs, -time and -bulk must be above zero")
	case len(o.chosen()) == 0:
		return o, fmt.Errorf("no row matches %q: -list prints them", o.rows)
	}
	return o, nil
}

func splitList(text string) []string {
	return strings.Fields(strings.ReplaceAll(strings.ToLower(text), ",", " "))
}

func parseCPUs(text string) (cpus []int, err error) {
	for _, field := range splitList(text) {
		cpu, err := strconv.Atoi(field)
		if err != nil || cpu < 0 || slices.Contains(cpus, cpu) {
			return nil, fmt.Errorf("%q is not the number of another CPU", field)
		}
		cpus = append(cpus, cpu)
	}
	if len(cpus) < 2 {
		return nil, errors.New("give two or more CPUs, such as 0,1")
	}
	return cpus, nil
}

// chosen returns the comparisons to make, which have no pairs yet.
func (o options) chosen() (all []comparison) {
	for _, c := range contenders {
		if o.transports != nil && !slices.Contains(o.transports, c.name) {
			continue
		}
		for _, r := range rows {
			next := comparison{contender: c, row: r}
			if c.runs(r) && o.rows.MatchString(next.name()) {
				all = append(all, next)
			}
		}
	}
	return all
}

func main() {
	status, err := run()
	if err != nil {
		fmt.Fprintln(os.Stderr, "realprograms:", err)
		status = 1
	}
	os.Exit(status)
}

func run() (status int, err error) {
	if encoded := os.Getenv(jobVariable); encoded != "" {
		return 0, doJob(encoded)
	}
	o, err := parseOptions()
	switch {
	case err != nil:
		return 0, err
	case o.list:
		for _, c := range o.chosen() {
			fmt.Println(c.name())
		}
		return 0, nil
	case o.isolate && !bench.IsInside():
		status, err = bench.RunInside(os.Args[1:])
		if err != nil {
			err = fmt.Errorf("%w; -isolate=false runs without them", err)
		}
		return status, err
	}
	return 0, o.measure()
}

// measure goes on past a row that cannot run, and fails at the end. A missed
// target is a result, not a failure.
func (o options) measure() error {
	if o.profiles != "" {
		if err := os.MkdirAll(o.profiles, 0o755); err != nil {
			return err
		}
	}
	page := fmt.Sprintf("%s. Medians of %d pairs of %v on CPUs %v. Each pair of figures is the socket's, then gouct's.\n\n%s",
		bench.Machine(), o.pairs, o.time, o.cpus, tableHeader())
	fmt.Print(page)
	var bars []bench.Bar
	var errs []error
	for _, c := range o.chosen() {
		if err := o.compare(&c); err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", c.name(), err))
		} else if c.row.maxP99 == 0 {
			bars = append(bars, bench.Bar{Name: c.name(), Ratio: bench.Median(c.pairs, c.ratio)})
		}
		fmt.Print(c.markdown())
		page += c.markdown()
	}
	if o.out != "" {
		errs = append(errs, bench.Write(o.out, "real-programs.md", bench.WithoutTargets(page)),
			bench.Write(o.out, "real-programs.svg", bench.RatioChart("How many times as fast as over a socket", bars)))
	}
	return errors.Join(errs...)
}
