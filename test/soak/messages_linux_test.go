package soak

import (
	"context"
	"errors"
	"io"
)

// A messenger is what ucp and ucx both offer for tagged and active messages.
type messenger interface {
	Send(ctx context.Context, tag uint64, buf []byte) error
	SendSync(ctx context.Context, tag uint64, buf []byte) error
	sendActive(ctx context.Context, buf []byte) error
	probe(tag, mask uint64) (length int, ok bool)
	// recv returns how many bytes of buf hold the message.
	recv(ctx context.Context, tag, mask uint64, buf []byte) (got stamp, n int, err error)
}

// messaging has the lanes that ucp and ucx share.
type messaging struct {
	blocking
	messenger messenger
	// ctx is the parent of the lanes' contexts.
	ctx context.Context
	// withdraws says that a send which gives up is never delivered.
	withdraws bool
}

// A tag is a stamp with a topic in place of the connection. Each lane is a topic,
// and so are the notifications of its transfers, and the window's key.
const (
	maxLanes    = 8
	notifyTopic = maxLanes
	keyTopic    = 2 * maxLanes
	topicBits   = 5

	topicMask      = ^uint64(1<<(2*fieldBits) - 1)
	connectionMask = ^uint64(1<<(2*fieldBits+topicBits) - 1)
)

func (m *messaging) tag(topic int, number uint64, length int) stamp {
	return newStamp(m.Connection<<topicBits|topic, number, length)
}

func (m *messaging) anyOf(topic int) uint64 { return uint64(m.tag(topic, 0, 0)) }

func (m *messaging) sendActive(s slot) error {
	for m.goesOn(s) {
		message := newStamp(m.Connection, m.sent.Load(), sizeUpTo(s.random, m.Slot-stampSize))
		send := func(ctx context.Context) error {
			buf := s.source(append(message.bytes(), message.payload()...))
			defer poison(buf)
			return m.messenger.sendActive(ctx, buf)
		}
		var err error
		if m.withdraws {
			err = hurried(m.ctx, s.random, send, func() {})
		} else {
			err = send(m.ctx)
		}
		if err != nil {
			return err
		}
		m.sent.Add(1)
		m.count(stampSize + message.length())
	}
	return nil
}

func (m *messaging) startTagged(s slot, lane int) {
	receiving := s.fork()
	m.spawn(func() error { return m.send(s, lane) })
	m.spawn(func() error { return m.recv(receiving, lane) })
}

// send numbers a lane's tagged messages, and the tries of each. An empty one is the last.
func (m *messaging) send(s slot, lane int) error {
	number := uint64(0)
	for ; m.goesOn(s); number += maxTries {
		n, try := sizeUpTo(s.random, m.Slot), number
		send := pick(s.random, m.messenger.Send, m.messenger.Send, m.messenger.Send, m.messenger.SendSync)
		err := hurried(m.ctx, s.random, func(ctx context.Context) error {
			tag := m.tag(lane, try, n)
			buf := s.source(tag.payload())
			defer poison(buf)
			return send(ctx, uint64(tag), buf)
		}, func() { try++ })
		if err != nil {
			return err
		}
		m.count(n)
	}
	return m.messenger.Send(m.ctx, uint64(m.tag(lane, number, 0)), nil)
}

func (m *messaging) recv(s slot, lane int) error {
	for last := uint64(fieldMask); ; {
		size := m.Slot
		if length, ok := m.messenger.probe(m.anyOf(lane), topicMask); ok && oneIn(s.random, 2) {
			size = length >> s.random.IntN(2) // too short, half of the time
		}
		buf := m.lend(s, 0, size)
		var got stamp
		var n int
		err := hurried(m.ctx, s.random, func(ctx context.Context) (err error) {
			got, n, err = m.messenger.recv(ctx, m.anyOf(lane), topicMask, buf)
			return err
		}, func() { poison(buf) })
		if err != nil && (!errors.Is(err, io.ErrShortBuffer) || got.length() <= size) {
			poison(buf)
			return err
		}
		next := got.number()/maxTries == (last+maxTries)&fieldMask/maxTries
		repeated := got.number()/maxTries == last/maxTries && got.number() > last && !m.withdraws
		if got != m.tag(lane, got.number(), got.length()) || !next && !repeated {
			m.fault("lane %d of connection %d got %v after message %d", lane, m.Connection, got, last)
		}
		if err == nil || m.withdraws { // of a message that is too long, ucx keeps nothing
			m.check(difference(got.payload()[:min(got.length(), size)], buf[:n]), got)
			poison(buf[:n])
		} else {
			poison(buf)
		}
		last = got.number()
		if got.length() == 0 {
			return nil
		}
	}
}
