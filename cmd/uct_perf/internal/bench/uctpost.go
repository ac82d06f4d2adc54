package bench

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// chooseLayout returns the layout in which an interface can run the test.
func chooseLayout(p *Params, attr uct.Attributes) (Layout, error) {
	if op, ok := p.Test.op.atomic(); ok {
		if set := map[int]uct.AtomicSet{4: attr.Atomic32, 8: attr.Atomic64}[p.Size()]; !set.Has(op) {
			return Auto, unsupportedf("there is no %d-bit atomic %v", 8*p.Size(), op)
		}
		return Short, nil
	}
	if p.Layout != Auto {
		return p.Layout, checkLayout(p, p.Layout, attr)
	}
	var err error
	for _, layout := range p.Test.Layouts() {
		if layout == ShortIOV {
			continue
		}
		err = checkLayout(p, layout, attr)
		if err == nil {
			return layout, nil
		}
	}
	return Auto, err
}

func checkLayout(p *Params, layout Layout, attr uct.Attributes) error {
	name, limits := "am", attr.Am
	switch p.Test.op {
	case opPut:
		name, limits = "put", attr.Put
	case opGet:
		name, limits = "get", attr.Get
	}
	limit := map[Layout]int{Short: limits.MaxShort, ShortIOV: limits.MaxShort, Bcopy: limits.MaxBcopy, Zcopy: limits.MaxZcopy}[layout]
	switch am := p.Test.op == opAm; {
	case limit == 0:
		return unsupportedf("there is no %s %s", name, layout)
	case p.Size() > limit:
		return unsupportedf("%s %s takes at most %d bytes, not %d", name, layout, limit, p.Size())
	case layout == Zcopy && len(p.Sizes) > limits.MaxIOV:
		return unsupportedf("%s zcopy takes at most %d pieces, not %d", name, limits.MaxIOV, len(p.Sizes))
	case am && layout == Short && p.Size() < uct.AmHeaderSize:
		return unsupportedf("am short takes at least its header of %d bytes, not %d", uct.AmHeaderSize, p.Size())
	case am && layout == Zcopy && p.AmHeader > min(attr.MaxAmHeader, p.Sizes[0]):
		return unsupportedf("a header (-H) of %d bytes must fit both the limit of %d and the first piece of %d", p.AmHeader, attr.MaxAmHeader, p.Sizes[0])
	}
	return nil
}

// An inlinePost is a call so short that a stream would show the closure around it.
// ucx_perftest has a loop compiled for each call.
type inlinePost uint8

const (
	amShort inlinePost = iota + 1
	putShort
)

// poster returns the function that posts one operation of the test. Everything
// that does not change between operations is decided here, off the clock.
func (s *uctSide) poster(key *uct.RemoteKey) func(*slot, uint64) error {
	comp := &s.comp
	if s.params.Test.shape == pingPong {
		comp = nil // the answer shows that the buffer is free
		for i := range s.slots {
			s.slots[i].flag = &mem.BytesOf(&s.arrived)[0]
			if s.params.Test.op != opAm {
				s.slots[i].flag = s.flag(s.slots[i].exposed)
			}
		}
	}
	switch op := s.params.Test.op; {
	case op == opAm:
		return s.amPoster(comp)
	case op == opPut && s.params.Test.shape == pingPong && s.params.Layout == Short:
		ep := s.ep // here even one more call would show
		return func(m *slot, number uint64) error {
			*m.last = byte(number)
			return ep.PutShort(m.local, key, m.offset)
		}
	case op == opPut && s.params.Test.shape == pingPong:
		put := s.putPoster(key, comp)
		return func(m *slot, number uint64) error {
			*m.last = byte(number)
			return put(m, number)
		}
	case op == opPut:
		return s.putPoster(key, comp)
	case op == opGet:
		return s.getPoster(key, comp)
	case s.params.Size() == 4:
		return atomic32Poster(s.ep, op, key, comp)
	default:
		return atomic64Poster(s.ep, op, key, comp)
	}
}

// describePieces gives each slot its iov, less the first header bytes.
func (s *uctSide) describePieces(header int) {
	for i := range s.slots {
		m := &s.slots[i]
		for _, piece := range m.pieces {
			m.iov = append(m.iov, uct.IOV{Buf: piece, Region: s.source})
		}
		m.iov[0].Buf = m.iov[0].Buf[header:]
	}
}

func (s *uctSide) amPoster(comp *ucs.Completion) func(*slot, uint64) error {
	ep, header := s.ep, s.params.AmHeader
	switch s.params.Layout {
	case Short:
		for i := range s.slots {
			s.slots[i].payload = s.slots[i].local[uct.AmHeaderSize:]
		}
		s.inline = amShort
		return func(m *slot, number uint64) error { return ep.AmShort(dataID, m.header(number), m.payload) }
	case ShortIOV:
		return func(m *slot, number uint64) error {
			m.local[0] = byte(number)
			return ep.AmShortV(dataID, m.pieces)
		}
	case Bcopy:
		return func(m *slot, number uint64) error {
			m.local[0] = byte(number)
			_, err := ep.AmBcopy(dataID, len(m.local), func(dst []byte) int { return copy(dst, m.local) })
			return err
		}
	}
	s.describePieces(header)
	return func(m *slot, number uint64) error {
		m.local[0] = byte(number)
		return ep.AmZcopy(dataID, m.local[:header], m.iov, comp)
	}
}

func (s *uctSide) putPoster(key *uct.RemoteKey, comp *ucs.Completion) func(*slot, uint64) error {
	ep, region := s.ep, s.source
	switch {
	case s.params.Layout == Short:
		s.inline = putShort
		return func(m *slot, _ uint64) error { return ep.PutShort(m.local, key, m.offset) }
	case s.params.Layout == Bcopy:
		return func(m *slot, _ uint64) error {
			_, err := ep.PutBcopy(len(m.local), func(dst []byte) int { return copy(dst, m.local) }, key, m.offset)
			return err
		}
	case len(s.params.Sizes) == 1:
		return func(m *slot, _ uint64) error { return ep.PutZcopy(m.local, region, key, m.offset, comp) }
	}
	s.describePieces(0)
	return func(m *slot, _ uint64) error { return ep.PutZcopyV(m.iov, key, m.offset, comp) }
}

func (s *uctSide) getPoster(key *uct.RemoteKey, comp *ucs.Completion) func(*slot, uint64) error {
	ep := s.ep
	if s.params.Layout == Bcopy {
		return func(m *slot, _ uint64) error { return ep.GetBcopy(m.local, key, m.offset, comp) }
	}
	if region := s.source; len(s.params.Sizes) == 1 {
		return func(m *slot, _ uint64) error { return ep.GetZcopy(m.local, region, key, m.offset, comp) }
	}
	s.describePieces(0)
	return func(m *slot, _ uint64) error { return ep.GetZcopyV(m.iov, key, m.offset, comp) }
}

func atomic64Poster(ep *uct.Endpoint, op operation, key *uct.RemoteKey, comp *ucs.Completion) func(*slot, uint64) error {
	code, _ := op.atomic()
	switch op {
	case opAdd:
		return func(m *slot, _ uint64) error { return ep.AtomicPost64(code, m.word, key, m.offset) }
	case opCompareSwap:
		return func(m *slot, _ uint64) error {
			return ep.CompareSwap64(m.compare, m.word, key, m.offset, mem.Uint64(m.local), comp)
		}
	}
	return func(m *slot, _ uint64) error {
		return ep.AtomicFetch64(code, m.word, key, m.offset, mem.Uint64(m.local), comp)
	}
}

func atomic32Poster(ep *uct.Endpoint, op operation, key *uct.RemoteKey, comp *ucs.Completion) func(*slot, uint64) error {
	code, _ := op.atomic()
	switch op {
	case opAdd:
		return func(m *slot, _ uint64) error { return ep.AtomicPost32(code, uint32(m.word), key, m.offset) }
	case opCompareSwap:
		return func(m *slot, _ uint64) error {
			return ep.CompareSwap32(uint32(m.compare), uint32(m.word), key, m.offset, mem.Uint32(m.local), comp)
		}
	}
	return func(m *slot, _ uint64) error {
		return ep.AtomicFetch32(code, uint32(m.word), key, m.offset, mem.Uint32(m.local), comp)
	}
}
