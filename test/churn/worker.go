package churn

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
)

const (
	blockSize = 1280 << 10 // enough for rails to take an interest
	blocks    = 3
	// Data is made of bytes below these, which fill what nobody may write or deliver.
	unusedByte  = 0xee
	evictedByte = 0xdd
)

// A worker runs one transfer at a time, on memory of its own.
type worker struct {
	client, server *ucp.Conn
	seen           *outcomes
	random         *rand.Rand
	tag            uint64 // of the last notification
	took           time.Duration

	noise   []byte // that data is cut from
	blocks  [blocks]*block
	retired []byte // of the last Register that was evicted
	// Steps take turns at these, so that one is idle while the next transfer runs.
	locals [3]local
}

// A block is a Memory of the server's.
type block struct {
	memory     *ucp.Memory
	remote     *ucp.Remote
	bytes      []byte
	registered bool
	want       []byte
	evicted    bool
}

// A local is where the client's spans are: in a Go slice, or else in a Memory.
type local struct {
	bytes  []byte
	memory *ucp.Memory
}

func (w *worker) open(ctx context.Context) (err error) {
	w.noise = make([]byte, 2*blockSize)
	for i := range w.noise {
		w.noise[i] = byte(w.random.Uint32() >> 25)
	}
	for i := range w.locals {
		l := &w.locals[i]
		if i > 0 {
			l.memory, err = ucp.Allocate(blocks*blockSize, 0)
			if err != nil {
				return err
			}
			l.bytes = l.memory.Bytes()
		} else {
			l.bytes = make([]byte, blocks*blockSize)
		}
		fill(l.bytes, unusedByte)
	}
	for i := range w.blocks {
		if err := w.renew(ctx, i); err != nil {
			return err
		}
	}
	return nil
}

func (w *worker) close() (err error) {
	for _, b := range w.blocks {
		if b != nil {
			err = errors.Join(err, b.remote.Close(), b.memory.Close())
		}
	}
	for _, l := range w.locals {
		if l.memory != nil {
			err = errors.Join(err, l.memory.Close())
		}
	}
	return err
}

func (w *worker) data(n int) []byte { return w.noise[w.random.IntN(blockSize):][:n] }

// renew makes a block, and opens it.
func (w *worker) renew(ctx context.Context, i int) (err error) {
	const access = ucp.RemoteRead | ucp.RemoteWrite
	b := &block{registered: w.random.IntN(2) == 0, want: slices.Clone(w.data(blockSize))}
	if b.registered {
		b.memory, err = ucp.Register(make([]byte, blockSize), access)
	} else {
		b.memory, err = ucp.Allocate(blockSize, access)
	}
	if err != nil {
		return err
	}
	b.bytes = b.memory.Bytes()
	copy(b.bytes, b.want)
	descriptor, err := b.memory.Descriptor()
	if err == nil {
		b.remote, err = w.client.Open(ctx, descriptor)
	}
	if err != nil {
		return errors.Join(err, b.memory.Close())
	}
	w.blocks[i] = b
	return nil
}

// evict closes a block and, as a cache would, uses its bytes for something else at once.
func (w *worker) evict(b *block) error {
	b.evicted = true
	if err := b.memory.Close(); err != nil {
		return err
	}
	if b.registered {
		fill(b.bytes, evictedByte)
		w.retired = b.bytes
	}
	return nil
}

// A piece is what the worker knows of a span.
type piece struct {
	block  *block
	offset int
	local  []byte
}

// plan cuts the blocks into spans of all sizes, some of them adjacent.
func (w *worker) plan(l local) (spans []ucp.Span, pieces []piece) {
	byName := l.memory != nil && w.random.IntN(2) == 0
	for place, i := range w.random.Perm(blocks) {
		longest := 1 << (8 + w.random.IntN(15))
		for at, count := 0, 0; at < blockSize && count < 100; count++ {
			n, b := min(w.random.IntN(longest), blockSize-at), w.blocks[i]
			p := piece{b, at, l.bytes[place*blockSize+at:][:n]}
			span := ucp.Span{Remote: b.remote, Offset: int64(at), Buf: p.local}
			if byName {
				span.Buf, span.Memory, span.MemoryOffset, span.Len = nil, l.memory, int64(place*blockSize+at), n
			}
			spans, pieces = append(spans, span), append(pieces, p)
			at += n + w.random.IntN(2)*w.random.IntN(5000)
		}
	}
	return spans, pieces
}

func (w *worker) step(ctx context.Context) error {
	w.tag++
	direction := ucp.Direction(w.random.IntN(2))
	spans, pieces := w.plan(w.locals[w.tag%uint64(len(w.locals))])
	if direction == ucp.Put {
		for _, p := range pieces {
			copy(p.local, w.data(len(p.local)))
		}
	}
	transfer, err := w.client.StartTransfer(ucp.TransferConfig{Direction: direction, Spans: spans, Notification: &ucp.Notification{Tag: w.tag}})
	if err != nil {
		return err
	}
	canceled, err := w.disturb(ctx, transfer)
	if err != nil {
		return err
	}
	ended, outcome := transfer.Poll()
	if !ended || len(transfer.Done()) > 0 {
		return errors.New("the transfer did not end exactly once")
	}
	var firstErr error
	for i, p := range pieces {
		result := transfer.Result(i)
		if err := w.judge(direction, p, result, canceled); err != nil {
			return fmt.Errorf("span %d of %d, with %d bytes: %w", i, len(pieces), len(p.local), err)
		}
		if firstErr == nil {
			firstErr = result
		}
		fill(p.local, unusedByte)
	}
	switch {
	case outcome == nil && firstErr == nil:
		_, err = w.server.Recv(ctx, w.tag, ucp.ExactTag, nil)
	case firstErr == nil && canceled && errors.Is(outcome, ucs.ErrCanceled): // in its notification
	case !errors.Is(outcome, firstErr) || firstErr == nil:
		err = fmt.Errorf("the transfer gives %q, and its first failed span %q", fmt.Sprint(outcome), fmt.Sprint(firstErr))
	}
	for i, b := range w.blocks {
		if b.evicted && err == nil {
			err = errors.Join(b.remote.Close(), w.renew(ctx, i))
		}
	}
	return errors.Join(err, w.checkQuiet())
}

// disturb returns when the transfer has ended.
func (w *worker) disturb(ctx context.Context, transfer *ucp.Transfer) (canceled bool, err error) {
	start, what, victim := time.Now(), w.random.IntN(5), w.blocks[w.random.IntN(blocks)]
	delay := time.Duration(max(w.random.Float64()-0.2, 0) * float64(w.took))
	evicts, cancels := what == 0 || what == 1, what == 1 || what == 2
	if evicts || cancels {
		time.Sleep(delay)
	}
	if evicts {
		err = w.evict(victim)
	}
	if cancels {
		transfer.Cancel()
	}
	select {
	case <-transfer.Done():
	case <-ctx.Done():
		err = errors.Join(context.Cause(ctx), transfer.Wait(ctx))
	}
	if !evicts && !cancels {
		w.took = min(time.Since(start), 50*time.Millisecond)
	}
	return cancels, err
}

// judge checks a span's result and its bytes, and notes what a put has changed.
func (w *worker) judge(direction ucp.Direction, p piece, result error, canceled bool) error {
	switch {
	case result == nil:
		w.seen.moved.Add(1)
	case p.block.evicted && errors.Is(result, ucs.ErrRemoteAccess):
		w.seen.evicted.Add(1)
	case canceled && errors.Is(result, ucs.ErrCanceled):
		w.seen.canceled.Add(1)
	default:
		return fmt.Errorf("it failed for no reason: %w", result)
	}
	want := p.block.want[p.offset:][:len(p.local)]
	if direction == ucp.Get {
		return checkLanded(p.local, want, func(int) byte { return unusedByte }, result == nil)
	}
	if p.block.evicted {
		return nil
	}
	got := p.block.bytes[p.offset:][:len(p.local)]
	err := checkLanded(got, p.local, func(i int) byte { return want[i] }, result == nil)
	copy(want, got)
	return err
}

// checkLanded allows a span that has failed to have left any of the old bytes.
func checkLanded(got, fresh []byte, old func(i int) byte, whole bool) error {
	if bytes.Equal(got, fresh) {
		return nil
	}
	for i := range got {
		if got[i] != fresh[i] && (whole || got[i] != old(i)) {
			return fmt.Errorf("byte %d is %#x, not %#x", i, got[i], fresh[i])
		}
	}
	return nil
}

// checkQuiet finds writes that were outside their span, or later than its end.
func (w *worker) checkQuiet() error {
	for _, l := range w.locals {
		if bytes.Count(l.bytes, []byte{unusedByte}) != len(l.bytes) {
			return errors.New("a get wrote outside its span, or after its end")
		}
	}
	for _, b := range w.blocks {
		if !b.evicted && !bytes.Equal(b.bytes, b.want) {
			return errors.New("a put wrote outside its span, or after its end")
		}
	}
	if bytes.Count(w.retired, []byte{evictedByte}) != len(w.retired) {
		return errors.New("a put wrote to memory that had been closed")
	}
	return nil
}

func fill(b []byte, value byte) {
	if len(b) > 0 {
		b[0] = value
	}
	for n := 1; n < len(b); n *= 2 {
		copy(b[n:], b[:n])
	}
}
