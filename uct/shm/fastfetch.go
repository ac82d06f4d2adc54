package shm

import (
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

func (f *fastPath) AtomicFetch64(op uct.AtomicOp, value uint64, key *uct.RemoteKey, offset uint64, result *uint64, comp *ucs.Completion) error {
	return f.host.General().AtomicFetch64(op, value, key, offset, result, comp)
}
