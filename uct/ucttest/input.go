package ucttest

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

func testBadInput(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		const size = 64
		w, local := p.window(kind, size), p.local(kind, size)
		p.Works(p.Endpoint)
		p.badMessages(local)
		if w.Key != nil {
			closed := p.Expose(kind, size, 0)
			for _, form := range append(p.putForms(), p.getForms()...) {
				p.badAccesses(form, local, w.Key, closed.Key)
			}
			p.badAtomics(w.Key, closed.Key)
			closed.Check()
		}
		require.ErrorIs(p.t, p.Endpoint.Flush(uct.FlushCancel+1, nil), ucs.ErrInvalid)
		require.ErrorIs(p.t, errorOf(p.Endpoint.PostBatch([]uct.BatchOp{{Op: uct.OpFence}})), ucs.ErrInvalid)
		p.postedNothing(w)
	})
}

// tooLong checks that post refuses one byte more than limit, and says so.
func (p *Pair) tooLong(name string, limit int, post func([]byte) error) {
	p.t.Helper()
	if limit > 1<<30 {
		return // not even address space is sure to be had
	}
	untouched, err := mem.Map(limit + 1)
	require.NoError(p.t, err)
	defer func() { require.NoError(p.t, mem.Unmap(untouched)) }()
	var over *ucs.LimitError
	require.ErrorAs(p.t, post(untouched), &over, name)
	require.Equal(p.t, []int{limit + 1, limit}, []int{over.Need, over.Limit}, name)
}

func (p *Pair) badMessages(local *memory) {
	t, ep, data := p.t, p.Endpoint, local.Bytes()[:16]
	for _, form := range p.amForms() {
		if form.limit == 0 {
			continue
		}
		for _, id := range []uct.AmID{uct.NumAmIDs, math.MaxUint8} {
			require.ErrorIs(t, form.send(id, data, local.Region), ucs.ErrInvalid, form.name)
		}
		if form.name != "bcopy" {
			p.tooLong(form.name, form.limit, func(b []byte) error { return form.send(1, b, local.Region) })
		}
	}
	p.tooLong("bcopy", p.attr.Am.MaxBcopy, func(b []byte) error { return errorOf(ep.AmBcopy(1, len(b), copying(b))) })
	require.ErrorIs(t, errorOf(ep.AmBcopy(1, -1, copying(nil))), ucs.ErrInvalid)
	require.ErrorIs(t, errorOf(ep.AmBcopy(1, 8, nil)), ucs.ErrInvalid)
	if p.attr.Am.MaxZcopy > 0 {
		require.ErrorIs(t, ep.AmZcopy(1, make([]byte, p.attr.MaxAmHeader+1), nil, nil), ucs.ErrInvalid)
		require.ErrorIs(t, ep.AmZcopy(1, nil, make([]uct.IOV, p.attr.Am.MaxIOV+1), nil), ucs.ErrInvalid)
		require.ErrorIs(t, ep.AmZcopy(1, nil, []uct.IOV{{Buf: make([]byte, 8), Region: local.Region}}, nil), ucs.ErrInvalid)
	}
}

func (p *Pair) badAccesses(form rmaForm, local *memory, key, noAccess *uct.RemoteKey) {
	comp, data, size := track(), local.Bytes()[:8], uint64(key.Len())
	refused := func(want error, buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64) {
		p.t.Helper()
		require.ErrorIs(p.t, form.post(p.Endpoint, buf, region, key, offset, &comp.Completion), want, "%s at %d", form.name, offset)
		require.Zero(p.t, comp.Pending())
	}
	for _, offset := range []uint64{size - 7, size, size + 1, 1 << 32, 1 << 63, math.MaxUint64 - 7, math.MaxUint64} {
		refused(ucs.ErrRemoteAccess, data, local.Region, key, offset)
	}
	refused(ucs.ErrRemoteAccess, data, local.Region, noAccess, 0)
	refused(ucs.ErrInvalid, data, local.Region, nil, 0)
	refused(ucs.ErrInvalid, data, local.Region, new(uct.RemoteKey), 0)
	if form.name == "put zcopy" || form.name == "get zcopy" {
		refused(ucs.ErrInvalid, data, nil, key, 0)
		refused(ucs.ErrInvalid, make([]byte, 8), local.Region, key, 0)
	}
	p.tooLong(form.name, form.limit, func(b []byte) error { return form.post(p.Endpoint, b, local.Region, key, 0, nil) })
}

func (p *Pair) badAtomics(key, noAccess *uct.RemoteKey) {
	for _, a := range everyAtomic() {
		if !p.hasAtomic(a) {
			continue
		}
		for _, result := range []*fetched{new(fetched), nil} {
			post := func(key *uct.RemoteKey, offset uint64) error {
				return postAtomic(p.Endpoint, a, key, offset, result, nil)
			}
			if result == nil && a.Op >= uct.AtomicSwap {
				require.ErrorIs(p.t, post(key, 0), ucs.ErrInvalid, "%v must fetch", a.Op)
				continue
			}
			require.ErrorIs(p.t, post(key, uint64(a.Size/2)), ucs.ErrInvalid, "a misaligned %+v", a)
			require.ErrorIs(p.t, post(key, uint64(key.Len())), ucs.ErrRemoteAccess)
			require.ErrorIs(p.t, post(key, math.MaxUint64-7), ucs.ErrRemoteAccess)
			require.ErrorIs(p.t, post(noAccess, 0), ucs.ErrRemoteAccess)
			require.ErrorIs(p.t, post(nil, 0), ucs.ErrInvalid)
		}
	}
	require.ErrorIs(p.t, p.Endpoint.AtomicPost64(uct.NumAtomicOps, 1, key, 0), ucs.ErrInvalid)
}
