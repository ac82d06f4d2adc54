package ibv

import (
	"cmp"
	"sync"

	"github.com/gouct/gouct/ucs"
)

// MW is a memory window: a key with which the peer of one queue pair reaches a part of
// one region. Giving and taking back that access are requests on the send queue, which
// cost far less than registering memory. It is what verbs calls a window of type 2.
type MW struct {
	obj object
	qp  *QP
	mr  *MR

	// The queue pair's send lock guards these, which hold once all that is posted is done.
	key   uint32
	bound bool
}

// windowWR is a request that binds or invalidates a window.
type windowWR struct {
	id    uint64
	op    Opcode
	flags SendFlags
	key   uint32 // the window's, before this request

	// For a bind.
	target SGE
	bound  Remote
	access Access
}

// AllocMW makes a window onto mr, which gives no access until [MW.Bind]. The queue pair
// needs [QPConfig.Windows], and the region [WindowBind]. The region needs no remote right
// of its own. Both stay open until the window is closed.
func (qp *QP) AllocMW(mr *MR) (*MW, error) {
	c := qp.obj.ctx
	switch {
	case !c.attr.Windows:
		return nil, c.lacks("memory windows")
	case !qp.cfg.Windows || qp.cfg.Type > UC:
		return nil, invalid("a memory window needs an RC or UC queue pair that was made with Windows")
	case mr == nil || mr.pd != qp.pd || mr.access&WindowBind == 0:
		return nil, invalid("a memory window needs a region with WindowBind, of the queue pair's protection domain")
	}
	mw := &MW{qp: qp, mr: mr}
	mw.obj.locks = []*sync.Mutex{&qp.sendMu}
	return made(mw, c.create(&mw.obj, kindMW, []*object{&qp.obj, &mr.obj}, func() error {
		resp, err := c.kernel.AllocMW(qp.pd.obj.handle)
		mw.obj.handle, mw.key = resp.MWHandle, resp.RKey
		return err
	}))
}

// Bind posts a request that gives the peer access to exactly b, a part of the region, and
// returns where the peer finds b. A send that is posted after it may carry that to the
// peer at once. id and flags are those of a [SendWR], and a full queue is
// [ucs.ErrNoResource].
//
// Each bind has another key than the 255 before it. On mlx5 it also has a new random
// address. A window that is bound must be invalidated first, and one whose request has
// failed or been flushed can only be closed. Without [DeviceAttr.PartialWindows], b must
// be the whole region.
func (mw *MW) Bind(id uint64, flags SendFlags, b []byte, access Access) (Remote, error) {
	addr, err := mw.mr.locate(b)
	switch {
	case err != nil:
		return Remote{}, err
	case len(b) > maxMessage:
		return Remote{}, &ucs.LimitError{What: "the size of a memory window", Need: len(b), Limit: maxMessage}
	case access == 0 || access&^remoteAccess != 0:
		return Remote{}, invalid("a memory window needs remote rights and no others, not %#x", uint32(access))
	case access&(RemoteWrite|RemoteAtomic) != 0 && mw.mr.access&LocalWrite == 0:
		return Remote{}, invalid("a peer can write through a memory window only if its region has LocalWrite")
	}
	if c := mw.obj.ctx; !c.attr.PartialWindows && uint64(len(b)) != mw.mr.size {
		return Remote{}, c.lacks("windows onto a part of a region: it would let the peer reach the rest too")
	}
	wr := windowWR{id: id, op: OpBind, flags: flags, target: mw.mr.SGE(b), access: access}
	wr.bound.Addr = mw.obj.ctx.driver.windowAddr(addr, uint64(len(b)))
	if err := mw.post(&wr); err != nil {
		return Remote{}, err
	}
	return wr.bound, nil
}

// Invalidate posts a request that takes the peer's access back. The access has ended
// when the request, or a later one, has completed.
func (mw *MW) Invalidate(id uint64, flags SendFlags) error {
	return mw.post(&windowWR{id: id, op: OpInvalidate, flags: flags})
}

func (mw *MW) post(wr *windowWR) error {
	qp, binds := mw.qp, wr.op == OpBind
	qp.sendMu.Lock()
	defer qp.sendMu.Unlock()
	if err := cmp.Or(mw.obj.check(), qp.obj.check(), qp.checkSend(&SendWR{ID: wr.id, Flags: wr.flags})); err != nil {
		return err
	}
	switch {
	case qp.state < StateReadyToSend:
		return ucs.ErrNotConnected
	case binds && mw.bound:
		return invalid("the memory window is bound already: invalidate it first")
	case !binds && !mw.bound:
		return invalid("the memory window is not bound")
	}
	wr.key, wr.bound.Key = mw.key, mw.key
	if binds {
		wr.bound.Key = mw.key&^0xff | (mw.key+1)&0xff
	}
	n, err := qp.driver.postWindow(wr)
	if n == 0 {
		return cmp.Or(err, ucs.ErrNoResource)
	}
	mw.key, mw.bound = wr.bound.Key, binds
	return err
}

// Close ends the peer's access at once, and releases the window. A request of the
// window's that has not completed may then fail, and the queue pair with it.
func (mw *MW) Close() error { return mw.obj.close() }
