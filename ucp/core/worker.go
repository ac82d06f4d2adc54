package core

import (
	"context"
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/fifo"
	"github.com/gouct/gouct/internal/wait"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A Worker drives a set of endpoints. Its Inbox receives the tagged messages of
// all that have none of their own.
type Worker struct {
	Inbox
	uct     *uct.Worker
	tokens  tokenTable
	scratch [maxShort]byte
	joined  [slotSize]byte // see sendJoined
	inside  bool           // a callback may be on the stack
	chores  bool           // the lists below may hold work, or there are rings or an offload to see to
	closed  bool

	callbacks fifo.Queue[*Request]  // their Done is owed a call
	filling   fifo.Queue[*Endpoint] // their oldest Read has some bytes
	lost      fifo.Queue[*Endpoint] // their links have failed
	drained   int                   // polls since the oldest of those did

	rings     []*ringReader
	ringTimer *uct.Timer

	config     Config
	transports []*transport
	family     *family
	number     int        // in its family
	recent     *memoryUse // the allocation that a request last held
	endpoints  map[*Endpoint]struct{}
	staged     []byte
	handlers   []Handler
	messages   messagePool
	bulkLanes  int
	spin       wait.Spinner
	sharing    sharing
}

var (
	errWorkerClosed   = fmt.Errorf("worker: %w", ucs.ErrClosed)
	errInsideCallback = fmt.Errorf("the worker is %w: a callback cannot wait or close it", ucs.ErrBusy)
)

// NewWorker returns a worker with no endpoints.
func NewWorker(config Config) (*Worker, error) {
	config, err := config.withDefaults()
	if err != nil {
		return nil, err
	}
	f := &family{memories: map[*Memory]struct{}{}, domains: make([]*uct.Domain, len(config.Transports))}
	return f.newWorker(config)
}

func (f *family) newWorker(config Config) (_ *Worker, err error) {
	w := &Worker{config: config, endpoints: map[*Endpoint]struct{}{}, tokens: newTokenTable()}
	w.Inbox, w.messages.limit = Inbox{w: w, careful: true}, 4*max(config.Window, defaultWindow)
	for i, t := range config.Transports {
		if _, err := w.transport(t.Name()); err == nil {
			return nil, fmt.Errorf("%w: transport %s is listed twice", ucs.ErrInvalid, t.Name())
		}
		w.transports = append(w.transports, &transport{Transport: t, index: i})
	}
	w.uct, err = uct.NewWorker()
	if err != nil {
		return nil, err
	}
	f.join(w)
	return w, nil
}

// Progress moves all operations on and runs callbacks, without blocking. It
// returns zero if it found nothing to do, as it does when called from a callback.
func (w *Worker) Progress() int {
	if w.inside {
		return 0
	}
	events := w.uct.Progress()
	if w.chores {
		events += w.doChores(events)
	}
	return events
}

func (w *Worker) leave() { w.inside = false }

// maxDrainPolls bounds how long a busy worker waits for a lost peer's last
// messages, which may lie behind the news of its loss.
const maxDrainPolls = 1024

func (w *Worker) doChores(arrived int) int {
	w.inside = true
	defer w.leave()
	events := w.pollRings()
	arrived += events
	if w.offload != nil {
		w.offload.progress()
	}
	for ; w.filling.Len() > 0; events++ {
		w.filling.Pop().stream.endRead()
	}
	if w.lost.Len() > 0 {
		events++
		w.drained++
		if arrived == 0 || w.drained >= maxDrainPolls {
			for w.drained = 0; w.lost.Len() > 0; {
				w.lost.Pop().applyLoss()
			}
		}
	}
	events += w.runCallbacks()
	w.chores = w.busy() || len(w.rings) > 0 || w.offload != nil
	return events
}

func (w *Worker) busy() bool { return w.lost.Len()+w.callbacks.Len()+w.filling.Len() > 0 }

// runCallbacks leaves what its callbacks add to the next call, so that a chain
// of operations cannot hold Progress for ever.
func (w *Worker) runCallbacks() int {
	n := w.callbacks.Len()
	for range n {
		r := w.callbacks.Pop()
		r.state = idle
		if r.Done != nil {
			r.Done(r)
		}
	}
	return n
}

// flushCallbacks runs the callbacks of what a Close has ended, or from a callback leaves
// them to Progress.
func (w *Worker) flushCallbacks() {
	if !w.inside {
		w.inside = true
		defer w.leave()
		w.runCallbacks()
	}
}

// Arm returns false if Progress has work now. Otherwise the next Sleep ends once
// it has.
func (w *Worker) Arm() bool {
	if len(w.rings) > 0 {
		w.stopRings()
	}
	return !w.busy() && w.uct.Arm()
}

// Sleep follows an Arm that returned true, and uses no CPU until there may be
// work, Wake is called or ctx ends. Another goroutine may use the worker
// meanwhile, if it calls Wake afterwards.
func (w *Worker) Sleep(ctx context.Context) error { return w.uct.Sleep(ctx) }

// Wake ends the current Sleep, or else the next. Any goroutine may call it.
func (w *Worker) Wake() { w.uct.Wake() }

// ProgressUntil makes progress until done returns true or ctx ends. With nothing
// to do it spins for some microseconds, and then sleeps.
func (w *Worker) ProgressUntil(ctx context.Context, done func() bool) error {
	if w.inside {
		return errInsideCallback
	}
	err := w.spin.Drive(ctx, w, func() bool { return w.closed || done() })
	if w.closed {
		return errWorkerClosed
	}
	return err
}

// Close closes the worker's endpoints, as Endpoint.Close does, and its memory.
// It cannot be called from a callback. Closing twice does nothing.
func (w *Worker) Close() error {
	if w.inside {
		return errInsideCallback
	}
	if w.closed {
		return nil
	}
	w.closed = true
	for ep := range w.endpoints {
		ep.close()
	}
	err := w.uct.Close()
	w.finishErrands()
	w.closeInbox(errWorkerClosed)
	w.flushCallbacks()
	return errors.Join(err, w.closeResources())
}
