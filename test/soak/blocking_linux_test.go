package soak

import (
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"sync"
	"time"

	"github.com/gouct/gouct/internal/testenv"
)

// blocking is what the carriers of ucp, ucpnet and ucx share: a net.Conn, whose
// lanes are goroutines.
type blocking struct {
	*end
	stream  net.Conn
	closing sync.WaitGroup
}

func patient() (context.Context, context.CancelFunc) {
	return testenv.Patience(context.Background(), patience)
}

func (b *blocking) spawn(body func() error) {
	b.running.Add(1)
	go func() {
		defer b.running.Add(-1)
		b.refused(body())
	}()
}

func (b *blocking) abort() { b.closing.Go(func() { _ = b.stream.Close() }) } // fails if the peer has

func (b *blocking) close() error {
	if b.stream == nil {
		return nil
	}
	b.abort()
	b.closing.Wait()
	ctx, cancel := patient()
	defer cancel()
	for b.running.Load() > 0 && ctx.Err() == nil {
		time.Sleep(time.Millisecond)
	}
	return nil
}

// goesOn lets a lane rest, and reports whether it should take another step.
func (b *blocking) goesOn(s slot) bool {
	time.Sleep(b.rest(s))
	return !b.draining.Load()
}

// fork returns the slot for a lane's second goroutine, which only receives.
func (s slot) fork() slot {
	return slot{random: rand.New(rand.NewPCG(s.random.Uint64(), 0)), in: s.in, shadow: s.shadow}
}

// soon returns a deadline that a call may well miss, or mostly none.
func soon(r *rand.Rand) time.Time {
	if !oneIn(r, 8) {
		return time.Time{}
	}
	return time.Now().Add(time.Duration(sizeUpTo(r, 2000)) * time.Microsecond)
}

// maxTries bounds hurried, so that a tag has room for the number of a try.
const maxTries = 8

// hurried repeats a call until its context does not cut it short. Between the
// tries it calls again.
func hurried(parent context.Context, r *rand.Rand, call func(context.Context) error, again func()) error {
	for range maxTries - 1 {
		deadline := soon(r)
		if deadline.IsZero() {
			break
		}
		ctx, cancel := context.WithDeadline(parent, deadline)
		err := call(ctx)
		cancel()
		if !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
		again()
	}
	return call(parent)
}

// source returns a copy of data in registered memory or in a plain slice.
func (s slot) source(data []byte) []byte {
	if oneIn(s.random, 2) {
		return s.stage(data)
	}
	return append([]byte{}, data...)
}

// streamAt returns up to n bytes of the stream from a position.
func (b *blocking) streamAt(position uint64, n int) []byte {
	return payload(uint64(b.Connection)<<32+position/maxSlot, maxSlot)[position%maxSlot:][:min(n, int(maxSlot-position%maxSlot))]
}

// startStream runs the byte stream in both directions, until CloseWrite ends it.
func (b *blocking) startStream(s slot) {
	receiving := s.fork()
	b.spawn(func() error {
		if err := b.write(s); err != nil {
			return err
		}
		return b.stream.(interface{ CloseWrite() error }).CloseWrite()
	})
	b.spawn(func() error { return b.read(receiving) })
}

func (b *blocking) write(s slot) error {
	for b.goesOn(s) {
		buf := s.source(b.streamAt(b.streamWritten.Load(), sizeUpTo(s.random, b.Slot)))
		if err := b.stream.SetWriteDeadline(soon(s.random)); err != nil {
			poison(buf)
			return err
		}
		n, err := b.stream.Write(buf)
		poison(buf)
		b.streamWritten.Add(uint64(n))
		b.count(n)
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return err
		}
	}
	return nil
}

// readSome reads and checks a part of the stream, unless a deadline comes first.
func (b *blocking) readSome(s slot, deadline time.Time) error {
	position := b.streamRead.Load()
	if err := b.stream.SetReadDeadline(deadline); err != nil {
		return err
	}
	offset, n := s.span(len(b.streamAt(position, b.Slot)))
	buf := b.lend(s, offset, n)
	n, err := b.stream.Read(buf)
	b.check(difference(b.streamAt(position, n), buf[:n]), "the stream")
	poison(buf)
	b.streamRead.Add(uint64(n))
	if errors.Is(err, os.ErrDeadlineExceeded) {
		return nil
	}
	return err
}

func (b *blocking) read(s slot) (err error) {
	for err == nil {
		err = b.readSome(s, soon(s.random))
	}
	if err == io.EOF { //nolint:errorlint // a failure must not pass for the end
		return nil
	}
	return err
}
