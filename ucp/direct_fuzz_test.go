package ucp

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucp/internal/wire"
)

// A replay is a link whose peer has written some records and exited.
type replay struct{ records [][]byte }

func (r *replay) Read(p []byte) (int, error) {
	if len(r.records) == 0 {
		return 0, io.EOF
	}
	n := copy(p, r.records[0])
	r.records[0] = r.records[0][n:]
	if len(r.records[0]) == 0 {
		r.records = r.records[1:]
	}
	return n, nil
}

func (*replay) Readable() bool                          { return true }
func (*replay) Room(want int) (int, error)              { return want, nil }
func (*replay) Write(_, _ []byte) error                 { return nil }
func (*replay) Pending() (int, error)                   { return 0, nil }
func (*replay) Undelivered() int                        { return 0 }
func (*replay) Check() (bool, error)                    { return false, nil }
func (*replay) Sleep(_ link.Direction, try func() bool) { try() }
func (*replay) Wake(link.Direction)                     {}
func (*replay) Traits() link.Traits                     { return link.Traits{Polling: link.PollNever} }
func (*replay) Close(bool) error                        { return nil }

// A sharedReplay opens the direct path. It returns what follows lead bytes of a record apart.
type sharedReplay struct {
	*replay
	lead int
}

func (r sharedReplay) Peek() (head, body []byte) {
	if len(r.records) == 0 {
		return nil, nil
	}
	record := slices.Grow(slices.Clone(r.records[0]), wire.MaxHeader)
	if 0 < r.lead && r.lead < len(record) {
		return record[:r.lead], record[r.lead:]
	}
	return record, nil
}

func (r sharedReplay) Skip() int {
	n := len(r.records[0])
	r.records = r.records[1:]
	return n
}

func (sharedReplay) Next() *uint64                     { return new(uint64) }
func (sharedReplay) SendFile(uint64, int) error        { return errors.ErrUnsupported }
func (sharedReplay) TakeFile(uint64) (*os.File, error) { return nil, errors.ErrUnsupported }
func (sharedReplay) Bar()                              {}
func (sharedReplay) Barred() bool                      { return false }

// An opaqueReplay shows no record, which leaves all to the general path. It is shared all the
// same, since some frames are valid only on shared memory.
type opaqueReplay struct{ sharedReplay }

func (opaqueReplay) Peek() (head, body []byte) { return nil, nil }

// newReplay cuts records, each of which is preceded by its length less one.
func newReplay(said []byte) *replay {
	r := new(replay)
	for len(said) > 1 {
		end := min(2+int(said[0]), len(said))
		r.records, said = append(r.records, said[1:end]), said[end:]
	}
	return r
}

// Whatever a peer writes, a program gets the same from it by the direct path as by the general one.
func FuzzDirectPath(f *testing.F) {
	var said []byte
	for _, record := range [][]byte{
		frame(wire.Frame{Type: wire.Message, Code: uint16(wire.TagChannel), Key: 2, Size: 5}, "first"),
		frame(wire.Frame{Type: wire.Stream}, "stream"),
		frame(wire.Frame{Type: wire.Message, Code: uint16(wire.TagChannel), Key: 4, Size: 11}, "it is cut.."),
		frame(wire.Frame{Type: wire.Message, Code: uint16(wire.TagChannel), Key: 6, Size: 4, ID: 1}, "ha"),
		frame(wire.Frame{Type: wire.Fragment, ID: 1, Offset: 2}, "lf"),
		frame(wire.Frame{Type: wire.Message, Code: uint16(wire.TagChannel), Key: 1, Size: 3}, "odd"),
		frame(wire.Frame{Type: wire.Stream}, "more than fits"),
	} {
		said = append(append(said, byte(len(record)-1)), record...)
	}
	for _, lead := range []uint8{0, wire.MinHeader, 32} {
		f.Add(said, lead, false)
		f.Add(said, lead, true)
	}
	n, err := newNode(Config{})
	require.NoError(f, err)
	f.Cleanup(func() { require.NoError(f, n.close()) })
	f.Fuzz(func(t *testing.T, said []byte, lead uint8, streamFirst bool) {
		outcome := func(l link.Link) (messages []string, stream []byte) {
			c, buf := newConn(), make([]byte, 10)
			c.start(l, sessionInfo{ledger: new(ledger), config: &n.config, peer: n.settings(), window: defaultWindow})
			defer c.Close() //nolint:errcheck // it has sent nothing
			read := func() {
				for n, err := c.Read(buf); err == nil; n, err = c.Read(buf) {
					stream = append(stream, buf[:n]...)
				}
			}
			if streamFirst {
				read()
			}
			for _, mask := range []uint64{1, AnyTag} {
				for {
					got, err := c.Recv(t.Context(), 0, mask, buf)
					if err != nil && !errors.Is(err, io.ErrShortBuffer) {
						break
					}
					messages = append(messages, fmt.Sprintf("%d %x %v", got.Tag, buf[:got.Len], err))
				}
			}
			read()
			return messages, stream
		}
		wantMessages, wantStream := outcome(opaqueReplay{sharedReplay{replay: newReplay(said)}})
		messages, stream := outcome(sharedReplay{newReplay(said), int(lead)})
		require.Equal(t, wantMessages, messages)
		require.Equal(t, wantStream, stream)
	})
}
