package ucttest

import (
	"errors"
	"runtime"
	"testing"
	"weak"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A lender is a call that only lends data to the driver.
type lender struct {
	name  string
	limit int
	post  func(data []byte) error
}

func (p *Pair) lenders() []lender {
	ep, a, key, local := p.Endpoint, p.attr, p.window(GoSlice, 4096).Key, p.local(GoSlice, 8)
	packer := func(data []byte) uct.Packer { return func(dst []byte) int { return copy(dst, data) } }
	return []lender{
		{"AmShort", a.Am.MaxShort - uct.AmHeaderSize, func(data []byte) error { return ep.AmShort(discardID, 0, data) }},
		{"AmShort2", a.Am.MaxShort - 2*uct.AmHeaderSize, func(data []byte) error { return ep.AmShort2(discardID, uct.Words{}, data) }},
		{"AmBcopy", a.Am.MaxBcopy, func(data []byte) error { return errorOf(ep.AmBcopy(discardID, len(data), packer(data))) }},
		{"AmZcopy", a.MaxAmHeader, func(data []byte) error {
			return ep.AmZcopy(discardID, data, []uct.IOV{{Buf: local.Bytes(), Region: local.Region}}, nil)
		}},
		{"PutShort", a.Put.MaxShort, func(data []byte) error { return ep.PutShort(data, key, 0) }},
		{"PutBcopy", a.Put.MaxBcopy, func(data []byte) error { return errorOf(ep.PutBcopy(len(data), packer(data), key, 0)) }},
		{"PostBatch", a.Am.MaxShort - uct.AmHeaderSize, func(data []byte) error {
			return errorOf(ep.PostBatch([]uct.BatchOp{{Op: uct.OpAmShort, ID: discardID, Data: data}}))
		}},
	}
}

// What a call lends may be on the caller's stack, where a stored pointer would
// corrupt the heap. Here it is on the heap, so the collector can tell whether the
// driver has kept it.
func testNothingLentIsKept(t *testing.T, s Subject) {
	const most = 4096
	p := NewPair(t, s)
	lenders := p.lenders()
	p.Works(p.Endpoint)
	p.Peer.Pause() // so that queues fill, which is when a driver is tempted
	for _, l := range lenders {
		if l.limit <= 0 {
			continue
		}
		var loans []weak.Pointer[[most]byte]
		for i := range s.rounds(200) {
			data := new([most]byte)
			loans = append(loans, weak.Make(data))
			if err := l.post(data[:min(l.limit, most>>(i%4*3))]); !errors.Is(err, ucs.ErrNoResource) {
				require.NoError(t, err, l.name)
			}
		}
		runtime.GC()
		for _, loan := range loans {
			require.True(t, loan.Value() == nil, "the driver kept what %s lent it", l.name)
		}
		p.Peer.Resume()
		p.Flush()
		p.Peer.Pause()
	}
	p.Peer.Resume()
}
