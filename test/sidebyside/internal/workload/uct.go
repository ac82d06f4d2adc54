package workload

import (
	"errors"
	"runtime"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/catalog"
)

// uctStack is the polling API.
type uctStack struct {
	*side
	worker *uct.Worker
	domain *uct.Domain
	iface  *uct.Interface

	// The handler reads each message where it lies, and counts it.
	arrived int
	err     error
}

func openUCT(s *side) (stack, error) {
	transport, err := catalog.Find(s.Transport)
	if err != nil {
		return nil, err
	}
	k := &uctStack{side: s}
	if k.domain, err = transport.Open(s.Device); err != nil {
		return nil, err
	}
	if k.worker, err = uct.NewWorker(); err != nil {
		return nil, errors.Join(err, k.domain.Close())
	}
	if k.iface, err = k.domain.OpenInterface(k.worker, uct.InterfaceConfig{}); err == nil {
		err = k.iface.SetHandler(activeID, k.handle)
	}
	if err != nil {
		return nil, errors.Join(err, k.Close())
	}
	return k, nil
}

func (k *uctStack) handle(m uct.Message) {
	in := slots{size: len(m.Data), moves: k.WorkingSet > 0}
	k.arrived++
	if k.err == nil {
		k.err = in.read(m.Data)
	}
}

func (k *uctStack) Close() error { return errors.Join(k.worker.Close(), k.domain.Close()) }

func (k *uctStack) allocate(size int, access uct.Access) (memory, error) {
	return k.domain.Allocate(size, access)
}

func (k *uctStack) register(buf []byte, access uct.Access) (memory, error) {
	return k.domain.Register(buf, access)
}

// open leaves what it made to the worker's Close if it fails.
func (k *uctStack) open(local memory) (channel, error) {
	c := &endpoints{uctStack: k}
	for range k.Senders {
		ep, err := k.iface.NewEndpoint(uct.EndpointConfig{})
		if err != nil {
			return nil, err
		}
		peer, err := k.control.swap(ep.Address())
		if err == nil {
			err = ep.Connect(peer)
		}
		if err != nil {
			return nil, err
		}
		c.all = append(c.all, ep)
	}
	if !k.Loop.isOneSided() {
		return c, nil
	}
	c.region = local.(*uct.Region)
	key, err := c.region.PackKey()
	if err == nil {
		key, err = k.control.swap(key)
	}
	if err == nil {
		c.key, err = k.domain.UnpackKey(key)
	}
	return c, err
}

// endpoints are taken in turn.
type endpoints struct {
	*uctStack
	all    []*uct.Endpoint
	turn   int
	region *uct.Region
	key    *uct.RemoteKey
	done   ucs.Completion
	old    uint64
}

func (c *endpoints) next() *uct.Endpoint {
	c.turn++
	if c.turn == len(c.all) {
		c.turn = 0
	}
	return c.all[c.turn]
}

// retry posts an operation as soon as there is room.
func (c *endpoints) retry(post func() error) error {
	for polls := 1; ; polls++ {
		if err := post(); !errors.Is(err, ucs.ErrNoResource) {
			return err
		}
		c.worker.Progress()
		if polls%1024 == 0 {
			runtime.Gosched() // connections are made on goroutines
		}
	}
}

func (c *endpoints) send(buf []byte) error {
	ep := c.next()
	return c.retry(func() error {
		_, err := ep.AmBcopy(activeID, len(buf), func(dst []byte) int { return copy(dst, buf) })
		return err
	})
}

func (c *endpoints) receive(count int, _ *slots) error {
	err := c.worker.ProgressUntil(background, func() bool { return c.arrived >= count || c.all[0].Err() != nil })
	if c.arrived < count {
		return errors.Join(err, c.all[0].Err())
	}
	c.arrived -= count
	return c.err
}

func (c *endpoints) access(loop Loop, buf []byte, offset int) error {
	ep, at := c.next(), uint64(offset)
	err := c.retry(func() error {
		switch loop {
		case Get:
			return ep.GetZcopy(buf, c.region, c.key, at, &c.done)
		case FetchAdd:
			return ep.AtomicFetch64(uct.AtomicAdd, 1, c.key, at, &c.old, &c.done)
		}
		return ep.PutZcopy(buf, c.region, c.key, at, &c.done)
	})
	if err == nil && loop == PutFlush {
		err = ep.Flush(uct.FlushRemote, &c.done)
	}
	if err != nil {
		return err
	}
	return ep.Await(background, &c.done)
}

func (c *endpoints) flush() error {
	if err := c.iface.Flush(uct.FlushRemote, &c.done); err != nil {
		return err
	}
	return c.all[0].Await(background, &c.done)
}

func (*endpoints) expose(Loop, int, *slots) error { return nil }

func (c *endpoints) Close() (err error) {
	for _, ep := range c.all {
		err = errors.Join(err, ep.Close())
	}
	return err
}
