package core

import (
	"errors"
	"slices"
	"sync"

	"github.com/gouct/gouct/uct"
)

// A family is a worker and its forks.
type family struct {
	workers []*Worker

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
	fork, err := NewWorker(w.config)
	if err != nil {
		return nil, err
	}
	fork.family = w.kin()
	fork.family.workers = append(fork.family.workers, fork)
	for _, m := range w.memories {
		fork.memories = append(fork.memories, m.newView(fork))
	}
	return fork, nil
}

func (w *Worker) kin() *family {
	if w.family == nil {
		w.family = &family{workers: []*Worker{w}, domains: make([]*uct.Domain, len(w.transports))}
	}
	return w.family
}

func (w *Worker) openDomain(t *transport) (err error) {
	f := w.kin()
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
	f := w.kin()
	if f.workers = slices.DeleteFunc(f.workers, func(other *Worker) bool { return other == w }); len(f.workers) > 0 {
		return nil
	}
	for _, m := range slices.Clone(w.memories) {
		err = errors.Join(err, m.Close())
	}
	for _, domain := range f.domains {
		if domain != nil {
			err = errors.Join(err, domain.Close())
		}
	}
	return err
}
