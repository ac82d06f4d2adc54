package ibv

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/ucs"
)

// kind is a type of object. Each depends only on later kinds, so a device is
// torn down in this order.
type kind uint8

const (
	kindMW kind = iota
	kindSharedQP
	kindQP
	kindAH
	kindSRQ
	kindMR
	kindCQ
	kindChannel
	kindXRCD
	kindPD
)

var kernelKinds = [...]uverbs.Kind{
	kindSharedQP: uverbs.QP, kindQP: uverbs.QP, kindAH: uverbs.AH, kindSRQ: uverbs.SRQ,
	kindMW: uverbs.MW, kindMR: uverbs.MR, kindCQ: uverbs.CQ, kindXRCD: uverbs.XRCD, kindPD: uverbs.PD,
}

func (k kind) String() string {
	if k == kindChannel {
		return "completion channel"
	}
	return kernelKinds[k].String()
}

// object is the life cycle that all of a context's objects share.
type object struct {
	ctx     *Context
	kind    kind
	id      uint64 // never reused; the kernel's events name the object by it
	handle  uint32
	parents []*object
	users   int
	subject Event // has the field set that points to this object, if events can

	// closed is set before locks are taken to destroy the object. So whoever
	// holds one of them and finds it clear may use the object's memory.
	closed  atomic.Bool
	locks   []*sync.Mutex
	release func() error // frees what user space holds; may be nil
}

// create runs build, which makes the kernel's object and sets o.handle, while
// the parents are kept from closing.
func (c *Context) create(o *object, k kind, parents []*object, build func() error) error {
	c.life.RLock()
	defer c.life.RUnlock()
	if c.closed {
		return c.errClosed()
	}
	o.ctx, o.kind, o.parents = c, k, parents
	if err := c.link(o); err != nil {
		return err
	}
	err := build()
	c.tree.Lock()
	defer c.tree.Unlock()
	if err != nil {
		o.unlink()
		return c.named(err)
	}
	c.objects[o.id] = o
	return nil
}

func (c *Context) link(o *object) error {
	c.tree.Lock()
	defer c.tree.Unlock()
	for _, p := range o.parents {
		if p.ctx != c {
			return invalid("a %v of %s cannot use an object of another context", o.kind, c.Name())
		}
		if err := p.check(); err != nil {
			return err
		}
	}
	for _, p := range o.parents {
		p.users++
	}
	c.lastID++
	o.id = c.lastID
	return nil
}

// unlink is called under the tree's lock.
func (o *object) unlink() {
	delete(o.ctx.objects, o.id)
	for _, p := range o.parents {
		p.users--
	}
}

func (o *object) check() error {
	if o.closed.Load() {
		return fmt.Errorf("%v: %w", o.kind, ucs.ErrClosed)
	}
	return nil
}

func (o *object) close() error {
	o.ctx.life.RLock()
	defer o.ctx.life.RUnlock()
	return o.destroy()
}

// destroy leaves the object open if the kernel refuses.
func (o *object) destroy() error {
	c := o.ctx
	c.tree.Lock()
	if o.users > 0 && !o.closed.Load() {
		defer c.tree.Unlock()
		return o.errBusy()
	}
	again := o.closed.Swap(true)
	c.tree.Unlock()
	if again {
		return nil
	}
	return c.named(o.locked(func() error {
		if o.kind != kindChannel {
			// EIO means that the device has been removed, and the object with it.
			if err := c.kernel.Destroy(kernelKinds[o.kind], o.handle); err != nil && !errors.Is(err, unix.EIO) {
				o.closed.Store(false)
				return err
			}
		}
		var err error
		if o.release != nil {
			err = o.release()
		}
		c.tree.Lock()
		defer c.tree.Unlock()
		o.unlink()
		return err
	}))
}

// locked runs f, if it is not nil, under the object's locks.
func (o *object) locked(f func() error) error {
	if f == nil {
		return nil
	}
	for _, l := range o.locks {
		l.Lock()
		defer l.Unlock()
	}
	return f()
}

// use runs f under the object's locks, unless the object is closed.
func (o *object) use(f func() error) error {
	return o.locked(func() error {
		if err := o.check(); err != nil {
			return err
		}
		return o.ctx.named(f())
	})
}

func (o *object) errBusy() error {
	for _, user := range o.ctx.objects {
		if slices.Contains(user.parents, o) {
			return fmt.Errorf("%v: %w: close its %v first, or the whole context", o.kind, ucs.ErrBusy, user.kind)
		}
	}
	return fmt.Errorf("%v: %w: another object is being made from it", o.kind, ucs.ErrBusy)
}

func (c *Context) closingOrder() []*object {
	c.tree.Lock()
	defer c.tree.Unlock()
	return slices.SortedFunc(maps.Values(c.objects), func(a, b *object) int {
		return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(b.id, a.id))
	})
}

// subjectOf returns an event that points to the object, or to nothing if that
// has been closed.
func (c *Context) subjectOf(id uint64) Event {
	c.tree.Lock()
	defer c.tree.Unlock()
	if o := c.objects[id]; o != nil {
		return o.subject
	}
	return Event{}
}
