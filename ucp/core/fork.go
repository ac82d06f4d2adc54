package core

import (
	"errors"
	"slices"
	"sync"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
)

// A family is a worker and its forks.
type family struct {
	workers []*Worker // by number, with nil for those that have closed

	memories              map[*Memory]struct{}
	allocated, registered mem.Index[*Memory]
	countsReceives        bool
	guarded               bool // see files.go

	mu      sync.Mutex
	domains []*uct.Domain // by transport
}

// Fork returns another worker with the same settings, for another goroutine. It
// has its own endpoints and queues, but the same devices and Memory, so a key
// works through either.
//
// Fork, Allocate, Register, Worker.Close and Memory.Close change what such workers
// share: none of them may be in use meanwhile.
func (w *Worker) Fork() (*Worker, error) {
	if w.closed {
		return nil, errWorkerClosed
	}
	return w.family.newWorker(w.config)
}

func (f *family) join(w *Worker) {
	w.family, w.number = f, slices.Index(f.workers, nil)
	if w.number >= 0 {
		f.workers[w.number] = w
		return
	}
	w.number, f.workers = len(f.workers), append(f.workers, w)
	for m := range f.memories {
		m.addUses()
	}
}

func (w *Worker) openDomain(t *transport) (err error) {
	f := w.family
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.domains[t.index] == nil {
		f.domains[t.index], err = t.Open("")
	}
	t.domain = f.domains[t.index]
	return err
}

// closeResources leaves the memory and the devices to the last of a family.
func (w *Worker) closeResources() (err error) {
	f := w.family
	f.workers[w.number] = nil
	if slices.ContainsFunc(f.workers, func(other *Worker) bool { return other != nil }) {
		return nil
	}
	for m := range f.memories {
		err = errors.Join(err, m.Close())
	}
	for _, domain := range f.domains {
		if domain != nil {
			err = errors.Join(err, domain.Close())
		}
	}
	return err
}
