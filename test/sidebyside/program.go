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

// A program is uct_perf or ucx_perftest, with the flags of a test.
type program struct {
	path      string
	args, env []string
}

const runTimeout = time.Minute

// run runs a server and a client, each on its CPU, and returns the nanoseconds
// that a message took.
func (p program) run(veth bool, cpus [2]int) (float64, error) {
	ctx, cancel := context.WithTimeout(context.Background(), runTimeout)
	defer cancel()
	spaces, host := [2]string{localSpace, localSpace}, "127.0.0.1"
	if veth {
		spaces, host = [2]string{serverSpace, clientSpace}, vethServer
	}
	server, serverOut := p.command(ctx, spaces[0], cpus[0])
	client, clientOut := p.command(ctx, spaces[1], cpus[1], host)
	if err := server.Start(); err != nil {
		return 0, err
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
		return 0, p.failure("client", err, clientOut)
	case err != nil || serverErr != nil:
		return 0, p.failure("server", errors.Join(serverErr, err), serverOut)
	}
	ns, err := parseNanoseconds(clientOut.String())
	if err != nil {
		return 0, p.failure("client", err, clientOut)
	}
	return ns, nil
}

func (p program) failure(who string, err error, out *bytes.Buffer) error {
	return fmt.Errorf("the %s of %s: %w: %s", who, p.path, err, bytes.TrimSpace(out.Bytes()))
}

// command runs under ip netns exec, which mounts the /sys in which UCX looks for
// network interfaces.
func (p program) command(ctx context.Context, space string, cpu int, host ...string) (*exec.Cmd, *bytes.Buffer) {
	cmd := exec.CommandContext(ctx, "ip", slices.Concat([]string{"netns", "exec", space, p.path, "-c", strconv.Itoa(cpu)}, host, p.args)...)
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

// parseNanoseconds reads the message rate, the column with the most digits, from
// the CSV that both programs print.
func parseNanoseconds(out string) (float64, error) {
	reader := csv.NewReader(strings.NewReader(out))
	reader.FieldsPerRecord, reader.LazyQuotes = -1, true // UCX logs to the same stream
	lines, err := reader.ReadAll()
	if err != nil {
		return 0, err
	}
	if at := slices.IndexFunc(lines, func(l []string) bool { return l[0] == "iterations" }); at >= 0 {
		header := lines[at]
		column := slices.Index(header, "overall_mr")
		for _, line := range lines[at+1:] {
			if len(line) != len(header) || column < 0 {
				continue
			}
			if rate, err := strconv.ParseFloat(line[column], 64); err == nil && rate > 0 {
				return 1e9 / rate, nil
			}
		}
	}
	return 0, errors.New("it printed no result")
}
