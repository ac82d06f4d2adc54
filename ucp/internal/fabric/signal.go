package fabric

import (
	"encoding/binary"
	"fmt"

	"github.com/gouct/gouct/ucs"
)

// A signal is what the Rails of a connection tell each other over its link. The side
// that reads and writes is the initiator, and numbers its lanes. The other is the target.
type signal struct {
	signalHeader
	body []byte
}

type signalHeader struct {
	Kind signalKind
	Rail uint8
	Lane uint64
	// Number depends on the kind.
	Number uint64
	// Memory is the ID that the target has given one of its memories.
	Memory uint64
}

type signalKind uint8

const (
	// openLane has the initiator's IP address on the rail in 16 bytes, and then its
	// endpoint's address. Number is how often the rail has failed to open in a row.
	openLane signalKind = iota
	// laneOpened has the target's endpoint address in Number bytes, and then a key to read.
	laneOpened
	// laneRefused has the reason.
	laneRefused
	// dropLane asks the target to close its end, and laneDropped says that it has, so that
	// nothing which was sent on the lane can still be written.
	dropLane
	laneDropped
	// fenceLane is for a lane whose laneDropped a job has stopped waiting for. The target closes
	// its end before it reads on, so that none of the lane's writes lands after what follows.
	fenceLane
	// askKey asks for a key to Memory on the device of Lane. Its answer has its Number.
	askKey
	// keyGiven has the key, and keyRefused the reason why there is none.
	keyGiven
	keyRefused
	// memoryGone and laneGone say that what the question named does not exist.
	memoryGone
	laneGone
)

const (
	// MaxSignal is the longest message that a Peer is told.
	MaxSignal = 4 << 10
	ipSize    = 16
)

func (s signal) encode() []byte {
	b, _ := binary.Append(nil, binary.LittleEndian, s.signalHeader) // fails only for other types
	return append(b, s.body...)
}

func decodeSignal(b []byte) (s signal, err error) {
	n, err := binary.Decode(b, binary.LittleEndian, &s.signalHeader)
	if err != nil || s.Kind > laneGone || s.Rail >= maxRails {
		return s, badSignal("a malformed signal")
	}
	s.body = b[n:]
	return s, nil
}

func badSignal(what string) error { return fmt.Errorf("%w: the peer sent %s", ucs.ErrProtocol, what) }
