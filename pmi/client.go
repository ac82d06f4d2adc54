package pmi

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/gouct/gouct/ucs"
)

// MaxValue is the most bytes in a value.
const MaxValue = 4 << 20

// ErrNotFound means that a rank had not put a key by the last Barrier.
var ErrNotFound = errors.New("no such key")

var errClosed = fmt.Errorf("pmi client: %w", ucs.ErrClosed)

// A Client is a process's connection to its launcher. It is safe for any number
// of goroutines, but a launcher serves one call at a time, so all wait while one
// is in Barrier.
type Client struct {
	rank, size int
	launcher   *launcher // nil in a job of one

	turn    chan struct{} // held by the running call
	closing context.Context
	close   context.CancelFunc
	own     map[string][]byte
	broken  error
}

// Connect joins the job that the environment describes. A process that has a
// launcher can do so once.
func Connect(ctx context.Context) (*Client, error) {
	c, err := connect(ctx, os.Getenv)
	if err != nil {
		return nil, fmt.Errorf("join the job: %w", err)
	}
	return c, nil
}

func newClient(rank, size int, l *launcher) *Client {
	c := &Client{rank: rank, size: size, launcher: l, turn: make(chan struct{}, 1), own: map[string][]byte{}}
	c.closing, c.close = context.WithCancel(context.Background())
	return c
}

// Rank returns this process's number, from 0 to Size-1.
func (c *Client) Rank() int { return c.rank }

// Size returns the number of processes in the job.
func (c *Client) Size() int { return c.size }

// do runs call in its turn, under a context that Close ends too.
func (c *Client) do(ctx context.Context, call func(context.Context) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case c.turn <- struct{}{}:
		defer func() { <-c.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if c.broken != nil {
		return c.broken
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(c.closing, cancel)()
	err := call(ctx)
	if err != nil && c.closing.Err() != nil {
		return errClosed
	}
	return err
}

// vital passes on the result of a call that the job cannot do without: once one
// has stopped half way, the ranks are out of step.
func (c *Client) vital(what string, err error) error {
	if err == nil {
		return nil
	}
	c.broken = fmt.Errorf("%w: an earlier pmi %s did not finish: %v", ucs.ErrCanceled, what, err) //nolint:errorlint // that call's context is not this one's
	return fmt.Errorf("pmi %s: %w", what, err)
}

// Put publishes a value under a key of this rank's. Both may hold any bytes, and
// a key can be put once. Other ranks can get it after the next Barrier. If ctx
// ends part way, the client is good only for Close.
func (c *Client) Put(ctx context.Context, key string, value []byte) error {
	if len(value) > MaxValue {
		return &ucs.LimitError{What: "the length of a pmi value", Need: len(value), Limit: MaxValue}
	}
	return c.do(ctx, func(ctx context.Context) error {
		if _, ok := c.own[key]; ok {
			return fmt.Errorf("%w: the pmi key %q was put already", ucs.ErrInvalid, key)
		}
		c.own[key] = bytes.Clone(value)
		if c.launcher == nil {
			return nil
		}
		return c.vital("put", c.launcher.putValue(ctx, entryName(c.rank, key), value))
	})
}

// Get returns the value that a rank put under key, or ErrNotFound. It does not
// wait for the value to be put.
func (c *Client) Get(ctx context.Context, rank int, key string) (value []byte, err error) {
	if rank < 0 || rank >= c.size {
		return nil, fmt.Errorf("%w: there is no rank %d in a job of %d", ucs.ErrInvalid, rank, c.size)
	}
	err = c.do(ctx, func(ctx context.Context) (err error) {
		if rank != c.rank {
			value, err = c.launcher.getValue(ctx, entryName(rank, key))
		} else if own, ok := c.own[key]; ok {
			value = append([]byte{}, own...)
		} else {
			err = ErrNotFound
		}
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("pmi get %q of rank %d: %w", key, rank, err)
	}
	return value, nil
}

// Barrier returns when every rank has called it. The values that they put before then can
// be fetched with Get. If ctx ends first, the client can only be closed.
func (c *Client) Barrier(ctx context.Context) error {
	return c.do(ctx, func(ctx context.Context) error {
		if c.launcher == nil {
			return nil
		}
		return c.vital("barrier", c.launcher.barrier(ctx))
	})
}

// Close interrupts the calls in progress, and tells the launcher that this rank has
// finished successfully. If a Put or Barrier was left unfinished, Close only disconnects.
// mpiexec treats that as a failure of the job, as it does an exit without Close. Closing
// twice does nothing.
func (c *Client) Close() error {
	c.close()
	c.turn <- struct{}{}
	defer func() { <-c.turn }()
	broken := c.broken
	c.broken = errClosed
	if c.launcher == nil || errors.Is(broken, errClosed) {
		return nil
	}
	return c.launcher.close(broken == nil)
}
