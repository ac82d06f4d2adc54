package soak

import (
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// The active messages of the soak.
const (
	stampedID uct.AmID = iota
	fetchedID
)

// pollingAPI runs the soak through package uct.
type pollingAPI struct {
	*actor
	attr   uct.Attributes
	random *rand.Rand
	kept   [16]uct.Kept
	tags   *tagReceiver
}

func newPollingAPI(a *actor, c casting) *pollingAPI {
	iface := a.node.Interface
	p := &pollingAPI{actor: a, attr: iface.Attributes(), random: rand.New(rand.NewPCG(c.Seed, 0))}
	a.check(iface.SetHandler(stampedID, p.handle), "setting a handler")
	if p.attr.Tag.MaxReceives > 0 {
		p.tags = newTagReceiver(p)
	}
	return p
}

func (p *pollingAPI) handle(m uct.Message) {
	p.receive(m.Data)
	switch p.random.IntN(32) {
	case 0:
		m.Enough()
	case 1:
		kept := &p.kept[p.random.IntN(len(p.kept))]
		p.release(kept)
		*kept = m.Keep()
	}
}

func (p *pollingAPI) release(kept *uct.Kept) {
	if kept.Data != nil {
		p.intact(kept.Data)
		kept.Release()
		*kept = uct.Kept{}
	}
}

func (p *pollingAPI) open(e *end) (offer, error) {
	err := provide(e, p.node.Domain)
	if err != nil {
		return offer{}, err
	}
	c := &endpoint{
		end: e, attr: p.attr, region: e.local.(*uct.Region), queues: oneIn(e.random, 2),
		lanes: map[*lane]bool{}, offers: map[stamp]uct.RendezvousID{},
	}
	if c.ep, err = p.node.Interface.NewEndpoint(uct.EndpointConfig{OnFailure: c.failed}); err != nil {
		return offer{}, err
	}
	e.carrier = c
	key, err := e.window.(*uct.Region).PackKey()
	return offer{c.ep.Address(), key}, err
}

func (p *pollingAPI) close() error {
	p.tags.stop()
	err := p.node.Interface.Close()
	for i := range p.kept {
		p.release(&p.kept[i])
	}
	return errors.Join(err, p.tags.close())
}

// An endpoint carries one end through package uct.
type endpoint struct {
	*end
	ep     *uct.Endpoint
	attr   uct.Attributes
	region *uct.Region // of the lanes' buffers
	key    *uct.RemoteKey
	// queues says that operations without resources wait in the endpoint's queue,
	// rather than try again.
	queues              bool
	connected, aborting bool
	failures            int
	lanes               map[*lane]bool
	offers              map[stamp]uct.RendezvousID
}

func (p *endpoint) connect(o offer) (err error) {
	if p.key, err = p.node.Domain.UnpackKey(o.Key); err != nil {
		return err
	}
	err = p.ep.Connect(o.Address)
	p.connected = err == nil
	return err
}

func (p *endpoint) start() {
	for i := range p.Lanes {
		p.spawn(p.slot(i), (*lane).run)
	}
}

func (p *endpoint) failed(_ *uct.Endpoint, err error) {
	p.failures++
	if p.failures > 1 {
		p.fault("OnFailure ran again, with: %v", err)
	}
	if p.connected && !errors.Is(err, ucs.ErrPeerFailed) && !errors.Is(err, ucs.ErrRemoteAccess) && !errors.Is(err, ucs.ErrUnreachable) {
		p.fault("connection %d failed with an error that no fault explains: %v", p.Connection, err)
	}
}

func (p *endpoint) abort() {
	p.aborting = oneIn(p.random, 2)
	if !p.aborting {
		p.cancel()
	}
}

func (p *endpoint) cancel() {
	if oneIn(p.random, 2) {
		p.check(p.ep.Close(), "Close")
	} else if p.ep.Err() == nil {
		p.check(p.ep.Flush(uct.FlushCancel, nil), "FlushCancel")
	}
}

func (p *endpoint) err() error { return p.ep.Err() }

func (p *endpoint) describe() string {
	waits := map[string]int{}
	for l := range p.lanes {
		waits[l.awaits]++
	}
	return fmt.Sprintf("%+v waits for %v after %+v", p.plan, waits, p.ep.Counters())
}

func (p *endpoint) close() error {
	err := p.ep.Close()
	for range 2 { // a lane may have to find out that it has ended
		for _, l := range slices.Collect(maps.Keys(p.lanes)) {
			l.wake()
		}
		p.node.Worker.Progress() // for operations that had finished at once
	}
	if p.key != nil {
		err = errors.Join(err, p.key.Close())
	}
	return err
}

// run is a lane's loop.
func (l *lane) run() (err error) {
	for err == nil && !l.draining.Load() {
		if d := l.rest(l.slot); d > 0 {
			l.nap(d)
		}
		switch n := l.random.IntN(256); {
		case l.aborting:
			l.cancel() // from a callback
			return l.ep.Err()
		case n == 0:
			l.ep.Purge()
		case n == 1:
			err = l.ep.Probe()
		case n < 100:
			err = l.sendBurst()
		default:
			err = l.writeAndRead()
		}
	}
	if err != nil {
		return err
	}
	return l.flush(uct.FlushRemote)
}
