package bench

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"
)

// A message is one line of JSON on the control connection. A conversation goes:
//
//	client                     server
//	Hello                      Hello
//	  Params and Address         Address, or Refusal   for each test
//	  Key                        Key
//	    Round                      (empty)             for each round: both are ready
//	    (empty)                    (empty)                             both have flushed
//	  End                        (empty)               both have checked
//	Bye
//
// Either may send Failure at any time, which ends it.
type message struct {
	Hello   string  `json:",omitempty"`
	Params  *Params `json:",omitempty"`
	Address []byte  `json:",omitempty"`
	Key     []byte  `json:",omitempty"`
	Refusal string  `json:",omitempty"`
	Round   uint64  `json:",omitempty"`
	End     bool    `json:",omitempty"`
	Bye     bool    `json:",omitempty"`
	Failure string  `json:",omitempty"`
}

const (
	greeting   = "uct_perf 1"
	maxMessage = 1 << 20
	// lastWords is how long a side whose endpoint has failed listens for the
	// peer's own account, which says more.
	lastWords = 200 * time.Millisecond
)

var (
	errBye        = errors.New("the client has finished")
	errOutOfOrder = errors.New("the peer sent a message out of turn")
)

// control is the connection between the two processes of a test.
type control struct {
	conn     net.Conn
	peer     string
	patience time.Duration // for the last words
	// ctx ends with the conversation, and its cause says why.
	ctx  context.Context
	end  context.CancelCauseFunc
	done chan struct{} // the reader has returned

	inbox chan message
	mu    sync.Mutex
	wake  context.CancelFunc // ends the wait of receive
}

func newControl(conn net.Conn, peer string) *control {
	c := &control{conn: conn, peer: peer, patience: lastWords, done: make(chan struct{}), inbox: make(chan message, 4), wake: func() {}}
	c.ctx, c.end = context.WithCancelCause(context.Background())
	go func() {
		defer close(c.done)
		c.end(c.read())
	}()
	return c
}

func (c *control) read() error {
	lines := bufio.NewScanner(c.conn)
	lines.Buffer(nil, maxMessage)
	for lines.Scan() {
		var m message
		switch err := json.Unmarshal(lines.Bytes(), &m); {
		case err != nil:
			return fmt.Errorf("the %s is not this version of uct_perf: %w", c.peer, err)
		case m.Failure != "":
			return fmt.Errorf("the %s failed: %s", c.peer, m.Failure)
		case m.Bye:
			return errBye
		case len(c.inbox) == cap(c.inbox):
			return errOutOfOrder
		}
		c.mu.Lock()
		c.inbox <- m
		c.wake()
		c.mu.Unlock()
	}
	if err := lines.Err(); err != nil {
		return c.lost(err)
	}
	return c.lost(errors.New("it closed the connection"))
}

func (c *control) lost(err error) error { return fmt.Errorf("the %s is gone: %w", c.peer, err) }

func (c *control) send(m message) error {
	if err := json.NewEncoder(c.conn).Encode(m); err != nil {
		return c.explain(c.lost(err))
	}
	return nil
}

// receive returns the next message. Meanwhile it keeps s, if any, serving the
// peer. A timeout of zero is none.
func (c *control) receive(s side, timeout time.Duration) (message, error) {
	ctx, wake := context.WithCancel(c.ctx)
	defer wake()
	if timeout > 0 {
		defer time.AfterFunc(timeout, wake).Stop()
	}
	c.mu.Lock()
	c.wake = wake
	if len(c.inbox) > 0 {
		wake()
	}
	c.mu.Unlock()
	if s != nil {
		s.await(ctx)
	}
	<-ctx.Done()
	select {
	case m := <-c.inbox:
		return m, nil
	default:
		c.end(fmt.Errorf("the %s has not answered for %v", c.peer, timeout))
		return message{}, context.Cause(c.ctx)
	}
}

// ask sends m and returns the peer's next message.
func (c *control) ask(m message, s side, timeout time.Duration) (message, error) {
	if err := c.send(m); err != nil {
		return message{}, err
	}
	return c.receive(s, timeout)
}

// explain returns why the conversation ended, if it ends soon, and else err.
func (c *control) explain(err error) error {
	select {
	case <-c.ctx.Done():
		return context.Cause(c.ctx)
	case <-time.After(c.patience):
		return err
	}
}

// abort ends the conversation because of err, and returns the best account.
func (c *control) abort(err error) error {
	if !errors.Is(err, errCorrupt) {
		err = c.explain(err)
	}
	_ = json.NewEncoder(c.conn).Encode(message{Failure: err.Error()}) // the peer may be gone
	c.end(err)
	return err
}

func (c *control) close() error {
	err := c.conn.Close()
	<-c.done
	return err
}
