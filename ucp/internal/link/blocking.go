package link

import (
	"cmp"
	"context"
)

// Blocking reads and writes a link as an ordinary connection, for the handshake. Its
// calls fail once Context has ended and the link has been woken.
type Blocking struct {
	Context context.Context
	Link    Link
}

// until sleeps until try returns true.
func (b Blocking) until(d Direction, try func() bool) error {
	for done := false; !done; {
		if b.Context.Err() != nil {
			return context.Cause(b.Context)
		}
		b.Link.Sleep(d, func() bool {
			done = try()
			return done
		})
	}
	return nil
}

func (b Blocking) Read(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	if b.Link.Readable() {
		if n, err := b.Link.Read(p); n > 0 || err != nil {
			return n, err
		}
	}
	return b.awaitRead(p)
}

func (b Blocking) awaitRead(p []byte) (n int, err error) {
	ended := b.until(In, func() bool {
		n, err = b.Link.Read(p)
		return n > 0 || err != nil
	})
	if ended != nil {
		return 0, ended
	}
	return n, err
}

func (b Blocking) Write(p []byte) (int, error) {
	if b.Context.Err() != nil {
		return 0, context.Cause(b.Context)
	}
	n, done, err := b.tryWrite(p, 0)
	if done {
		return n, err
	}
	return b.awaitWrite(p, n)
}

// tryWrite goes on from a count of bytes, and returns the new count. It is done once all have left
// the process, or the link has failed.
func (b Blocking) tryWrite(p []byte, n int) (written int, done bool, err error) {
	for n < len(p) {
		room, err := b.Link.Room(len(p) - n)
		if err != nil || room <= 0 {
			return n, err != nil, err
		}
		room = min(room, len(p)-n)
		if err := b.Link.Write(p[n:][:room], nil); err != nil {
			return n, true, err
		}
		n += room
	}
	pending, err := b.Link.Pending()
	return n, pending == 0 || err != nil, err
}

func (b Blocking) awaitWrite(p []byte, n int) (int, error) {
	var err error
	ended := b.until(Out, func() (done bool) {
		n, done, err = b.tryWrite(p, n)
		return done
	})
	return n, cmp.Or(ended, err)
}
