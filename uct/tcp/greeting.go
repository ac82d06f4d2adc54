package tcp

import (
	"encoding/binary"
	"fmt"
	"io"
	"net"

	"github.com/gouct/gouct/ucs"
)

// A connection opens with an exchange of greetings. The dialer sends verdictAsk,
// and the listener answers once its endpoint has
// called Connect. Two endpoints may dial each other, and at several addresses, so
// one side sends verdictChosen on the one connection that they keep. If that side
// is the dialer, it waits for verdictWelcome first.
//
// A greeting is, little-endian:
//
//	"gouct" version:1 verdict:1 0 to:16 from:16
type greeting struct {
	verdict  verdict
	to, from name
}

// A name identifies an interface, or with a number one of its endpoints.
type name struct{ id, endpoint uint64 }

func (n name) before(other name) bool {
	return n.id < other.id || n.id == other.id && n.endpoint < other.endpoint
}

type verdict uint8

const (
	verdictAsk verdict = iota + 1
	verdictWelcome
	verdictChosen
	verdictStranger // another interface listens here
	verdictNoEndpoint
	verdictTaken
)

const (
	magic           = "gouct"
	protocolVersion = 2
	greetingSize    = 40
)

var (
	errNotGouct   = fmt.Errorf("%w: the other side is not gouct's tcp transport", ucs.ErrProtocol)
	errVersion    = fmt.Errorf("%w: this side speaks version %d of the tcp transport", ucs.ErrProtocol, protocolVersion)
	errStranger   = fmt.Errorf("%w: another interface listens there, perhaps that of a restarted peer", ucs.ErrStale)
	errNoEndpoint = fmt.Errorf("%w: the peer has closed its endpoint", ucs.ErrStale)
	errTaken      = fmt.Errorf("%w: the peer's endpoint is closed, or connected to another", ucs.ErrStale)
)

func (g greeting) pack() []byte {
	b := append(make([]byte, 0, greetingSize), magic...)
	b = append(b, protocolVersion, byte(g.verdict), 0)
	for _, word := range [...]uint64{g.to.id, g.to.endpoint, g.from.id, g.from.endpoint} {
		b = binary.LittleEndian.AppendUint64(b, word)
	}
	return b
}

func (g greeting) say(conn net.Conn, v verdict) error {
	g.verdict = v
	_, err := conn.Write(g.pack())
	return err
}

// readGreeting reads no byte past the greeting, and gives up on a stray
// connection at its first wrong bytes.
func readGreeting(r io.Reader) (greeting, error) {
	var b [greetingSize]byte
	n, err := io.ReadAtLeast(r, b[:], len(magic)+1)
	switch {
	case err != nil:
		return greeting{}, err
	case string(b[:len(magic)]) != magic:
		return greeting{}, errNotGouct
	case b[len(magic)] != protocolVersion:
		return greeting{}, fmt.Errorf("%w, and the other side version %d", errVersion, b[len(magic)])
	}
	if _, err := io.ReadFull(r, b[n:]); err != nil {
		return greeting{}, err
	}
	word := func(i int) uint64 { return binary.LittleEndian.Uint64(b[8*i:]) }
	return greeting{verdict(b[len(magic)+1]), name{word(1), word(2)}, name{word(3), word(4)}}, nil
}

// expect says why g is not the verdict want in answer to mine.
func (g greeting) expect(want verdict, mine greeting) error {
	switch {
	case g.verdict == verdictStranger:
		return errStranger
	case g.verdict == verdictNoEndpoint:
		return errNoEndpoint
	case g.verdict == verdictTaken:
		return errTaken
	case g.verdict != want:
		return errNotGouct
	case g.from != mine.to || g.to != mine.from:
		return errStranger
	}
	return nil
}
