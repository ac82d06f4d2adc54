package core

import (
	"fmt"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucs"
)

// A registered Memory may be a mapped file, which any process can truncate. So once a worker
// has a Memory that is not Go's own, it touches its callers' buffers only under a guard.

// noteMapping turns the guards on.
func (f *family) noteMapping() {
	f.guarded = true
	for _, w := range f.workers {
		if w != nil {
			for ep := range w.endpoints {
				ep.reroute()
			}
		}
	}
}

func localFault(err error) error { return fmt.Errorf("%w: the buffer: %w", ucs.ErrInvalid, err) }

// land is copy into the buffer of r, which fails if that faults.
func (w *Worker) land(r *Request, dst, src []byte) int {
	if !w.family.guarded {
		return mem.Copy(dst, src)
	}
	if _, err := mem.GuardedCopy(dst, src); err != nil {
		r.err = localFault(err)
	}
	return min(len(dst), len(src))
}

// stage returns data, or a copy of it that cannot fault and is valid until the next call.
func (w *Worker) stage(data []byte) ([]byte, error) {
	if !w.family.guarded {
		return data, nil
	}
	if err := mem.Guard(func() { w.staged = append(w.staged[:0], data...) }); err != nil {
		return nil, localFault(err)
	}
	return w.staged, nil
}
