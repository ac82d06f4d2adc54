package ucttest

import (
	"bytes"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// An rmaForm moves buf, which lies in region, to or from offset.
type rmaForm struct {
	name   string
	limit  int
	copies bool // buf is free on return, and comp is not used
	post   func(ep *uct.Endpoint, buf []byte, region *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error
}

func offered(forms ...rmaForm) []rmaForm {
	return slices.DeleteFunc(forms, func(f rmaForm) bool { return f.limit == 0 })
}

func (p *Pair) putForms() []rmaForm {
	return offered(
		rmaForm{"put short", p.attr.Put.MaxShort, true,
			func(ep *uct.Endpoint, buf []byte, _ *uct.Region, key *uct.RemoteKey, offset uint64, _ *ucs.Completion) error {
				return ep.PutShort(buf, key, offset)
			}},
		rmaForm{"put bcopy", p.attr.Put.MaxBcopy, true,
			func(ep *uct.Endpoint, buf []byte, _ *uct.Region, key *uct.RemoteKey, offset uint64, _ *ucs.Completion) error {
				return errorOf(ep.PutBcopy(len(buf), copying(buf), key, offset))
			}},
		rmaForm{"put zcopy", p.attr.Put.MaxZcopy, false, (*uct.Endpoint).PutZcopy},
	)
}

func (p *Pair) getForms() []rmaForm {
	return offered(
		rmaForm{"get bcopy", p.attr.Get.MaxBcopy, false,
			func(ep *uct.Endpoint, buf []byte, _ *uct.Region, key *uct.RemoteKey, offset uint64, comp *ucs.Completion) error {
				return ep.GetBcopy(buf, key, offset, comp)
			}},
		rmaForm{"get zcopy", p.attr.Get.MaxZcopy, false, (*uct.Endpoint).GetZcopy},
	)
}

// move posts one form over a span that is the same in local and in w.
func (p *Pair) move(form rmaForm, local *memory, w *Window, s span, comp *ucs.Completion) {
	p.Post(func() error { return form.post(p.Endpoint, s.of(local.Bytes()), local.Region, w.Key, s.offset(), comp) })
}

func testPut(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		p.need(len(p.putForms()) > 0, "put")
		for _, form := range p.putForms() {
			p.t.Log(form.name)
			spans, total := layOut(s.sizes(0, form.limit))
			source, w := p.local(kind, total), p.Expose(kind, total, uct.RemoteWrite)
			for _, span := range spans {
				data, comp := span.of(source.Bytes()), new(ucs.Completion)
				copy(span.of(w.Want), data)
				comp.Done = func(error) { clear(data) }
				p.move(form, source, w, span, comp)
				if form.copies {
					clear(data)
				}
			}
			p.Flush()
			w.Check()
			w.Close()
			require.NoError(p.t, source.Close())
		}
		if p.attr.Put.MaxBcopy > 0 {
			p.putLessThanAskedFor(kind)
		}
	})
}

func (p *Pair) putLessThanAskedFor(kind Kind) {
	w := p.Expose(kind, 64, uct.RemoteWrite)
	for _, data := range []string{"", "less"} {
		p.Post(func() error {
			n, err := p.Endpoint.PutBcopy(32, copying([]byte(data)), w.Key, 8)
			if err == nil {
				require.Equal(p.t, len(data), n)
			}
			return err
		})
		copy(w.Want[8:], data)
		p.Flush()
		w.Check()
	}
}

func testGet(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		p.need(len(p.getForms()) > 0, "get")
		for _, form := range p.getForms() {
			p.t.Log(form.name)
			spans, total := layOut(s.sizes(0, form.limit))
			sink, w := p.local(kind, total), p.Expose(kind, total, uct.RemoteRead|uct.ReadOnly)
			want, right := bytes.Clone(sink.Bytes()), 0
			for _, span := range spans {
				copy(span.of(want), span.of(w.Want))
				p.move(form, sink, w, span, &ucs.Completion{Done: func(err error) {
					if err == nil && bytes.Equal(span.of(want), span.of(sink.Bytes())) {
						right++
					}
				}})
			}
			p.flush(p.Endpoint, uct.FlushLocal)
			sameBytes(p.t, want, sink.contents(p.t), "what was read")
			require.Equal(p.t, len(spans), right, "the gets whose data was there at their completion")
			w.Check()
			w.Close()
			require.NoError(p.t, sink.Close())
		}
	})
}

// The first and last bytes of a region are reachable, whatever its size.
func testRegionEdges(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		p.need(len(p.putForms()) > 0 && len(p.getForms()) > 0, "put and get")
		for _, size := range []int{1, 4096, 4099} {
			local, w := p.local(kind, size), p.window(kind, size)
			for _, edge := range []span{{0, 1}, {size - 1, 1}, {size, 0}, {max(size-21, 0), min(size, 21)}} {
				for i, form := range p.putForms() {
					copy(edge.of(local.Bytes()), pattern(edge.at+i, edge.n))
					copy(edge.of(w.Want), edge.of(local.Bytes()))
					p.move(form, local, w, edge, nil)
					p.Flush()
					w.Check()
				}
				for _, form := range p.getForms() {
					clear(edge.of(local.Bytes()))
					p.move(form, local, w, edge, nil)
					p.Flush()
					sameBytes(p.t, edge.of(w.Want), edge.of(local.contents(p.t)), "%s of %+v", form.name, edge)
				}
			}
		}
	})
}

// scattered returns up to count buffers of at most limit bytes in all. They are
// out of order, apart, of unequal sizes, and in both kinds of memory.
func (p *Pair) scattered(count, limit int) (iov []uct.IOV) {
	count = min(count, 20)
	each := min(limit/count, 3000)
	regions := []*memory{p.local(GoSlice, count*(each+1)), p.local(Allocated, count*(each+1))}
	for i := range count {
		m, n := regions[i%2], each-i*37%each
		if i == 2 {
			n = 0
		}
		iov = append(iov, uct.IOV{Buf: span{(count - 1 - i) * (each + 1), n}.of(m.Bytes()), Region: m.Region})
	}
	return iov
}

func gather(iov []uct.IOV) (all []byte) {
	for _, v := range iov {
		all = append(all, v.Buf...)
	}
	return all
}

func testScatterGather(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		w := p.window(kind, 64<<10)
		for _, limit := range []int{40, 64000} {
			if am := p.attr.Am; am.MaxZcopy > 0 {
				header := pattern(1, min(p.attr.MaxAmHeader, am.MaxZcopy/2))
				iov := p.scattered(am.MaxIOV, min(limit, am.MaxZcopy-len(header)))
				p.Post(func() error { return p.Endpoint.AmZcopy(1, header, slices.Clone(iov), nil) })
				p.expect(message{1, append(header, gather(iov)...)})
			}
			if put := p.attr.Put; put.MaxZcopy > 0 {
				iov := p.scattered(put.MaxIOV, min(limit, put.MaxZcopy))
				copy(w.Want[3:], gather(iov))
				p.Post(func() error { return p.Endpoint.PutZcopyV(iov, w.Key, 3, nil) })
				clear(iov) // the list itself is the caller's again
				p.Flush()
				w.Check()
			}
			if get := p.attr.Get; get.MaxZcopy > 0 {
				iov := p.scattered(get.MaxIOV, min(limit, get.MaxZcopy))
				p.Post(func() error { return p.Endpoint.GetZcopyV(iov, w.Key, 11, nil) })
				p.Flush()
				sameBytes(p.t, w.Want[11:][:uct.TotalLen(iov)], gather(iov), "a scattered get")
			}
		}
	})
}

// batch returns count operations of every kind that the interface can batch,
// and updates what they should leave in local, in w and in the peer's inbox.
func (p *Pair) batch(count int, local *memory, w *Window, wantLocal []byte) (ops []uct.BatchOp, want []message) {
	for i := 0; len(ops) < count; i++ {
		slot := span{len(ops) * batchSlot, 8 + i%17}
		op := uct.BatchOp{Data: slot.of(local.Bytes()), Region: local.Region, Key: w.Key, Offset: slot.offset()}
		switch which := i % 5; {
		case which == 0:
			op.Op, op.ID = uct.OpAmShort, uct.AmID(i%16)
			want = append(want, message{op.ID, append(make([]byte, uct.AmHeaderSize), op.Data...)})
		case which == 1 && p.attr.Put.MaxShort > 0:
			op.Op = uct.OpPutShort
			copy(slot.of(w.Want), op.Data)
		case which == 2 && p.attr.Put.MaxZcopy > 0:
			op.Op = uct.OpPutZcopy
			copy(slot.of(w.Want), op.Data)
		case which == 3 && p.attr.Get.MaxZcopy > 0:
			op.Op = uct.OpGetZcopy
			copy(slot.of(wantLocal), slot.of(w.Want))
		case which == 4 && p.attr.Atomic64.Has(uct.AtomicAdd):
			op.Op, op.Atomic = uct.OpAtomicPost, uct.Atomic{Op: uct.AtomicAdd, Size: 8, Value: uint64(i) << 20}
			simulate(op.Atomic, slot.of(w.Want))
		default:
			continue
		}
		ops = append(ops, op)
	}
	return ops, want
}

const batchSlot = 32

func testBatches(t *testing.T, s Subject) {
	forEachKind(t, s, func(p *Pair, kind Kind) {
		count := s.rounds(3000)
		local, w := p.local(kind, count*batchSlot), p.window(kind, count*batchSlot)
		wantLocal := bytes.Clone(local.Bytes())
		ops, want := p.batch(count, local, w, wantLocal)
		for size := 1; len(ops) > 0; size = size*3 + 1 {
			batch := ops[:min(size, len(ops))]
			ops = ops[len(batch):]
			p.Post(func() error {
				n, err := p.Endpoint.PostBatch(batch)
				require.Equal(p.t, err == nil, n == len(batch), "%d of %d accepted, with %v", n, len(batch), err)
				batch = batch[n:]
				return err
			})
		}
		p.expect(want...)
		p.Flush()
		w.Check()
		sameBytes(p.t, wantLocal, local.contents(p.t), "what the batch read")

		p.moveSpans(count, local, w)

		// What comes before a bad operation leaves with no further call.
		mixed := []uct.BatchOp{{Op: uct.OpAmShort, ID: 1}, {Op: uct.OpAmShort, ID: uct.NumAmIDs}, {Op: uct.OpAmShort, ID: 2}}
		err := p.try(func() error { return errorOf(p.Endpoint.PostBatch(mixed)) })
		require.ErrorIs(p.t, err, ucs.ErrInvalid)
		p.expect(message{1, make([]byte, uct.AmHeaderSize)})
		p.Works(p.Endpoint)
	})
}

// moveSpans puts the even slots of local and gets the odd ones, by PostSpans.
func (p *Pair) moveSpans(count int, local *memory, w *Window) {
	if p.attr.Put.MaxZcopy == 0 || p.attr.Get.MaxZcopy == 0 {
		return
	}
	wantLocal := bytes.Clone(local.contents(p.t))
	spans := map[uct.Op][]uct.Span{}
	for i := range min(count, 700) {
		here, there, n := i*batchSlot, (count-1-i)*batchSlot, 1+i%batchSlot
		op, from, to := uct.OpPutZcopy, wantLocal[here:], w.Want[there:]
		if i%2 == 1 {
			op, from, to = uct.OpGetZcopy, to, from
		}
		copy(to[:n], from)
		spans[op] = append(spans[op], uct.Span{Data: local.Bytes()[here:][:n], Offset: uint64(there)})
	}
	for op, rest := range spans {
		// The last one lies outside the peer's region, and all before it leave.
		rest = append(rest, uct.Span{Data: local.Bytes()[:2], Offset: uint64(w.Key.Len() - 1)})
		require.ErrorIs(p.t, p.try(func() error {
			n, err := p.Endpoint.PostSpans(op, rest, local.Region, w.Key)
			rest = rest[n:]
			return err
		}), ucs.ErrRemoteAccess)
		require.Len(p.t, rest, 1)
	}
	p.Flush()
	w.Check()
	sameBytes(p.t, wantLocal, local.contents(p.t), "what the spans read")
}
