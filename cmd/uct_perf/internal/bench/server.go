package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"sync"
	"time"

	"github.com/gouct/gouct/uct/catalog"
)

// A Server is the peer of one client, which tells it what to run.
type Server struct {
	// Transport, Device and the fields of Path, if set, replace the client's.
	Transport, Device string
	Path              Path
	// Accepted is called once there is a client, and Started for each test.
	Accepted func(client net.Addr)
	Started  func(p Params, model bool)

	open opener
}

// greetingTimeout is how long a connection may stay silent.
const greetingTimeout = 10 * time.Second

// Serve closes ln once a client has greeted it, and serves that client until it
// has finished. Other connections are dropped, and hold nothing up.
func (sv Server) Serve(ln net.Listener) error {
	c, err := acceptClient(ln)
	if err != nil {
		return err
	}
	return sv.serve(c)
}

func (sv Server) serve(c *control) (err error) {
	defer func() { err = errors.Join(err, c.close()) }()
	if sv.Accepted != nil {
		sv.Accepted(c.conn.RemoteAddr())
	}
	if sv.open == nil {
		sv.open = openSide
	}
	for err = c.send(message{Hello: greeting}); err == nil; {
		err = sv.serveTest(c)
	}
	if errors.Is(err, errBye) {
		return nil
	}
	return err
}

func acceptClient(ln net.Listener) (*control, error) {
	ctx, found := context.WithCancel(context.Background())
	var (
		greeters sync.WaitGroup
		first    sync.Once
		chosen   *control
	)
	greet := func(c *control) {
		stop := context.AfterFunc(ctx, func() { c.end(nil) })
		if m, err := c.receive(nil, greetingTimeout); err == nil && m.Hello == greeting && stop() {
			first.Do(func() { chosen, c = c, nil })
			_ = ln.Close() // ends the loop below
		}
		if c != nil {
			_ = c.close() // a stranger's
		}
	}
	for {
		conn, err := ln.Accept()
		if err == nil {
			greeters.Go(func() { greet(newControl(conn, "client")) })
			continue
		}
		found()
		greeters.Wait()
		if chosen == nil {
			return nil, err
		}
		return chosen, nil
	}
}

func (sv Server) serveTest(c *control) (err error) {
	m, err := c.receive(nil, 0)
	if err != nil {
		return err
	}
	if m.Params == nil {
		return c.abort(errOutOfOrder)
	}
	p := m.Params
	sv.override(p)
	p.host, _, _ = net.SplitHostPort(c.conn.LocalAddr().String()) // or else it is the loopback address
	s, err := sv.open(c.ctx, p, server)
	if err != nil {
		return c.send(message{Refusal: err.Error()})
	}
	defer func() { err = errors.Join(err, s.close()) }()
	key, err := s.connect(m.Address)
	if err != nil {
		if s.model() {
			err = fmt.Errorf("%w; a software model ends at its process, so run it with -l", err)
		}
		return c.send(message{Refusal: err.Error()})
	}
	if sv.Started != nil {
		sv.Started(*p, s.model())
	}
	if err := serveRounds(c, s, key); err != nil {
		return c.abort(err)
	}
	return nil
}

// override gives p the server's own transport and device. The client's device
// means nothing on another transport.
func (sv Server) override(p *Params) {
	if own, err := catalog.Find(sv.Transport); err == nil && own.Name() != p.Transport {
		p.Device = ""
	}
	if _, err := netip.ParseAddr(strings.TrimSpace(p.Path.GID)); err == nil {
		p.Path.GID = "" // unlike an index or an interface, an address is the client's alone
	}
	p.Device, _, _ = strings.Cut(p.Device, "@") // and so is one in a device's name
	p.Path = Path{cmp.Or(sv.Path.GID, p.Path.GID), cmp.Or(sv.Path.SL, p.Path.SL), cmp.Or(sv.Path.TrafficClass, p.Path.TrafficClass)}
	p.Transport, p.Device = cmp.Or(sv.Transport, p.Transport), cmp.Or(sv.Device, p.Device)
}

func serveRounds(c *control, s side, key []byte) error {
	m, err := c.ask(message{Address: s.address()}, s, 0)
	if err != nil {
		return err
	}
	if err := s.aim(m.Key); err != nil {
		return err
	}
	unread := &meter{ctx: c.ctx}
	for m, err = c.ask(message{Key: key}, s, 0); err == nil && !m.End; m, err = c.receive(s, 0) {
		if m.Round == 0 || m.Round > s.longestRound() {
			return errOutOfOrder
		}
		s.prepare(m.Round)
		if err := c.send(message{}); err != nil {
			return err
		}
		if err := s.run(unread, m.Round); err != nil {
			return err
		}
		if _, err := c.ask(message{}, s, 0); err != nil {
			return err
		}
		if err := s.check(m.Round); err != nil {
			return err
		}
	}
	if err != nil {
		return err
	}
	return c.send(message{})
}
