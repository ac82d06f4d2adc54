package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"time"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/catalog"
)

// A side is one process's half of a test.
type side interface {
	address() []byte
	// connect returns the key to this side's memory, if the test needs one. In
	// loopback it is given the side's own address.
	connect(peer []byte) (key []byte, err error)
	// aim readies the operations, for the memory that the peer's key opens.
	aim(key []byte) error
	// longestRound returns the most operations that a round may have.
	longestRound() uint64
	// model reports whether the device is a software model.
	model() bool
	// prepare readies a round of n operations, which the peer may then start.
	prepare(n uint64)
	// run does this side's part of the round, and flushes it.
	run(m *meter, n uint64) error
	// check follows a round that both sides have flushed.
	check(n uint64) error
	// await serves the peer until ctx ends.
	await(ctx context.Context)
	close() error
}

// An opener opens a side, and fills in what p leaves to the transport. The side
// gives up when ctx ends.
type opener func(ctx context.Context, p *Params, r role) (side, error)

func openSide(ctx context.Context, p *Params, r role) (side, error) {
	if err := p.Check(); err != nil {
		return nil, err
	}
	if p.threads() > 1 {
		return openThreads(ctx, p, r)
	}
	return openThread(ctx, p, r)
}

func openThread(ctx context.Context, p *Params, r role) (side, error) {
	transport, err := catalog.Find(p.Transport)
	if err != nil {
		return nil, err
	}
	p.Transport = transport.Name()
	if transport.Capabilities().Medium == uct.Sockets && p.Device == "" && r == loopback {
		p.Device = "lo" // the default would listen on the network
	}
	transport, err = p.configure(transport)
	if err != nil {
		return nil, err
	}
	open := openUCT
	if p.byTransfers() {
		open = openTransfers
	} else if p.Test.Layer == UCP {
		open = openUCP
	}
	s, err := open(ctx, transport, p, r)
	if err != nil && p.Device == "" && r == loopback {
		if models := catalog.Models(transport); len(models) > 0 {
			err = fmt.Errorf("%w; -d %s runs the software model", err, models[0])
		}
	}
	return s, err
}

// configure gives a transport the settings that p has for it.
func (p *Params) configure(t uct.Transport) (_ uct.Transport, err error) {
	if p.TagOffload {
		t, err = catalog.WithTagOffload(t)
	}
	if err == nil && p.Path != (Path{}) {
		t, err = catalog.WithPath(t, devx.PathOptions{GID: p.Path.GID, SL: p.Path.SL, TrafficClass: p.Path.TrafficClass})
	}
	if err == nil && len(p.ModelTraits) > 0 {
		t, err = catalog.WithModel(t, p.ModelTraits)
	}
	return t, err
}

// A Client runs tests, one at a time.
type Client struct {
	control *control // nil for loopback
	open    opener
	closed  bool
}

// Loopback returns a client that is its own peer.
func Loopback() *Client { return &Client{open: openSide} }

// NewClient greets the server at the other end of conn, which it takes over.
func NewClient(conn net.Conn, timeout time.Duration) (*Client, error) {
	c := newControl(conn, "server")
	reply, err := c.ask(message{Hello: greeting}, nil, timeout)
	if err == nil && reply.Hello != greeting {
		err = errors.New("the server is not this version of uct_perf")
	}
	if err != nil {
		return nil, errors.Join(err, c.close())
	}
	return &Client{control: c, open: openSide}, nil
}

// Broken reports whether the server is lost, so that no further test can run.
func (c *Client) Broken() bool { return c.context().Err() != nil }

// Close lets the server go. Closing twice does nothing.
func (c *Client) Close() error {
	if c.control == nil || c.closed {
		return nil
	}
	c.closed = true
	var err error
	if !c.Broken() {
		err = c.control.send(message{Bye: true})
	}
	return errors.Join(err, c.control.close())
}

func (c *Client) context() context.Context {
	if c.control == nil {
		return context.Background()
	}
	return c.control.ctx
}

// Run runs a test. It calls report, if that is set, once a second meanwhile. The
// error matches errors.ErrUnsupported if the transport lacks the operation or
// the size.
func (c *Client) Run(p Params, report func(Result)) (Result, error) {
	if p.Transport != "" || p.Test.Layer != UCP {
		return c.runOn(p, report)
	}
	if err := p.Check(); err != nil {
		return Result{}, err
	}
	errs := []error{errors.New("no transport can run the test")}
	for _, p.Transport = range preferred {
		result, err := c.runOn(p, report)
		if _, unstarted := errors.AsType[startError](err); !unstarted || c.Broken() {
			return result, err
		}
		errs = append(errs, fmt.Errorf("%s: %w", p.Transport, err))
	}
	return Result{}, errors.Join(errs...)
}

// preferred are the transports that a UCP test tries if none is named.
var preferred = []string{"shm", "rc_mlx5", "rc_verbs", "tcp"}

// A startError is that of a test which never began.
type startError struct{ error }

func (e startError) Unwrap() error { return e.error }

func (c *Client) runOn(p Params, report func(Result)) (_ Result, err error) {
	r := client
	if c.control == nil {
		r = loopback
	}
	named := p.Device
	s, err := c.open(c.context(), &p, r)
	if err != nil {
		return Result{}, startError{err}
	}
	defer func() { err = errors.Join(err, s.close()) }()
	t := &trial{c, s, &p}
	peer, err := t.propose(named)
	if err != nil {
		return Result{}, startError{err}
	}
	result, err := t.measure(peer, report)
	if err != nil && c.control != nil {
		err = c.control.abort(err)
	}
	return result, err
}

// A trial is a client's run of one test.
type trial struct {
	client *Client
	side   side
	params *Params
}

// ask returns the server's answer to m. In loopback that is m itself.
func (t *trial) ask(m message) (message, error) {
	if t.client.control == nil {
		return m, nil
	}
	return t.client.control.ask(m, t.side, t.params.Timeout)
}

// propose returns the peer's address. The server gets the device that the user
// named, if any: its best may have another name than this side's.
func (t *trial) propose(device string) ([]byte, error) {
	p := *t.params
	p.Device = device
	reply, err := t.ask(message{Params: &p, Address: t.side.address()})
	if err == nil && reply.Address == nil {
		err = fmt.Errorf("the server cannot run the test: %s", reply.Refusal)
	}
	return reply.Address, err
}

func (t *trial) connect(peer []byte) error {
	key, err := t.side.connect(peer)
	if err != nil {
		return err
	}
	reply, err := t.ask(message{Key: key})
	if err != nil {
		return err
	}
	return t.side.aim(reply.Key)
}

func (t *trial) measure(peer []byte, report func(Result)) (Result, error) {
	if err := t.connect(peer); err != nil {
		return Result{}, err
	}
	warmupTime := maxWarmupTime
	if d := t.params.Duration; d > 0 {
		warmupTime = min(warmupTime, d/2)
	}
	if err := t.ramp(t.newMeter(nil), t.params.Warmup, warmupTime, 2); err != nil {
		return Result{}, err
	}
	if t.params.threads() > 1 {
		report = nil // the threads agree on a count only when a round ends
	}
	m, n := t.newMeter(report), cmp.Or(t.params.Iterations, math.MaxInt64)
	var err error
	if t.params.Duration > 0 {
		err = t.ramp(m, n, t.params.Duration, 32)
	} else {
		err = t.iterate(m, n)
	}
	if err != nil {
		return Result{}, err
	}
	if _, err := t.ask(message{End: true}); err != nil {
		return Result{}, err
	}
	result := m.result()
	result.Final = true
	return result, nil
}

func (t *trial) newMeter(report func(Result)) *meter {
	return &meter{ctx: t.client.context(), subject: Result{Params: *t.params, Model: t.side.model()}, report: report}
}

const maxWarmupTime = 100 * time.Millisecond

// ramp runs up to total iterations in about the given time. The peer must know
// each batch's length beforehand, so they start at one and grow by a factor.
func (t *trial) ramp(m *meter, total uint64, limit time.Duration, factor uint64) error {
	start := time.Now()
	for n := min(1, total); n > 0; {
		before := time.Now()
		if err := t.iterate(m, n); err != nil {
			return err
		}
		left := limit - time.Since(start)
		if left < limit/10 {
			break
		}
		total -= n
		fit := float64(n) * float64(left) / float64(max(time.Since(before), 1))
		n = min(total, uint64(min(float64(n*factor), fit)))
	}
	return nil
}

// iterate runs n iterations, in as few rounds as the slots allow.
func (t *trial) iterate(m *meter, n uint64) error {
	for n > 0 {
		count := min(n, t.side.longestRound())
		t.side.prepare(count)
		if _, err := t.ask(message{Round: count}); err != nil {
			return err
		}
		if err := t.side.run(m, count); err != nil {
			return err
		}
		if _, err := t.ask(message{}); err != nil {
			return err
		}
		if err := t.side.check(count); err != nil {
			return err
		}
		m.reportIfDue()
		n -= count
	}
	return nil
}
