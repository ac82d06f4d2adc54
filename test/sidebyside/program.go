package main

import (
	"bytes"
	"context"
	"encoding/csv"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"
)

// A program is uct_perf, ucx_perftest or a workload, with the flags of a test.
type program struct {
	path      string
	args, env []string
}

const runTimeout = time.Minute

// results are the nanoseconds that a message took, by the name of the batch file's
// line. A lone test has no name.
type results map[string]float64

// run runs a server and a client, each on its CPU. On a model, one process has both CPUs.
func (p program) run(l link, cpus [2]int) (results, error) {
	ctx, cancel := context.WithTimeout(context.Background(), runTimeout)
	defer cancel()
	if l.model {
		alone, out := p.command(ctx, localSpace, fmt.Sprintf("%d,%d", cpus[0], cpus[1]))
		if err := alone.Run(); err != nil {
			return nil, p.failure("client", err, out)
		}
		return p.results(out)
	}
	spaces, host := [2]string{localSpace, localSpace}, localServer
	if l.veth {
		if err := needVeth(); err != nil {
			return nil, err
		}
		spaces, host = [2]string{serverSpace, clientSpace}, vethServer
	}
	server, serverOut := p.command(ctx, spaces[0], strconv.Itoa(cpus[0]))
	client, clientOut := p.command(ctx, spaces[1], strconv.Itoa(cpus[1]), host)
	if err := server.Start(); err != nil {
		return nil, err
	}
	serverCtx, serverEnded := context.WithCancel(ctx)
	served := make(chan error, 1)
	go func() { served <- server.Wait(); serverEnded() }()

	err := awaitListener(serverCtx, server.Process.Pid)
	if err == nil {
		err = client.Run()
	}
	if err != nil {
		cancel()
	}
	serverErr := <-served
	switch {
	case err != nil && clientOut.Len() > 0:
		return nil, p.failure("client", err, clientOut)
	case err != nil || serverErr != nil:
		return nil, p.failure("server", errors.Join(serverErr, err), serverOut)
	}
	return p.results(clientOut)
}

func (p program) results(clientOut *bytes.Buffer) (results, error) {
	times, err := parseResults(clientOut.String())
	if err != nil {
		return nil, p.failure("client", err, clientOut)
	}
	return times, nil
}

func (p program) failure(who string, err error, out *bytes.Buffer) error {
	return fmt.Errorf("the %s of %s: %w: %s", who, p.path, err, bytes.TrimSpace(out.Bytes()))
}

// command runs under ip netns exec, which mounts the /sys in which UCX looks for
// network interfaces.
func (p program) command(ctx context.Context, space, cpus string, host ...string) (*exec.Cmd, *bytes.Buffer) {
	cmd := exec.CommandContext(ctx, "ip", slices.Concat([]string{"netns", "exec", space, p.path, "-c", cpus}, host, p.args)...)
	out := new(bytes.Buffer)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), p.env...), out, out
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd, out
}

// listening matches a line of /proc/net/tcp for a listener on port 13337.
var listening = regexp.MustCompile(`:3419 0+:0000 0A`)

// awaitListener does not connect, since ucx_perftest takes its first caller for
// the client.
func awaitListener(ctx context.Context, pid int) error {
	for ctx.Err() == nil {
		for _, table := range []string{"tcp", "tcp6"} {
			if sockets, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", pid, table)); listening.Match(sockets) {
				return nil
			}
		}
		time.Sleep(2 * time.Millisecond)
	}
	return errors.New("it never listened")
}

// parseResults reads the CSV that all the programs print.
func parseResults(out string) (results, error) {
	reader := csv.NewReader(strings.NewReader(out))
	reader.FieldsPerRecord, reader.LazyQuotes = -1, true // UCX logs to the same stream
	lines, err := reader.ReadAll()
	if err != nil {
		return nil, err
	}
	var header []string
	times := results{}
	for _, line := range lines {
		if slices.Contains(line, "overall_mr") {
			header = line
		} else if len(line) == len(header) {
			times.add(header, line)
		}
	}
	if len(times) == 0 {
		return nil, errors.New("it printed no result")
	}
	return times, nil
}

// add takes the rate or the latency, whichever has more digits.
func (r results) add(header, line []string) {
	figure := func(column string) (v float64) {
		if at := slices.Index(header, column); at >= 0 {
			v, _ = strconv.ParseFloat(line[at], 64) // zero is no result
		}
		return v
	}
	name := ""
	if header[0] != "iterations" {
		name = line[0]
	}
	if rate, ns := figure("overall_mr"), 1000*figure("overall_lat"); ns > rate {
		r[name] = ns
	} else if rate > 0 {
		r[name] = 1e9 / rate
	}
}
