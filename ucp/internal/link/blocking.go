package link

import "context"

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

func (b Blocking) Write(p []byte) (n int, err error) {
	ended := b.until(Out, func() bool {
		for n < len(p) {
			var room int
			room, err = b.Link.Room(len(p) - n)
			if err != nil || room <= 0 {
				return err != nil
			}
			room = min(room, len(p)-n)
			err = b.Link.Write(p[n:][:room], nil)
			if err != nil {
				return true
			}
			n += room
		}
		var pending int
		pending, err = b.Link.Pending()
		return pending == 0 || err != nil
	})
	if ended != nil {
		return n, ended
	}
	return n, err
}
