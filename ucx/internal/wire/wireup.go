package wire

import (
	"errors"
	"fmt"
	"io"
)

// A Step is the type of a wireup message.
type Step uint8

// The steps that we take part in.
const (
	PreRequest Step = iota // a server invites its client's Request
	Request
	Reply
	Ack
	Check   // does the endpoint still exist?
	Removed // it does not
	// ReplyAndAsk is a Reply after its sender has replaced a lane. It wants an Ack.
	ReplyAndAsk
)

// An ErrorMode says whether a UCX endpoint survives the failure of its peer. The
// two ends must agree.
type ErrorMode uint8

// The modes that we follow. UCX has a third, failover.
const (
	ErrorsNone ErrorMode = iota
	ErrorsPeer
)

// A WireupMessage pairs two endpoints and their lanes (ucp/wireup/wireup.h).
type WireupMessage struct {
	Step     Step
	Mode     ErrorMode
	Sequence uint16 // among the endpoints between the two workers
	From, To uint64 // endpoint ids; To is 0 until it is known
	Address  Address
}

const wireupLayout = WithUUID | WithResources

// Append appends the message's frame.
func (m *WireupMessage) Append(b []byte) []byte {
	p := le.AppendUint16([]byte{uint8(m.Step), uint8(m.Mode)}, m.Sequence)
	p = m.Address.Append(le.AppendUint64(le.AppendUint64(p, m.From), m.To), wireupLayout)
	return append(AppendHeader(b, Wireup, len(p)), p...)
}

var errFailover = fmt.Errorf("%w: the peer's endpoint is in failover mode; it must use UCP_ERR_HANDLING_MODE_PEER or NONE", errors.ErrUnsupported)

// ParseWireup decodes a frame's payload. The result points into b.
func ParseWireup(b []byte) (m WireupMessage, err error) {
	r := Reader{Rest: b}
	m = WireupMessage{Step: Step(r.Uint8()), Mode: ErrorMode(r.Uint8()), Sequence: r.Uint16(), From: r.Uint64(), To: r.Uint64()}
	switch {
	case r.Short || m.Step > ReplyAndAsk:
		return m, Malformed("a wireup message of type %d and %d bytes", m.Step, len(b))
	case m.Mode > ErrorsPeer:
		return m, errFailover
	}
	m.Address, err = ParseAddress(r.Rest, wireupLayout)
	return m, err
}

// An Introduction is what a client and a server send each other through the
// listener's socket (ucp/wireup/wireup_cm.c). Its device has no address.
type Introduction struct {
	From    uint64
	Mode    ErrorMode
	Address Address
	// Final says that no wireup messages follow. That is so if the peer runs with
	// UCX_CM_USE_ALL_DEVICES=n, which also changes the layout of the address.
	Final bool
}

const introductionV2 = 1 << 5

func (i *Introduction) layout() Layout {
	if i.Final {
		return 0
	}
	return WithResources
}

// Bytes encodes the introduction.
func (i *Introduction) Bytes() []byte {
	return i.Address.Append(append(le.AppendUint64(nil, i.From), introductionV2|uint8(i.Mode)), i.layout())
}

// ParseIntroduction decodes an introduction. The result points into b.
func ParseIntroduction(b []byte) (i Introduction, err error) {
	r := Reader{Rest: b}
	i.From = r.Uint64()
	header := r.Uint8()
	i.Mode = ErrorMode(header % introductionV2)
	if header < introductionV2 {
		r.Bytes(2)
	}
	switch {
	case r.Short || header >= 2*introductionV2:
		return i, Malformed("an introduction of %d bytes, with header %#x", len(b), header)
	case i.Mode > ErrorsPeer:
		return i, errFailover
	}
	// Read in the wrong layout, an address may still fill its bytes, but has no lane.
	i.Address, err = ParseAddress(r.Rest, i.layout())
	if err == nil && i.Address.hasTCPLane() {
		return i, nil
	}
	if final, wrong := ParseAddress(r.Rest, 0); wrong == nil && final.hasTCPLane() {
		i.Address, i.Final = final, true
		return i, nil
	}
	return i, err
}

func (a Address) hasTCPLane() bool {
	for _, i := range a.On(TCP) {
		if len(i.Endpoints) > 0 && len(i.Address) == len(TCPPort(0)) {
			return true
		}
	}
	return false
}

// A Status is one of UCX's error codes, or 0.
type Status int8

// The statuses that we send.
const (
	StatusOK          Status = 0
	StatusInvalid     Status = -5
	StatusCanceled    Status = -16
	StatusExceedsSize Status = -21
	StatusRejected    Status = -23
)

// A message on a listener's socket has a length, a status and padding before its
// data (uct/tcp/tcp_sockcm_ep.c).
const controlHeaderLen, maxControl = 16, 64 << 10

// WriteControl writes a message to a listener's socket.
func WriteControl(w io.Writer, status Status, data []byte) error {
	b := le.AppendUint64(le.AppendUint64(nil, uint64(len(data))), uint64(uint8(status)))
	_, err := w.Write(append(b, data...))
	return err
}

// ReadControl reads a message from a listener's socket.
func ReadControl(from io.Reader) (Status, []byte, error) {
	var header [controlHeaderLen]byte
	if _, err := io.ReadFull(from, header[:]); err != nil {
		return 0, nil, err
	}
	length := le.Uint64(header[:])
	if length > maxControl {
		return 0, nil, Malformed("the other end does not speak UCX's connection protocol")
	}
	data := make([]byte, length)
	_, err := io.ReadFull(from, data)
	return Status(header[8]), data, err
}
