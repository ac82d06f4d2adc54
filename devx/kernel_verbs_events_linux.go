package devx

import (
	"context"
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// eventRelay gives verbs the event channels of DEVX. Verbs fix an object's event
// file when it is made, so all report to two files, and two sleeping goroutines
// pass the events on to the subscribers' pipes.
type eventRelay struct {
	completions, async *uverbs.EventFile
	tokens             atomic.Uint64
	running            sync.WaitGroup

	mu            sync.Mutex
	subscriptions map[uint64][]subscription // by token
	pipes         map[*os.File]*os.File     // writing ends, by reading end
}

type subscription struct {
	event   EventType
	channel *os.File
	cookie  uint64
}

// asyncEvents translates enum ib_event_type.
var asyncEvents = map[uint32]EventType{
	0: EventCQError, 1: EventQPFatal, 2: EventQPInvalidRequest, 3: EventQPAccessError, 16: EventLastWQE,
	9: EventPortChange, 10: EventPortChange, 11: EventPortChange, 12: EventPortChange, 17: EventPortChange, 18: EventPortChange,
}

func newEventRelay(ctx *uverbs.Context) (*eventRelay, error) {
	r := &eventRelay{subscriptions: map[uint64][]subscription{}, pipes: map[*os.File]*os.File{}}
	var err error
	r.async, err = ctx.OpenAsyncEvents()
	if err != nil {
		return nil, err
	}
	r.completions, err = ctx.CreateCompChannel()
	if err != nil {
		return nil, errors.Join(err, r.async.Close())
	}
	var comp abi.CompEventDesc
	r.relay(r.completions, abi.Bytes(&comp), func() { r.deliver(comp.CQHandle, EventCompletion) })
	var async abi.AsyncEventDesc
	r.relay(r.async, abi.Bytes(&async), func() {
		if event, ok := asyncEvents[async.EventType]; event == EventPortChange {
			r.deliver(0, event)
		} else if ok {
			r.deliver(async.Element, event)
		}
	})
	return r, nil
}

// relay handles each record of a file. When the file fails, the device is gone,
// and subscribers learn so from the end of their pipes.
func (r *eventRelay) relay(from *uverbs.EventFile, record []byte, handle func()) {
	r.running.Go(func() {
		for {
			if _, err := from.Read(context.Background(), record); err != nil {
				r.closePipes(func(*os.File) bool { return true })
				return
			}
			handle()
		}
	})
}

func (r *eventRelay) close() error {
	err := errors.Join(r.async.Close(), r.completions.Close())
	r.running.Wait()
	r.closePipes(func(*os.File) bool { return true })
	return err
}

func (r *eventRelay) newToken() uint64 { return r.tokens.Add(1) }

func (r *eventRelay) open() (*os.File, error) {
	r.closePipes(func(channel *os.File) bool { return uverbs.WithFD(channel, func(int) error { return nil }) != nil })
	channel, w, err := os.Pipe()
	if err == nil {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.pipes[channel] = w
	}
	return channel, err
}

func (r *eventRelay) closePipes(which func(channel *os.File) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for channel, w := range r.pipes {
		if which(channel) {
			_ = w.Close() // nothing is buffered
			delete(r.pipes, channel)
		}
	}
}

func (r *eventRelay) subscribe(token uint64, s subscription) {
	r.mu.Lock()
	defer r.mu.Unlock()
	live := slices.DeleteFunc(r.subscriptions[token], func(s subscription) bool { return r.pipes[s.channel] == nil })
	r.subscriptions[token] = append(live, s)
}

func (r *eventRelay) forget(token uint64) {
	if token != 0 {
		r.mu.Lock()
		defer r.mu.Unlock()
		delete(r.subscriptions, token)
	}
}

func (r *eventRelay) deliver(token uint64, event EventType) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, s := range r.subscriptions[token] {
		w := r.pipes[s.channel]
		if s.event != event || w == nil {
			continue
		}
		record := binary.NativeEndian.AppendUint64(nil, s.cookie)
		err := uverbs.WithFD(w, func(fd int) error { _, err := unix.Write(fd, record); return err })
		if errors.Is(err, unix.EAGAIN) {
			// A full channel must neither lose the event nor hold up the others.
			go func() { _, _ = w.Write(record) }() // fails only if the channel is closed
		}
	}
}
