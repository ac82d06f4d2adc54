package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/gouct/gouct/cmd/uct_perf/internal/bench"
	"github.com/gouct/gouct/pmi"
	"github.com/gouct/gouct/uct/tcp"
)

// Under mpiexec or srun, rank 0 is the server and rank 1 the client. The launcher
// carries only the server's address.
const (
	serverRank = 0
	hostKey    = "uct_perf.host"
	addressKey = "uct_perf.addresses"
	// routeTimeout is how long the client tries each address of the server.
	routeTimeout = 3 * time.Second
)

// playRank takes this process's part in a job of two.
func (c *command) playRank(ctx context.Context, job *pmi.Client) error {
	switch {
	case job.Size() != 2:
		return fmt.Errorf("a test takes 2 processes, but this job has %d", job.Size())
	case c.Test.Name == "" && len(c.batchFiles) == 0:
		return errors.New("a job needs a test: choose one with -t")
	}
	// A host's name may stand for several network namespaces, and the reverse.
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	space, _ := os.Readlink("/proc/self/ns/net")
	here := string(boot) + space
	if job.Rank() == serverRank {
		return c.serveRank(ctx, job, here)
	}
	if err := errors.Join(job.Put(ctx, hostKey, []byte(here)), job.Barrier(ctx), job.Barrier(ctx)); err != nil {
		return err
	}
	place, err := job.Get(ctx, serverRank, addressKey)
	if err != nil {
		return err
	}
	client, err := c.dialAny(place)
	if err != nil {
		return err
	}
	// The server waits for its client, so that must connect even with no test to run.
	err = c.runJobs(func() (*bench.Client, error) { return client, nil })
	return errors.Join(err, client.Close())
}

func (c *command) serveRank(ctx context.Context, job *pmi.Client, here string) error {
	if err := job.Barrier(ctx); err != nil {
		return err
	}
	there, err := job.Get(ctx, 1-serverRank, hostKey)
	if err != nil {
		return err
	}
	if c.listen == "" && string(there) == here && !c.ipv6 {
		c.listen = "127.0.0.1"
	}
	ln, err := c.listenOn(0)
	if err != nil {
		return err
	}
	place, err := placeOf(ln.Addr().(*net.TCPAddr))
	if err == nil {
		// srun does not end this rank when the other fails to arrive.
		err = errors.Join(ln.(*net.TCPListener).SetDeadline(time.Now().Add(c.Timeout)),
			job.Put(ctx, addressKey, place), job.Barrier(ctx))
	}
	if err != nil {
		return errors.Join(err, ln.Close())
	}
	// Both ranks share one output, which is the client's.
	return bench.Server{}.Serve(ln)
}

// everywhere starts the place of a listener on all addresses. Its advert follows.
const everywhere = "*"

// placeOf describes a listener for dialAny.
func placeOf(listener *net.TCPAddr) ([]byte, error) {
	if !listener.IP.IsUnspecified() {
		return []byte(listener.String()), nil
	}
	advert, err := tcp.Advertise(uint16(listener.Port))
	return append([]byte(everywhere), advert...), err
}

func (c *command) dialAny(place []byte) (*bench.Client, error) {
	advert, ok := bytes.CutPrefix(place, []byte(everywhere))
	if !ok {
		return c.dial(string(place), routeTimeout, 0)
	}
	routes, err := tcp.Routes(advert)
	errs := []error{errors.New("rank 0 cannot be reached: choose its address with --listen"), err}
	for _, route := range routes {
		client, err := c.dial(route.String(), routeTimeout, 0)
		if err == nil {
			return client, nil
		}
		errs = append(errs, err)
	}
	return nil, errors.Join(errs...)
}
