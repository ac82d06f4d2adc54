package uct

import (
	"fmt"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct/internal/seam"
)

// A BatchOp is one operation of a batch. Op says which fields it uses:
//
//	OpAmShort               ID, Header, Data
//	OpPutShort              Data, Key, Offset
//	OpPutBcopy, OpGetBcopy  Data, Key, Offset
//	OpPutZcopy, OpGetZcopy  Data, Region, Key, Offset
//	OpAtomicPost            Atomic, Key, Offset
//	OpFlush                 none: it starts a FlushRemote, which a later one shares
type BatchOp struct {
	Op     Op
	ID     AmID
	Header uint64
	Data   []byte
	Region *Region
	Key    *RemoteKey
	Offset uint64
	Atomic Atomic
}

// PostBatch posts ops in order and notifies the device only once, which is cheaper than
// posting them singly. It returns how many were accepted. If that is fewer than all, the
// error belongs to the first that was not. Use a later flush to learn when the gets and
// zcopy operations have completed.
func (ep *Endpoint) PostBatch(ops []BatchOp) (int, error) {
	return ep.fast.PostBatch(mem.Borrow(ops))
}

func (g *general) PostBatch(ops []BatchOp) (int, error) {
	ep := (*Endpoint)(g)
	return ep.postEach(len(ops), func(i int) error { return ep.postOne(&ops[i]) })
}

// A Span is a local buffer, and the offset of the corresponding bytes in a peer's region.
type Span struct {
	Data   []byte
	Offset uint64
}

// A spanPoster is a fast path that has PostSpans too.
type spanPoster interface {
	PostSpans(op Op, spans []Span, region *Region, key *RemoteKey) (int, error)
}

// PostSpans is a faster PostBatch for many puts, or many gets, between one local region
// and one remote key. op is OpPutZcopy or OpGetZcopy.
func (ep *Endpoint) PostSpans(op Op, spans []Span, region *Region, key *RemoteKey) (int, error) {
	if op != OpPutZcopy && op != OpGetZcopy {
		return 0, fmt.Errorf("%w: spans cannot be posted as %v", ucs.ErrInvalid, op)
	}
	if fast, ok := ep.fast.(spanPoster); ok {
		return fast.PostSpans(op, mem.Borrow(spans), region, key)
	}
	return ep.postEach(len(spans), func(i int) error {
		return ep.postOne(&BatchOp{Op: op, Data: spans[i].Data, Region: region, Key: key, Offset: spans[i].Offset})
	})
}

// postEach calls post for each of n operations under one doorbell, until it fails.
func (ep *Endpoint) postEach(n int, post func(i int) error) (int, error) {
	if ep.refusal != nil {
		return 0, ep.refused(ep.refusal)
	}
	if batcher, ok := ep.driver.(seam.Batcher); ok {
		batcher.BeginBatch()
		defer batcher.EndBatch()
	}
	for i := range n {
		if err := post(i); err != nil {
			return i, err
		}
	}
	return n, nil
}

func (ep *Endpoint) postOne(op *BatchOp) error {
	switch g := (*general)(ep); op.Op {
	case OpAmShort:
		return g.AmShort(op.ID, op.Header, op.Data)
	case OpPutShort:
		return g.PutShort(op.Data, op.Key, op.Offset)
	case OpPutZcopy:
		return g.PutZcopy(op.Data, op.Region, op.Key, op.Offset, nil)
	case OpGetZcopy:
		return g.GetZcopy(op.Data, op.Region, op.Key, op.Offset, nil)
	case OpPutBcopy:
		_, err := ep.PutBcopy(len(op.Data), func(dst []byte) int { return copy(dst, op.Data) }, op.Key, op.Offset)
		return err
	case OpGetBcopy:
		return g.GetBcopy(op.Data, op.Key, op.Offset, nil)
	case OpFlush:
		return ep.tryFlush(FlushRemote, nil)
	case OpAtomicPost:
		return ep.atomicPost(op.Atomic, op.Key, op.Offset)
	}
	return fmt.Errorf("%w: a batch cannot hold %v", ucs.ErrInvalid, op.Op)
}
