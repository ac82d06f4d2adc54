package ibv

import "math"

// RegisterImplicit registers the process's whole address space, now and later, as one
// [OnDemand] region. [MR.SGE] then describes any slice, which the caller must keep alive
// until its request has completed, for example with runtime.KeepAlive.
//
// The region cannot have a remote right, since that would open all memory to peers. With
// [WindowBind], a window gives a peer just one slice, which must stay alive while it is bound.
func (pd *PD) RegisterImplicit(access Access) (*MR, error) {
	c := pd.obj.ctx
	rights, err := (access | OnDemand).complete()
	switch {
	case err != nil:
		return nil, err
	case access&remoteAccess != 0:
		return nil, invalid("a remote right to an implicit region would let peers reach all of the process's memory")
	case !c.attr.Implicit:
		return nil, c.lacks("implicit on-demand paging")
	}
	mr := &MR{pd: pd, access: Access(rights), size: math.MaxUint64}
	return made(mr, c.create(&mr.obj, kindMR, []*object{&pd.obj}, func() error {
		resp, err := c.kernel.RegImplicitMR(pd.obj.handle, rights)
		mr.obj.handle, mr.lkey, mr.rkey = resp.MRHandle, resp.LKey, resp.RKey
		return err
	}))
}

// Prefetch pages in b, a part of an [OnDemand] region, for reading or for writing too, so
// that the device's first access does not wait for that. It returns when that is done. The
// kernel may take the pages back later.
func (mr *MR) Prefetch(b []byte, write bool) error {
	addr, err := mr.locate(b)
	switch {
	case err != nil:
		return err
	case mr.access&OnDemand == 0 || write && mr.access&LocalWrite == 0:
		return invalid("a prefetch needs a region with OnDemand, and one for writing also LocalWrite")
	}
	c := mr.obj.ctx
	c.life.RLock()
	defer c.life.RUnlock()
	return mr.obj.use(func() error { return c.kernel.Prefetch(mr.pd.obj.handle, mr.lkey, addr, uint64(len(b)), write) })
}

// neverStored is assigned to only where the compiler must think so.
var neverStored struct {
	wanted bool
	bytes  []byte
}

// keepOffStack makes the compiler put b on the heap. A stack moves, and nothing else
// pins the buffers of an implicit region.
func keepOffStack(b []byte) {
	if neverStored.wanted {
		neverStored.bytes = b
	}
}
