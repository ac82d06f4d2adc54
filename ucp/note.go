package ucp

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/gouct/gouct/ucs"
)

// preamble opens the dialer's side of a handshake.
const preamble = "gouct ucp 1\n"

// A note is one step of a handshake. Little-endian, it is
//
//	kind:1 rank:4 and the lengths of name:2 offer:2 failure:2, then those three
type note struct {
	kind    noteKind
	rank    int    // in a Mesh's introduction
	name    string // there its secret, and in a proposal the transport
	offer   []byte
	failure string
}

type noteKind uint8

const (
	notePlain   noteKind = iota
	noteBusy             // the Mesh is connecting to the dialer itself
	noteRefusal          // the failure ends the handshake, not only a round
	numNoteKinds
)

const (
	noteHeader   = 11
	maxNote      = 16 << 10
	maxErrorText = 1 << 10
)

var errNotUCP = fmt.Errorf("%w: the peer does not speak this version of ucp", ucs.ErrProtocol)

func (n note) append(b []byte) []byte {
	b = binary.LittleEndian.AppendUint32(append(b, byte(n.kind)), uint32(n.rank))
	for _, length := range [...]int{len(n.name), len(n.offer), len(n.failure)} {
		b = binary.LittleEndian.AppendUint16(b, uint16(min(length, maxNote+1)))
	}
	return append(append(append(b, n.name...), n.offer...), n.failure...)
}

// readNote reads no byte beyond the note, since what follows may be the transport's.
func readNote(r io.Reader) (note, error) {
	var header [noteHeader]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return note{}, err
	}
	length := func(i int) int { return int(binary.LittleEndian.Uint16(header[5+2*i:])) }
	kind, offerAt := noteKind(header[0]), length(0)
	failureAt := offerAt + length(1)
	size := failureAt + length(2)
	if kind >= numNoteKinds || size > maxNote {
		return note{}, errNotUCP
	}
	body := make([]byte, size)
	if _, err := io.ReadFull(r, body); err != nil {
		return note{}, err
	}
	rank := int(binary.LittleEndian.Uint32(header[1:]))
	return note{kind, rank, string(body[:offerAt]), body[offerAt:failureAt], string(body[failureAt:])}, nil
}

// readPreamble refuses junk at its first byte.
func readPreamble(r io.Reader) error {
	var got [len(preamble)]byte
	for n := 0; n < len(got); {
		more, err := r.Read(got[n:])
		if n += more; string(got[:n]) != preamble[:n] {
			return errNotUCP
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (n note) failing(err error) note {
	if err != nil {
		n.failure = err.Error()
		n.failure = n.failure[:min(len(n.failure), maxErrorText)]
	}
	return n
}

func (n note) err() error {
	if n.failure == "" {
		return nil
	}
	return peerError(n.failure)
}

// A peerError is the peer's reason for refusing.
type peerError string

func (e peerError) Error() string { return "at the peer: " + string(e) }
func (peerError) Unwrap() error   { return ucs.ErrUnreachable }
