package mlx5

import (
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

// PostSpans is PostBatch for uct.Endpoint.PostSpans.
func (s *sender) PostSpans(op uct.Op, spans []uct.Span, region *uct.Region, key *uct.RemoteKey) (n int, err error) {
	s.sq.DeferRings(true)
	s.ep.DeferRings()
	for n < len(spans) && err == nil {
		first := uct.BatchOp{Op: op, Data: spans[n].Data, Region: region, Key: key, Offset: spans[n].Offset}
		var posted, bytes int
		if opcode, allowed := s.admitTransfer(&first); allowed && !s.addressed {
			posted, bytes = s.encodeSpans(opcode, spans[n:min(len(spans), n+max(s.ep.Run(), 0))], region, key)
		}
		if posted > 0 {
			s.host.CountAll(op, posted, bytes)
			s.endRun(op, posted, bytes)
			n += posted
			continue
		}
		err = s.postOne(&mem.Borrow([]uct.BatchOp{first})[0])
		if err == nil {
			n++
		}
	}
	s.sq.DeferRings(false)
	s.ep.RingDeferred()
	return n, err
}

// encodeSpans encodes the leading spans that lie within their region and key, and returns
// how many, and their bytes.
func (s *sender) encodeSpans(opcode mlx5hw.Opcode, spans []uct.Span, region *uct.Region, key *uct.RemoteKey) (n, bytes int) {
	local, remote := driver.RegionOf(region), &driver.KeyOf(key).Binding
	n, bytes = leadingWithin(spans, local.Start, local.End, uint64(key.Len()), uint64(s.maxTransfer))
	mlx5hw.AddTransfers(&s.sq.SendQueue, opcode, spans[:n], mlx5hw.Ends{
		Base: remote.Base, Shift: local.Registration.Shift, RemoteKey: remote.SwappedKey, LocalKey: local.Registration.SwappedKey,
	})
	return n, bytes
}

// leadingWithin returns how many spans lie between two addresses and in a remote size, and have
// from one to maxLength bytes. It also returns their sum. Inlined, it would run out of registers.
//
//go:noinline
func leadingWithin(spans []uct.Span, start, end, size, maxLength uint64) (n, bytes int) {
	for i, s := range spans {
		at, length := mem.Addr(s.Data), uint64(len(s.Data))
		if length-1 >= maxLength || at < start || at+length > end || s.Offset > size || s.Offset+length > size {
			return i, bytes
		}
		bytes += len(s.Data)
	}
	return len(spans), bytes
}
