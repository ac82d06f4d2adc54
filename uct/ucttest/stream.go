package ucttest

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A stream is a numbered run of messages of mixed sizes and forms, which the
// receiver checks as they arrive. Each starts with
//
//	number:4 length:2 stream:2
type stream struct {
	ep   *uct.Endpoint
	id   int
	sent int
	err  error // what stopped it
}

const maxStreamMessage = 9000

var streamPattern = pattern(-2, maxStreamMessage+256)

func streamPayload(number, length int) []byte {
	return streamPattern[number%251:][:length-uct.AmHeaderSize]
}

// send posts the next message.
func (s *stream) send() error {
	limits := s.ep.Interface().Attributes().Am
	limit := min(limits.MaxShort, 300)
	if s.sent%4 == 3 {
		limit = min(limits.MaxBcopy, maxStreamMessage)
	}
	length := uct.AmHeaderSize + s.sent*7919%(limit-uct.AmHeaderSize+1)
	header, payload := uint64(s.id)<<48|uint64(length)<<32|uint64(uint32(s.sent)), streamPayload(s.sent, length)
	var err error
	if s.sent%4 != 3 {
		err = s.ep.AmShort(streamID, header, payload)
	} else {
		_, err = s.ep.AmBcopy(streamID, length, func(dst []byte) int {
			binary.LittleEndian.PutUint64(dst, header)
			return uct.AmHeaderSize + copy(dst[uct.AmHeaderSize:], payload)
		})
	}
	if err == nil {
		s.sent++
	}
	return err
}

// request returns a request that sends a message a turn for as long as more.
func (s *stream) request(more func() bool) *uct.Request {
	return &uct.Request{
		Run: func() uct.Outcome {
			if !more() {
				return uct.Finished
			}
			switch err := s.send(); {
			case errors.Is(err, ucs.ErrNoResource):
				return uct.Blocked
			case err != nil:
				s.err = err
			}
			return uct.Yielded
		},
		Dropped: func(err error) { s.err = err },
	}
}

// upTo returns a request that sends until count messages have gone.
func (s *stream) upTo(count int) *uct.Request {
	return s.request(func() bool { return s.sent < count })
}

// A streamLog is what a node has received of each stream.
type streamLog struct {
	Counts [64]int
	Fault  string
}

func (l *streamLog) receive(m uct.Message) {
	if len(m.Data) < uct.AmHeaderSize {
		l.Fault = fmt.Sprintf("a message has only %d bytes", len(m.Data))
		return
	}
	header := binary.LittleEndian.Uint64(m.Data)
	id, length, number := int(header>>48), int(uint16(header>>32)), int(uint32(header))
	switch {
	case l.Fault != "":
	case id >= len(l.Counts) || length != len(m.Data) || length > maxStreamMessage:
		l.Fault = fmt.Sprintf("a message of %d bytes has the header %#x", len(m.Data), header)
	case number != l.Counts[id]:
		l.Fault = fmt.Sprintf("stream %d: got message %d, want %d", id, number, l.Counts[id])
	case !bytes.Equal(m.Data[uct.AmHeaderSize:], streamPayload(number, length)):
		l.Fault = fmt.Sprintf("stream %d: message %d has the wrong bytes", id, number)
	default:
		l.Counts[id]++
	}
}

var peerStreams = Remote(func(n *Node, _ None) streamLog { return n.streams })

type streamSpec struct{ Endpoint, ID, Count int }

var startStream = Remote(func(n *Node, spec streamSpec) None {
	s := &stream{ep: n.Endpoints[spec.Endpoint], id: spec.ID}
	require.NoError(n.T, s.ep.Enqueue(s.upTo(spec.Count)))
	return None{}
})

// StartStream makes the peer send count checked messages on its first endpoint,
// as the stream with the given id, which is below 64.
func (p *Peer) StartStream(id, count int) { startStream(p, streamSpec{0, id, count}) }

// AwaitStream waits until exactly count messages of a stream have arrived here.
func (p *Pair) AwaitStream(id, count int) {
	p.t.Helper()
	p.awaitLog(id, count, func() *streamLog { return &p.streams })
}

// awaitDelivery waits until all that s has sent has reached the peer.
func (p *Pair) awaitDelivery(s *stream) {
	p.t.Helper()
	p.awaitLog(s.id, s.sent, func() *streamLog { return new(peerStreams(p.Peer, None{})) })
}

func (p *Pair) awaitLog(id, count int, read func() *streamLog) {
	p.t.Helper()
	var log *streamLog
	p.Until("a stream to arrive", func() bool {
		log = read()
		return log.Counts[id] >= count || log.Fault != ""
	})
	require.Empty(p.t, log.Fault)
	require.Equal(p.t, count, log.Counts[id], "the messages of stream %d", id)
}

// maxUnreceived is the most messages, of about a KiB on average, that a sender
// may be allowed ahead of a receiver that does nothing.
const maxUnreceived = 32 << 10

// fill sends to a peer that is not receiving until progress frees no resources.
func (p *Pair) fill(s *stream) {
	p.t.Helper()
	for start, refusals, idle := s.sent, 0, 0; refusals < 3; {
		err := s.send()
		if err == nil {
			refusals = 0
			require.Less(p.t, s.sent-start, maxUnreceived, "the sender is never held back")
			continue
		}
		require.True(p.t, err == ucs.ErrNoResource, "want a bare ErrNoResource, got %v", err) //nolint:errorlint // it must not be wrapped
		refusals++
		p.step(&idle)
	}
}
