// Uct_perf measures the latency, bandwidth and message rate of gouct's
// transports. It has the tests, flags and output of UCX's ucx_perftest.
//
// With no arguments it runs a short, checked tour of every transport that this
// machine can run. For the rest, see uct_perf -h and docs/tools.md.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime/pprof"

	"github.com/spf13/pflag"

	"github.com/gouct/gouct/internal/cpu/affinity"
	"github.com/gouct/gouct/pmi"
)

// The exit statuses.
const (
	exitFailed = 1
	exitUsage  = 2
)

func main() { os.Exit(run(arguments(os.Args), os.Stdout, os.Stderr)) }

// arguments returns the command line without the program's name. Under the name
// ucx_perftest an empty one means a server, as scripts written for that program expect.
func arguments(argv []string) []string {
	if len(argv) == 1 && filepath.Base(argv[0]) == "ucx_perftest" {
		return []string{"--server"}
	}
	return argv[1:]
}

// A command is one run of the program.
type command struct {
	*options
	stdout, stderr io.Writer
	failed         bool
	chosen         string // the last transport that a test chose for itself
}

func run(args []string, stdout, stderr io.Writer) int {
	c := &command{stdout: stdout, stderr: stderr}
	var err error
	c.options, err = parseOptions(args)
	switch {
	case errors.Is(err, pflag.ErrHelp):
		c.printf("%s", usage())
	case err != nil:
		c.notef("%v\nRun uct_perf -h for the flags.", err)
		return exitUsage
	default:
		if err := c.run(); err != nil {
			c.fail(err)
		}
	}
	if c.failed {
		return exitFailed
	}
	return 0
}

func (c *command) run() error {
	if c.cpus != nil {
		if err := affinity.Pin(c.cpus); err != nil {
			return err
		}
	}
	if c.profile == "" {
		return c.play()
	}
	file, err := os.Create(c.profile)
	if err != nil {
		return err
	}
	err = pprof.StartCPUProfile(file)
	if err == nil {
		err = c.play()
		pprof.StopCPUProfile()
	}
	return errors.Join(err, file.Close())
}

// play takes the part that the command line gives this process.
func (c *command) play() error {
	switch {
	case c.loopback:
		return c.runJobs(beOwnPeer)
	case c.server != "":
		return c.runJobs(c.dialServer)
	case c.serves:
		return c.serve()
	}
	ctx, cancel := context.WithTimeout(context.Background(), c.Timeout)
	defer cancel()
	job, err := pmi.Connect(ctx)
	switch {
	case err != nil:
		return err
	case job.Size() > 1:
		// A rank that fails does not say goodbye, and so the launcher ends the other.
		if err := c.playRank(ctx, job); err != nil {
			return err
		}
	case c.tour:
		err = c.runTour()
	default:
		err = c.serve()
	}
	return errors.Join(err, job.Close())
}

func (c *command) printf(format string, args ...any) {
	if _, err := fmt.Fprintf(c.stdout, format, args...); err != nil && !c.failed {
		c.fail(err)
	}
}

func (c *command) notef(format string, args ...any) {
	_, _ = fmt.Fprintf(c.stderr, "uct_perf: "+format+"\n", args...) // nowhere is left to complain to
}

// fail reports an error that does not stop the command.
func (c *command) fail(err error) {
	c.failed = true
	c.notef("%v", err)
}
