package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/gouct/gouct/test/internal/bench"
	"github.com/gouct/gouct/test/sidebyside/internal/workload"
)

const surveyPairs = 3

func (o options) chosenSweeps() []sweep {
	return slices.DeleteFunc(slices.Clone(sweeps), func(s sweep) bool {
		return o.rows != nil && !o.rows.MatchString(s.name()) || o.size > 0 && (o.size < s.least || o.size > s.most)
	})
}

// A finding is a sweep's comparisons, by rising size. It has none if it did not run.
type finding struct {
	sweep
	points []comparison
}

// runSurvey goes on past a sweep that cannot run, and fails at the end.
func (o options) runSurvey(ucx string) error {
	thresholds, err := readThresholds()
	if err != nil {
		return err
	}
	var findings []finding
	var errs []error
	for _, s := range o.chosenSweeps() {
		t := trial{options: o, sweep: s, ucxPath: ucx, sizes: s.sizes(thresholds)}
		if o.size > 0 {
			t.sizes = []int{o.size}
		}
		start := time.Now()
		points, err := t.compare(o.rows != nil)
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", s.name(), err))
		}
		findings = append(findings, finding{s, points})
		fmt.Fprintf(os.Stderr, "%4.1f s, %s: %s", time.Since(start).Seconds(), s.peer(), finding{s, points}.gridLine())
	}
	page := fmt.Sprintf("%s. Medians of up to %d pairs of %v.\n", describeMachine(ucx), o.pairs, o.sample) +
		surveyMarkdown(findings) + "\n" + lossTable(findings)
	fmt.Print(page)
	if o.rows != nil {
		fmt.Print("\n" + surveyTable(findings))
	}
	if o.out != "" {
		errs = append(errs, o.write("survey.md", page), o.write("survey-losses.md", lossTable(findings)),
			o.write("survey-figures.md", bench.WithoutTargets(surveyTable(findings))), o.plotSurvey(findings))
	}
	return errors.Join(errs...)
}

// plotSurvey draws the charts again, for blocking calls on Go slices.
func (o options) plotSurvey(findings []finding) (err error) {
	for _, ch := range charts {
		var curves [][]comparison
		for _, f := range findings {
			if f.test == ch.test && f.api == workload.Tagged && f.variant == goMemory && len(f.points) > 1 {
				curves = append(curves, f.points)
			}
		}
		ch.title = "Blocking calls on Go slices. " + ch.title
		if curves != nil {
			err = errors.Join(err, o.write("survey-"+ch.file, ch.svg(curves)))
		}
	}
	return err
}

// A trial times one sweep. Each run of a program covers all the sizes.
type trial struct {
	options
	sweep
	ucxPath string
	sizes   []int
	// last is what the peer took in its last run.
	last results
}

// clearWin is the ratio above which the survey takes one pair's word.
const clearWin = 1.3

// compare times all sizes once, and then only those that are in doubt: near a miss,
// or beside a cliff. Unlike a row it keeps pairs at either distance, since waiting for one
// would take too long. It drops a pair during which the CPUs moved, while it has attempts to spare.
func (t *trial) compare(thorough bool) ([]comparison, error) {
	points := make([]comparison, len(t.sizes))
	for i, size := range t.sizes {
		points[i].row = row{link: t.link, size: size, layout: t.layoutFor(size)}
	}
	attempts := t.pairs * bench.AttemptsPerPair
	for attempt := range attempts {
		var open []*comparison
		t.sizes = nil
		for i := range points {
			if p := &points[i]; len(p.pairs) == 0 || len(p.pairs) < t.pairs && (thorough || inDoubt(points, i, t.pairs)) {
				open, t.sizes = append(open, p), append(t.sizes, p.row.size)
			}
		}
		if len(open) == 0 {
			break
		}
		var ours results
		d, err := bench.InTurn(func() (bench.Distance, error) { return bench.MeasureDistance(t.cpus) }, attempt%2 == 0,
			func() (err error) { ours, err = t.run(t.ours); return err },
			func() (err error) { t.last, err = t.run(t.theirs); return err })
		if err != nil {
			return nil, err
		}
		if d == bench.Both && attempts-attempt > t.pairs {
			continue
		}
		for _, p := range open {
			name := strconv.Itoa(p.row.size)
			p.distance, p.pairs = p.distance.With(d), append(p.pairs, pair{t.last[name], ours[name]})
		}
	}
	return points, nil
}

// inDoubt reports whether the rest of the pairs could change what is said of a size.
func inDoubt(points []comparison, i, pairs int) bool {
	ratios := points[i].sorted(pair.ratio)
	misses, _ := slices.BinarySearch(ratios, 1)
	decided := ratios[0] >= clearWin || 2*max(misses, len(ratios)-misses) > pairs
	return !decided || i > 0 && isCliff(points[i-1], points[i]) || i+1 < len(points) && isCliff(points[i], points[i+1])
}

func (t *trial) run(prepare func() (program, error)) (results, error) {
	p, err := prepare()
	if err != nil {
		return nil, err
	}
	times, err := p.run(t.link, t.cpus)
	for _, size := range t.sizes {
		if err == nil && times[strconv.Itoa(size)] == 0 {
			err = fmt.Errorf("%s printed no result for %d bytes", p.path, size)
		}
	}
	return times, err
}

func (t *trial) ours() (program, error) {
	if t.api != "" {
		return order{t.job(t.api), t.profile}.program()
	}
	return t.perfOn(t.link)
}

func (t *trial) perfOn(l link) (program, error) {
	r := row{link: l, variant: t.variant}
	return t.batch(r.forOurs(program{path: t.perf}), func(int) string {
		return fmt.Sprintf("--duration %v -w 1e9", t.sample) // which warms up for half as long
	})
}

func (t *trial) theirs() (program, error) {
	switch t.peer() {
	case rcPeer:
		return t.perfOn(rc)
	case socketPeer:
		return order{Job: t.job(workload.Socket)}.program()
	}
	r := row{link: t.link, layout: t.layoutFor(0)}
	p := r.forUCX(program{path: t.ucxPath})
	// With no memory hooks it starts 0.4 s sooner. These transports cache no registration.
	p.env = append(p.env, "UCX_MEM_EVENTS=no")
	if t.variant == goMemory {
		// Ordinary pages, which malloc fills: unwritten ones would all be one frame.
		p.env = append(p.env, "UCX_ALLOC_PRIO=heap", "UCX_CMA_ALLOC=heap", "MALLOC_PERTURB_=165")
	}
	return t.batch(p, func(size int) string {
		n := max(1, int(float64(t.sample)/t.expected(size)))
		return fmt.Sprintf("-n %d -w %d", n, max(1, n/4))
	})
}

// expected is how many nanoseconds one of UCX's iterations should take. It has no
// flag that ends a test after some time.
func (t *trial) expected(size int) float64 {
	ns := t.last[strconv.Itoa(size)]
	if ns == 0 {
		ns = roughly(t.link, size)
	}
	if strings.HasSuffix(t.test, "_lat") {
		return 2 * ns
	}
	return ns
}

// batch gives a perf program one test for each size. It runs the first size twice, so that
// no result includes the start of the process.
func (t *trial) batch(p program, length func(size int) string) (program, error) {
	var lines strings.Builder
	add := func(name string, size int) {
		fmt.Fprintf(&lines, "%s -t %s -s %d %s %s", name, t.test, size, length(size), t.flags)
		if l := t.layoutFor(size); l != "" {
			lines.WriteString(" -D " + l)
		}
		lines.WriteString("\n")
	}
	add("warm-up", t.sizes[0])
	for _, size := range t.sizes {
		add(strconv.Itoa(size), size)
	}
	path := filepath.Join("/run", "sizes") // the runner's own mount
	p.args = append(p.args, "-f", "-v", "-b", path)
	return p, os.WriteFile(path, []byte(lines.String()), 0o600)
}

func (t *trial) job(api workload.API) workload.Job {
	job := workload.Job{
		API: api, Loop: t.loop, Transport: t.link.name, Host: "127.0.0.1",
		Sizes: t.sizes, Senders: t.senders, GoMemory: t.variant == goMemory, Sample: t.sample,
	}
	switch t.link {
	case tcp:
		job.Device = "lo"
	case tls:
		job.Transport, job.Device, job.TLS = tcp.name, "lo", true
	case xdp:
		job.Device, job.Host = vethName, vethServer
	}
	if t.api == workload.UCPNet && api == workload.Socket {
		job.Transport = tcp.name // which is what the program had before
	}
	if t.test == "" && t.most > 1 && t.loop != workload.Allocate && t.loop != workload.Register {
		job.WorkingSet = workingSet
	}
	return job
}
