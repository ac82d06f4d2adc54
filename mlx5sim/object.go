package mlx5sim

import "github.com/gouct/gouct/internal/mlx5/mlx5ifc"

// Two uids are not contexts: the kernel's own, and the mark of an object that
// every context may use.
const (
	kernelUID = 0
	sharedUID = 0xffff
)

// object is what all firmware objects have: a number, an owner, and the objects
// that must outlive it.
type object struct {
	num   uint32
	uid   uint16
	users int
	uses  []*object
}

func (o *object) base() *object { return o }

// release undoes what a kind of object did besides entering its table.
func (o *object) release() {}

type resource interface {
	comparable
	base() *object
	release()
}

// table numbers the objects of one kind. It reuses the number freed last, to
// catch software that confuses an object with its predecessor.
type table[T resource] struct {
	kind         string
	first, limit uint32
	slots        []T
	free         []uint32
	live         int
}

type tables struct {
	contexts, pds, xrcds, uars table[*object]

	counters table[*counterSet]
	umems    table[*umem]
	mkeys    table[*mkey]
	eqs      table[*eq]
	cqs      table[*cq]
	srqs     table[*srq]
	qps      table[*qp]
}

func newTables() tables {
	return tables{
		contexts: table[*object]{kind: "context", first: 1, limit: sharedUID},
		pds:      table[*object]{kind: "PD", first: 0x11, limit: 1 << 24},
		xrcds:    table[*object]{kind: "XRCD", first: 0x21, limit: 1 << 24},
		counters: table[*counterSet]{kind: "counter set", first: 1, limit: 1 << 8},
		uars:     table[*object]{kind: "UAR", first: firstUAR, limit: memicOffset / pageSize},
		umems:    table[*umem]{kind: "UMEM", first: 0x31, limit: 1 << 24},
		mkeys:    table[*mkey]{kind: "memory key", first: 0x41, limit: 1 << 24},
		eqs:      table[*eq]{kind: "EQ", first: 0x10, limit: 1 << 8},
		cqs:      table[*cq]{kind: "CQ", first: 0x401, limit: 1 << 24},
		srqs:     table[*srq]{kind: "shared queue", first: 0x801, limit: 1 << logMaxSRQ},
		qps:      table[*qp]{kind: "QP", first: 0x101, limit: 1 << logMaxQP},
	}
}

// get returns the object with a number, or nil.
func (t *table[T]) get(num uint32) (item T) {
	if i := num - t.first; i < uint32(len(t.slots)) {
		return t.slots[i]
	}
	return item
}

// find is get for a command, which it fails unless the object exists and the
// command's context may use it.
func (t *table[T]) find(c *command, num uint32) (item T) {
	found := t.get(num)
	if found == item {
		c.refuse(mlx5ifc.StatusBadResErr, "no %s %#x", t.kind, num)
	} else if owner := found.base().uid; owner != c.uid && owner != sharedUID && !c.fromKernel() {
		c.refuse(mlx5ifc.StatusBadResErr, "%s %#x belongs to context %d", t.kind, num, owner)
	}
	return found
}

// use is find for what the object being created depends on.
func (t *table[T]) use(c *command, num uint32) T {
	item := t.find(c, num)
	if c.ok() {
		c.uses = append(c.uses, item.base())
	}
	return item
}

// add finishes a create command, and reports whether it succeeded.
func (t *table[T]) add(c *command, item T) bool {
	if len(t.free) == 0 && t.first+uint32(len(t.slots)) == t.limit {
		c.refuse(mlx5ifc.StatusLimErr, "every %s is in use", t.kind)
	}
	if !c.ok() {
		return false
	}
	o := item.base()
	if last := len(t.free) - 1; last >= 0 {
		o.num, t.free = t.free[last], t.free[:last]
		t.slots[o.num-t.first] = item
	} else {
		o.num = t.first + uint32(len(t.slots))
		t.slots = append(t.slots, item)
	}
	t.live++
	o.uid, o.uses = c.uid, c.uses
	for _, used := range o.uses {
		used.users++
	}
	mlx5ifc.MboxOut(c.out).Number().Set(o.num)
	c.made = o
	return true
}

// destroy carries out a destroy command.
func (t *table[T]) destroy(c *command) {
	item := t.find(c, c.number())
	if !c.ok() {
		return
	}
	o := item.base()
	if o.users > 0 {
		c.refuse(mlx5ifc.StatusResBusy, "%d objects depend on %s %#x", o.users, t.kind, o.num)
		return
	}
	item.release()
	for _, used := range o.uses {
		used.users--
	}
	var none T
	t.slots[o.num-t.first] = none
	t.free = append(t.free, o.num)
	t.live--
}
