package mlx5

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/ucs"
)

// queues is what an interface of any mlx5 transport has: a doorbell, a CQ for
// each direction, and the events that wake its worker.
type queues struct {
	sendCQ, recvCQ completionQueue
	register       *mlx5hw.Register

	*domain
	uar     *devx.UAR
	events  *devx.Events
	unwatch func() error // of events
	fault   error        // why no completion will come any more
	objects []io.Closer  // in the order made
}

type completionQueue struct {
	mlx5hw.CompletionQueue
	object *devx.CQ
}

// The cookies of events.
const (
	sendCookie = iota
	recvCookie
	overrunCookie
)

// A watcher is what the queues' owner sleeps in.
type watcher interface {
	Watch(fd int) error
	Unwatch(fd int) error
}

// open makes the queues. If it fails, Close undoes what it has done.
func (q *queues) open(d *domain, host watcher, sendEntries, recvEntries int) (err error) {
	q.domain = d
	kind := devx.BlueFlame
	if d.hardware.NoBlueFlame {
		kind = devx.NonCached
	}
	q.uar, err = d.device.AllocUAR(kind)
	if err != nil {
		return err
	}
	q.own(q.uar)
	q.register = mlx5hw.NewRegister(q.uar.Page[mlx5hw.RegisterOffset:], q.uar.BlueFlameSize)

	q.events, err = d.device.OpenEvents()
	if err != nil {
		return err
	}
	q.own(q.events)
	if err := q.withEventFD(host.Watch); err != nil {
		return err
	}
	q.unwatch = sync.OnceValue(func() error { return q.withEventFD(host.Unwatch) })
	q.own(closerFunc(q.unwatch))

	if err := q.createCQ(&q.sendCQ, sendEntries, cmp.Or(d.hardware.CQESize, 64), sendCookie); err != nil {
		return err
	}
	return q.createCQ(&q.recvCQ, recvEntries, cmp.Or(d.hardware.CQESize, 128), recvCookie)
}

func (q *queues) createCQ(cq *completionQueue, entries, size int, cookie uint64) (err error) {
	if cq.object, err = q.device.CreateCQ(devx.CQConfig{Entries: entries, EntrySize: size, UAR: q.uar}); err != nil {
		return err
	}
	q.own(cq.object)
	cq.Init(mlx5hw.Ring(cq.object.Ring), cq.object.Number(), q.uar.Page)
	if err := q.events.SubscribeCQ(cq.object, devx.EventCQError, overrunCookie); err != nil {
		return err
	}
	return q.events.SubscribeCQ(cq.object, devx.EventCompletion, cookie)
}

func (q *queues) withEventFD(use func(fd int) error) error {
	conn, err := q.events.File().SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	return errors.Join(conn.Control(func(fd uintptr) { useErr = use(int(fd)) }), useErr)
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

// own makes Close close an object.
func (q *queues) own(object io.Closer) { q.objects = append(q.objects, object) }

// Fault reads the pending events, and returns why the queues have stopped for
// good, if they have: the device was removed, or a CQ failed.
func (q *queues) Fault() error {
	for q.fault == nil {
		switch cookie, ok, err := q.events.Poll(); {
		case err != nil:
			// The file of a removed device stays readable.
			q.fault = errors.Join(err, q.unwatch())
		case !ok:
			return nil
		case cookie == sendCookie:
			q.sendCQ.EventRead()
		case cookie == recvCookie:
			q.recvCQ.EventRead()
		default:
			q.fault = errors.Join(fmt.Errorf("%w: a completion queue overran", ucs.ErrDevice), q.unwatch())
		}
	}
	return q.fault
}

// Arm implements driver.Interface.Arm for both CQs. It returns false once
// for a Fault, so that the caller looks.
func (q *queues) Arm() bool {
	if known := q.fault != nil; q.Fault() != nil {
		return known
	}
	if q.sendCQ.Peek() != nil || q.recvCQ.Peek() != nil {
		return false
	}
	// An entry that comes in between raises the event at once.
	q.sendCQ.Arm(false)
	q.recvCQ.Arm(false)
	return true
}

// Close closes all that the queues own, newest first.
func (q *queues) Close() error {
	var errs []error
	for _, object := range slices.Backward(q.objects) {
		errs = append(errs, object.Close())
	}
	return errors.Join(errs...)
}
