package wire

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/gouct/gouct/ucs"
)

// Version is the version of these formats. Peers must have the same one.
const Version = 4

const greetingStart = "gouct ucp "

// greetingSize is the length of a Greeting.
const greetingSize = len(greetingStart) + 2

// ErrNotUCP means that the peer is some other kind of program.
var ErrNotUCP = fmt.Errorf("%w: the peer does not speak ucp", ucs.ErrProtocol)

// Greeting returns the first bytes that each side sends. If they say that it uses TLS,
// all others are encrypted.
func Greeting(tls bool) []byte {
	b := append(make([]byte, 0, 128), greetingStart...) // with room for the first notes
	if tls {
		return append(b, '0'+Version, 'S')
	}
	return append(b, '0'+Version, '\n')
}

// A VersionError means that the peer has another version of the formats.
type VersionError struct{ Peer int }

func (e VersionError) Error() string {
	return fmt.Sprintf("the peer speaks version %d of ucp's protocol and this program version %d: upgrade the older", e.Peer, Version)
}

func (VersionError) Unwrap() error { return ucs.ErrProtocol }

// ReadGreeting reads the peer's Greeting. It refuses junk at its first byte.
func ReadGreeting(r io.Reader) (tls bool, err error) {
	var got [greetingSize]byte
	for n := 0; n < len(got); {
		more, err := r.Read(got[n:])
		n += more
		if known := min(n, len(greetingStart)); string(got[:known]) != greetingStart[:known] {
			return false, ErrNotUCP
		}
		if err != nil {
			return false, err
		}
	}
	if version := int(got[len(greetingStart)] - '0'); version != Version {
		return false, VersionError{version}
	}
	return got[greetingSize-1] == 'S', nil
}

// A Note is one step of a handshake. It is
//
//	kind:1 0:4 and the lengths of name:2 body:2 failure:2, then those three
//
// Dialers of version 1 read this layout too, and so can show why they are refused.
type Note struct {
	Kind    NoteKind
	Name    string // of a transport
	Body    []byte
	Failure string
}

// A NoteKind says what a Note is for.
type NoteKind uint8

// The kinds of note.
const (
	// Step is a turn in the round that tries transport Name. With a failure it ends the round.
	Step NoteKind = iota
	// Busy says that a Mesh is connecting to the dialer itself.
	Busy
	// Refusal ends the handshake with a failure.
	Refusal
	// Hello opens the handshake. Its body is the dialer's Settings and Introduction.
	Hello
	// Transport follows Hello once for each transport that the dialer has.
	Transport
	// Welcome ends the handshake on transport Name. Its body is the listener's Settings.
	Welcome
	numNoteKinds
)

const (
	noteHeader = 11
	maxNote    = 16 << 10
	// MaxErrorText is the most of an error's text that is sent to a peer.
	MaxErrorText = 1 << 10
)

// Append appends the note to b.
func (n Note) Append(b []byte) []byte {
	n.Failure = n.Failure[:min(len(n.Failure), MaxErrorText)]
	b = append(b, byte(n.Kind), 0, 0, 0, 0)
	for _, length := range [...]int{len(n.Name), len(n.Body), len(n.Failure)} {
		b = binary.LittleEndian.AppendUint16(b, uint16(min(length, maxNote+1)))
	}
	return append(append(append(b, n.Name...), n.Body...), n.Failure...)
}

// ReadNote reads a note, and no byte beyond it.
func ReadNote(r io.Reader) (Note, error) {
	var header [noteHeader]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return Note{}, err
	}
	length := func(i int) int { return int(binary.LittleEndian.Uint16(header[5+2*i:])) }
	kind, bodyAt := NoteKind(header[0]), length(0)
	failureAt := bodyAt + length(1)
	size := failureAt + length(2)
	if kind >= numNoteKinds || size > maxNote {
		return Note{}, ErrNotUCP
	}
	rest := make([]byte, size)
	if _, err := io.ReadFull(r, rest); err != nil {
		return Note{}, err
	}
	return Note{kind, string(rest[:bodyAt]), rest[bodyAt:failureAt], string(rest[failureAt:])}, nil
}

// Settings are what each side must know of the other.
type Settings struct {
	// Process tells the sender from all other processes, earlier lives of itself included.
	Process uint64
	// Window is the credit that the receiver of the note starts with on each channel.
	Window uint64
	// MaxActive is the longest active message or request that the sender accepts.
	MaxActive uint64
}

const settingsSize = 24

// Append appends the settings to b.
func (s Settings) Append(b []byte) []byte {
	le := binary.LittleEndian
	return le.AppendUint64(le.AppendUint64(le.AppendUint64(b, s.Process), s.Window), s.MaxActive)
}

// CutSettings returns the settings at the start of b, and the rest.
func CutSettings(b []byte) (Settings, []byte, error) {
	if len(b) < settingsSize {
		return Settings{}, nil, ErrNotUCP
	}
	le := binary.LittleEndian
	return Settings{le.Uint64(b), le.Uint64(b[8:]), le.Uint64(b[16:])}, b[settingsSize:], nil
}

// An Introduction is who a dialer is.
type Introduction struct {
	// Transports is how many notes of that kind follow.
	Transports uint8
	// Rank and Secret are a Mesh's. Other dialers have no secret.
	Rank   uint32
	Secret string
}

// Append appends the introduction to b.
func (i Introduction) Append(b []byte) []byte {
	return append(binary.LittleEndian.AppendUint32(append(b, i.Transports), i.Rank), i.Secret...)
}

// ParseIntroduction parses what Append wrote.
func ParseIntroduction(b []byte) (Introduction, error) {
	if len(b) < 5 {
		return Introduction{}, ErrNotUCP
	}
	return Introduction{b[0], binary.LittleEndian.Uint32(b[1:]), string(b[5:])}, nil
}
