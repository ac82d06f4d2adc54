//go:build linux

package shm

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/gouct/gouct/ucs"
)

// A note is a message on a channel's socket, which carries only what shared
// memory cannot: descriptors, and the news that a side has gone.
type note struct {
	Version uint8
	Kind    noteKind

	// Of a hello and a welcome.
	Slot uint16 // the channel's, in the sender's bell
	// Of a hello.
	From     name
	Endpoint uint64 // the id that was dialed, or zero
	// Of a welcome: where the sender has mapped its ledger and its bell.
	LedgerAt, BellAt uint64

	Key    packedKey // of a request
	Reason farewell  // of a goodbye
}

// protocolVersion covers the notes and the layout of all shared memory.
const protocolVersion = 2

type noteKind uint8

const (
	noteHello   noteKind = iota // dialer: the bell's page and eventfd, and the segment
	noteWelcome                 // acceptor: the bell's page and eventfd, and the ledger
	noteKnock                   // dialer: a ring of the bell that it has not been given yet
	noteRequest                 // dialer: asks for the memory behind a key
	noteGrant                   // acceptor: that memory
	noteDenial                  // acceptor: the key names none
	noteGoodbye                 // either
	numNoteKinds
)

const maxNoteFDs = 3

var (
	noteFDs  = [numNoteKinds]int{noteHello: 3, noteWelcome: 3, noteGrant: 1}
	noteSize = binary.Size(note{})
)

func (n note) encode() []byte {
	n.Version = protocolVersion
	b, _ := binary.Append(nil, binary.LittleEndian, &n) // fails only for a type of no fixed size
	return b
}

func decodeNote(b []byte, fds int) (n note, err error) {
	if len(b) > 0 && b[0] != protocolVersion {
		return n, violation("version %d of the shm protocol, not %d", b[0], protocolVersion)
	}
	if _, err := binary.Decode(b, binary.LittleEndian, &n); err != nil || len(b) != noteSize ||
		n.Kind >= numNoteKinds || fds != noteFDs[n.Kind] || n.Slot >= maxChannels || n.Reason >= numFarewells {
		return n, violation("a malformed note of %d bytes and %d descriptors", len(b), fds)
	}
	return n, nil
}

// A farewell is why a side ends a channel.
type farewell uint8

const (
	farewellClosed farewell = iota
	farewellProtocol
	farewellNoEndpoint
	farewellResources
	numFarewells
)

var (
	errPeerDied    = fmt.Errorf("%w: its process ended, or it refused the connection", ucs.ErrPeerFailed)
	farewellErrors = [numFarewells]error{
		farewellClosed:     fmt.Errorf("%w: it closed the connection", ucs.ErrPeerFailed),
		farewellProtocol:   fmt.Errorf("%w: it found a %w in the shared ring or on the socket", ucs.ErrPeerFailed, ucs.ErrProtocol),
		farewellNoEndpoint: fmt.Errorf("%w: %w: its endpoint is closed, or connected to another", ucs.ErrPeerFailed, ucs.ErrStale),
		farewellResources:  fmt.Errorf("%w: it ran out of descriptors, mappings or channels", ucs.ErrPeerFailed),
	}
)

// farewellFor returns what to tell the peer of a channel that ends with err.
func farewellFor(err error) farewell {
	if errors.Is(err, ucs.ErrProtocol) {
		return farewellProtocol
	}
	return farewellClosed
}

func violation(format string, args ...any) error {
	return fmt.Errorf("%w: the peer sent %s", ucs.ErrProtocol, fmt.Sprintf(format, args...))
}
