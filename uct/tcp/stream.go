package tcp

import (
	"encoding/binary"
	"errors"
	"time"

	"github.com/gouct/gouct/internal/netio/liveness"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
)

// A stream is one connection as the worker sees it: that of an endpoint, or one
// that a peer made to the interface.
type stream struct {
	iface *iface
	host  *driver.EndpointHost // nil if there is no endpoint on this side
	link  *softrma.Link
	out   *outbox
	sock  socket // noSocket unless the worker is polling it
	slot  int    // in iface.streams
	ended bool   // failed or closed

	// Sending.
	sent      uint64        // frames that a goodbye counts
	flushed   uint64        // those before the latest flush
	held      bool          // frames wait for company
	heldSince time.Duration // when the first of them came
	answering bool          // something has arrived since the last write
	growing   bool          // the user has added a frame since the last Progress
	batching  bool
	starved   bool // a frame was refused
	listed    bool // in iface.active
	wantsRoom bool // the event set reports when the socket is writable

	// Receiving.
	greeted  *greeting // this side's, until the peer's has come as a frame
	received uint64
	liveness liveness.Monitor
	bulky    bool   // the last frame was a large piece of a put or get
	partial  []byte // the start of an active message, with its frame header
	stub     [frameHeaderSize + max(softrma.MaxHeader, greetingSize)]byte
	stubLen  int // the start of a frame, too short to act on
}

func (i *iface) newStream(host *driver.EndpointHost, out *outbox) *stream {
	s := &stream{iface: i, host: host, out: out, sock: noSocket}
	s.link = softrma.NewLink((*accessChannel)(s), maxAccess, &i.board.domain.Table, host)
	return s
}

// fail ends the stream, and its endpoint if it has one.
func (s *stream) fail(err error) {
	switch {
	case s.ended:
	case s.host != nil:
		s.ended = true
		s.host.Fail(err)
	default:
		_ = s.close(err) // nobody is left to tell
	}
}

func (s *stream) close(reason error) error {
	// The goodbye lets the peer end a flush that crossed it.
	var goodbye []byte
	if !s.ended && !s.link.Refused() {
		goodbye = binary.LittleEndian.AppendUint64(nil, s.received)
	}
	s.ended = true
	err := errors.Join(s.iface.forget(s), s.out.close(goodbye))
	s.iface.buffers.put(s.partial)
	s.partial = nil
	if s.iface.open == 0 {
		s.iface.buffers.empty()
	}
	s.link.Abort(reason)
	return err
}
