package devx

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"syscall"

	"github.com/gouct/gouct/internal/netio/deadline"
)

// Events is a channel on which the device reports the events subscribed to,
// each as the subscriber's cookie. Unread events of one subscription may merge.
// Once the device is gone, reading gives ucs.ErrDevice.
type Events struct {
	object
	conn syscall.RawConn

	// poll is made once, so that Poll allocates nothing.
	poll    func(fd uintptr)
	cookie  [8]byte
	pollErr error
}

// OpenEvents makes an event channel.
func (d *Device) OpenEvents() (*Events, error) {
	e := new(Events)
	e.poll = func(fd uintptr) { e.pollErr = readNow(fd, e.cookie[:]) }
	return orNil(e, d.build(&e.object, "event channel", nil, func() (err error) {
		e.file, err = d.driver.OpenEvents()
		if err == nil {
			e.conn, err = e.file.SyscallConn()
		}
		return stepError("open event channel", err)
	}))
}

// File returns the channel's descriptor, readable while an event is pending,
// for a poller of the caller's own. The channel still owns it.
func (e *Events) File() *os.File { return e.file }

// SubscribeCQ reports [EventCompletion] or [EventCQError] until cq is closed.
func (e *Events) SubscribeCQ(cq *CQ, event EventType, cookie uint64) error {
	if cq == nil {
		return invalid("a subscription needs a CQ")
	}
	return e.subscribe(&cq.object, event, cookie)
}

// SubscribeQP reports one of a QP's events until qp is closed.
func (e *Events) SubscribeQP(qp *QP, event EventType, cookie uint64) error {
	if qp == nil {
		return invalid("a subscription needs a QP")
	}
	return e.subscribe(&qp.object, event, cookie)
}

// SubscribePorts reports [EventPortChange].
func (e *Events) SubscribePorts(cookie uint64) error {
	return e.subscribe(&object{dev: e.dev}, EventPortChange, cookie)
}

func (e *Events) subscribe(o *object, event EventType, cookie uint64) error {
	return e.do(func() error {
		if err := o.checkOn(e.dev); err != nil {
			return err
		}
		return stepError("subscribe to events", e.dev.driver.Subscribe(e.file, o.handle, event, cookie))
	})
}

// Poll returns the cookie of a pending event, if there is one.
func (e *Events) Poll() (cookie uint64, ok bool, err error) {
	if e.conn.Control(e.poll) != nil {
		return 0, false, errClosed
	}
	switch {
	case e.pollErr == nil:
		return binary.NativeEndian.Uint64(e.cookie[:]), true, nil
	case errors.Is(e.pollErr, syscall.EAGAIN):
		return 0, false, nil
	}
	return 0, false, stepError("read event", e.pollErr)
}

// Wait sleeps in Go's poller until an event comes, ctx ends or the channel is
// closed, which another goroutine may do.
func (e *Events) Wait(ctx context.Context) (cookie uint64, err error) {
	defer deadline.OnCancel(ctx, e.file.SetReadDeadline)()
	err = e.conn.Read(func(fd uintptr) bool {
		e.poll(fd)
		return !errors.Is(e.pollErr, syscall.EAGAIN)
	})
	switch {
	case errors.Is(err, os.ErrDeadlineExceeded):
		return 0, context.Cause(ctx)
	case err != nil:
		return 0, errClosed
	case e.pollErr != nil:
		return 0, stepError("read event", e.pollErr)
	}
	return binary.NativeEndian.Uint64(e.cookie[:]), nil
}
