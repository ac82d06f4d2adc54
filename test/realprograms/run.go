package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/gouct/gouct/test/internal/bench"
)

// patience is how much longer than its time a run may take.
const patience = 30 * time.Second

// compare fills in the pairs of c.
func (o options) compare(c *comparison) (err error) {
	runs := 0
	turn := func(socket bool) (sample, error) {
		runs++
		j := job{Contender: c.contender.name, Row: c.row.name, Socket: socket, Bulk: o.bulk, Verify: o.verify}
		j.Time = o.time * time.Duration(max(c.row.stretch, 1))
		if o.profiles != "" {
			side := map[bool]string{true: "socket", false: "gouct"}[socket]
			j.Profile = filepath.Join(o.profiles, fmt.Sprintf("%s.%s.%d", strings.ReplaceAll(c.name(), "/", "-"), side, runs))
		}
		return o.runOnce(c.row, j)
	}
	turns := []func(*pair) error{func(p *pair) (err error) { p.ours, err = turn(false); return err }}
	if c.row.maxP99 == 0 {
		turns = append(turns, func(p *pair) (err error) { p.socket, err = turn(true); return err })
	}
	// Only figures for shared memory are worth the wait for CPUs that stay put.
	attempts := 1
	if !c.contender.network && o.pairs > 1 {
		attempts = bench.AttemptsPerPair
	}
	measure := func() (bench.Distance, error) { return bench.MeasureDistance([2]int(o.cpus)) }
	c.pairs, c.distance, err = bench.Pairs(o.pairs, attempts, measure, turns...)
	return err
}

// runOnce starts a server and a client, lets them warm up, and times them.
func (o options) runOnce(r row, j job) (s sample, err error) {
	ctx, cancel := context.WithTimeoutCause(context.Background(), 2*j.Time+patience, errors.New("the run hung"))
	defer cancel()
	n, err := newNetwork(o.isolate, r.roundTrip, o.cpus)
	if err != nil {
		return s, err
	}
	defer func() { err = errors.Join(err, n.close()) }()

	var started []*process
	defer func() {
		// The processes are killed, so they print only what went wrong before that.
		hung := context.Cause(ctx)
		for _, p := range started {
			_ = p.cmd.Process.Signal(syscall.SIGSTOP) // neither is to see the other die
		}
		cancel()
		for _, p := range started {
			_ = p.cmd.Wait()
			if err != nil && p.stderr.Len() > 0 {
				err = fmt.Errorf("%w\nthe %s: %s", err, p.role, bytes.TrimSpace(p.stderr.Bytes()))
			}
		}
		if err != nil {
			err = errors.Join(hung, err)
		}
	}()
	j.Host = n.serverAddress
	for _, end := range []struct {
		role string
		host *host
	}{{"server", n.server}, {"client", n.client}} {
		p, err := start(ctx, end.role, end.host, r, j)
		if err != nil {
			return s, err
		}
		started = append(started, p)
		if err := p.out.Decode(&j.Address); err != nil {
			return s, fmt.Errorf("the %s did not get ready: %w", p.role, err)
		}
	}
	time.Sleep(j.Time / 3)
	for _, p := range started {
		if _, err := p.in.Write([]byte{0}); err != nil {
			return s, fmt.Errorf("the %s has gone: %w", p.role, err)
		}
	}
	for i, u := range []*usage{&s.server, &s.client} {
		if err := started[i].out.Decode(u); err != nil {
			return s, fmt.Errorf("the %s gave no result: %w", started[i].role, err)
		}
	}
	return s, nil
}

// A process does a job.
type process struct {
	role   string
	cmd    *exec.Cmd
	in     io.Writer
	out    *json.Decoder
	stderr bytes.Buffer
}

func start(ctx context.Context, role string, h *host, r row, j job) (*process, error) {
	if j.Profile != "" {
		j.Profile += "." + role + ".pprof"
	}
	encoded, err := json.Marshal(j)
	if err != nil {
		return nil, err
	}
	p := &process{role: role, cmd: exec.CommandContext(ctx, "/proc/self/exe")}
	p.cmd.Env = append(os.Environ(), jobVariable+"="+string(encoded))
	if r.procs > 0 {
		p.cmd.Env = append(p.cmd.Env, fmt.Sprint("GOMAXPROCS=", r.procs))
	}
	p.cmd.Stderr, p.cmd.SysProcAttr = &p.stderr, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	in, inErr := p.cmd.StdinPipe()
	out, outErr := p.cmd.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	p.in, p.out = in, json.NewDecoder(out)
	return p, h.do(p.cmd.Start)
}
