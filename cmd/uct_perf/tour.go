package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/gouct/gouct/cmd/uct_perf/internal/bench"
	"github.com/gouct/gouct/cmd/uct_perf/internal/report"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/catalog"
)

// A stop is one test of the tour.
type stop struct {
	test   string
	layout bench.Layout
	size   int
}

var stops = []stop{
	{"am_lat", bench.Short, 8}, {"am_bw", bench.Short, 8}, {"am_bw", bench.Bcopy, 512}, {"am_bw", bench.Zcopy, 512},
	{"put_lat", bench.Short, 8}, {"put_bw", bench.Zcopy, 64 << 10}, {"get", bench.Bcopy, 8}, {"get_bw", bench.Zcopy, 64 << 10},
	{"fadd", bench.Short, 8}, {"cswap", bench.Short, 8}, {"tag_lat", bench.Auto, 8}, {"tag_bw", bench.Auto, 64 << 10},
}

const stopTime = 20 * time.Millisecond

// runTour runs some checked tests on each transport, in loopback.
func (c *command) runTour() error {
	say := c.printf
	if c.json {
		say = func(string, ...any) {}
	}
	say("A tour of this machine's transports. Each is its own peer, and every byte is checked.\n")
	var skipped []string
	for _, transport := range catalog.All() {
		devices, err := tourDevices(transport)
		if err != nil {
			skipped = append(skipped, fmt.Sprintf("  %-9s %v\n", transport.Name(), err))
		}
		for _, device := range devices {
			title := transport.Name() + "/" + device.Name
			if device.Model {
				title += " (" + report.ModelNote + ")"
			}
			say("\n%s\n  %-8s %-6s %7s %11s %10s %10s\n", title, "test", "layout", "bytes", "operations", "usec each", "MB/s")
			if err := c.visit(transport.Name(), device.Name); err != nil {
				c.fail(fmt.Errorf("%s/%s: %w", transport.Name(), device.Name, err))
			}
		}
	}
	if len(skipped) > 0 {
		say("\nNot run:\n%s", strings.Join(skipped, ""))
	}
	say("\nuct_perf -h shows how to measure between two processes; uct_info lists all devices.\n")
	return nil
}

// tourDevices returns a transport's models, and one real device if it has any.
func tourDevices(transport uct.Transport) (chosen []uct.Device, err error) {
	if catalog.OnlyByName(transport) {
		return nil, errors.New("it attaches a program to a network interface, so it runs only when named")
	}
	devices, err := catalog.Devices(transport)
	if err != nil {
		return nil, err
	}
	// The tour has no reason to listen on a network.
	if i := slices.IndexFunc(devices, func(d uct.Device) bool { return d.Name == "lo" }); i >= 0 {
		devices = devices[i : i+1]
	}
	var reason error
	hasReal := false
	for _, d := range devices {
		switch {
		case d.Unusable != nil:
			reason = fmt.Errorf("%s: %w", d.Name, d.Unusable)
		case d.Model || !hasReal:
			chosen, hasReal = append(chosen, d), hasReal || !d.Model
		}
	}
	if len(chosen) == 0 {
		return nil, reason
	}
	return chosen, nil
}

func (c *command) visit(transport, device string) error {
	for _, s := range stops {
		p := bench.Defaults()
		p.Transport, p.Device, p.Layout, p.Sizes = transport, device, s.layout, []int{s.size}
		p.Verify, p.Tails, p.Duration, p.Timeout = true, c.json, stopTime, 5*time.Second
		var err error
		p.Test, err = bench.FindTest(s.test)
		if err != nil {
			return err
		}
		r, err := bench.Loopback().Run(p, nil)
		switch {
		case errors.Is(err, errors.ErrUnsupported): // some cards have no atomics
		case err != nil:
			return fmt.Errorf("%s %s: %w", s.test, s.layout, err)
		case c.json:
			if err := report.NewJSON(c.stdout).Write(nil, r); err != nil {
				return err
			}
		default:
			// In loopback an iteration is one operation, even in a ping-pong.
			each := r.Elapsed.Seconds() / float64(r.Iterations)
			c.printf("  %-8s %-6s %7d %11d %10.3f %10.2f%s\n",
				s.test, s.layout, s.size, r.Iterations, each*1e6, float64(s.size)/each/(1<<20), report.Marks(r))
		}
	}
	return nil
}
