package tcp

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/softrma"
	"github.com/gouct/gouct/uct"
)

func frame(t frameType, body []byte) []byte {
	b := make([]byte, frameHeaderSize)
	putFrameHeader(b, t, len(body))
	return append(b, body...)
}

// placeholderKey stands, in fuzzed input, for the key of the target's region.
var placeholderKey = bytes.Repeat([]byte{'k'}, softrma.KeySize)

func putFrame(offset uint64, data []byte) []byte {
	header := binary.LittleEndian.AppendUint64(append([]byte{1, 0, 0, 0}, placeholderKey...), offset)
	return frame(frameAccess, append(header, data...))
}

type outcome struct {
	messages [][]byte
	memory   []byte
}

// feed gives input to a new stream of n, step bytes for each read.
func feed(t *testing.T, n *node, input []byte, step int) outcome {
	const guard, size = 64, 256
	memory := make([]byte, guard+size+guard)
	region := n.register(memory[guard:][:size])
	input = bytes.ReplaceAll(input, placeholderKey, region.Registration().Packed)
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	i := n.driver()
	out := newOutbox(&i.buffers)
	out.start(socket(fds[0]), 0)
	i.arrivals.add(arrival{out: out})

	n.received = nil
	for len(input) > 0 {
		sent, err := socket(fds[1]).send(input[:min(step, len(input))])
		if err != nil {
			break // the stream has refused something
		}
		input = input[sent:]
		for n.Worker().Progress() > 0 {
		}
	}
	require.NoError(t, socket(fds[1]).close())
	until(t, func() bool { return n.Worker().Progress() == 0 && i.open == 0 })
	require.Equal(t, make([]byte, guard), memory[:guard])
	require.Equal(t, make([]byte, guard), memory[guard+size:])

	secret := region.Registration().Packed
	require.NoError(t, region.Close())
	for j, m := range n.received {
		n.received[j] = bytes.ReplaceAll(m, secret, placeholderKey)
	}
	return outcome{n.received, memory[guard:][:size]}
}

func TestFramesSurviveAnySplit(t *testing.T) {
	n := newNode(t, Transport{NoListener: true}, -1)
	input := bytes.Join([][]byte{
		frame(1, nil), putFrame(3, noise(200)), frame(frameHeartbeat, nil), frame(1, noise(70)), putFrame(255, []byte{9}),
		putFrame(200, noise(57)), frame(1, []byte("after a refused put")),
	}, nil)
	want := outcome{[][]byte{nil, noise(70)}, make([]byte, 256)}
	copy(want.memory[3:], noise(200))
	want.memory[255] = 9
	for step := 1; step <= len(input); step++ {
		require.Equal(t, want, feed(t, n, input, step), "step %d", step)
	}
}

// FuzzFrames checks that no input writes outside the region or wedges the
// stream, and that how it is cut into reads changes no message.
func FuzzFrames(f *testing.F) {
	f.Add(append(frame(1, []byte("hello")), putFrame(8, noise(100))...), uint8(3))
	f.Add(append(putFrame(1<<64-4, noise(60)), frame(1, nil)...), uint8(50))
	f.Add(append(frame(frameGoodbye, make([]byte, goodbyeSize)), frame(1, nil)...), uint8(0))
	f.Add([]byte{255, 255, 255, 1}, uint8(1))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"), uint8(4))
	n := newNode(f, Transport{NoListener: true}, -1)
	f.Fuzz(func(t *testing.T, input []byte, step uint8) {
		n.tb = t
		whole, pieces := feed(t, n, input, len(input)), feed(t, n, input, int(step)+1)
		require.Len(t, pieces.messages, len(whole.messages))
		if !bytes.Contains(input, placeholderKey) { // else a message may hold part of a secret
			require.Equal(t, whole, pieces)
		}
	})
}

func FuzzAddressAndGreeting(f *testing.F) {
	n := newNode(f, Transport{}, -1)
	i := n.driver()
	f.Add(i.Address())
	f.Add(greeting{verdictAsk, name{1, 2}, name{3, 4}, 5}.pack())
	f.Fuzz(func(t *testing.T, b []byte) {
		if a, err := parseAddress(b); err == nil {
			require.Equal(t, b, a.pack())
		} else {
			require.Error(t, i.Reachable(uct.Peer{Interface: b}))
		}
		if g, err := readGreeting(bytes.NewReader(b)); err == nil {
			require.Equal(t, b[8:greetingSize], g.pack()[8:])
		}
	})
}
