package tcp

import (
	"bytes"
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/internal/softrma"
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

// A target is a node with one region, between guard bytes.
type target struct {
	*node
	iface       *iface
	memory, key []byte
}

const guard, size = 64, 256

func newTarget(tb testing.TB) target {
	n, memory := newNode(tb, Transport{NoListener: true}, -1), make([]byte, guard+size+guard)
	return target{n, n.driver(), memory, driver.RegionOf(n.register(memory[guard:][:size])).Registration.Packed}
}

// feed gives input to a new stream, step bytes for each read.
func (n target) feed(t *testing.T, input []byte, step int) outcome {
	memory := n.memory
	clear(memory)
	input = bytes.ReplaceAll(input, placeholderKey, n.key)
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	i := n.iface
	out := newOutbox(&i.buffers)
	out.start(socket(fds[0]))
	i.arrivals.add(arrival{out: out})

	n.received = nil
	for len(input) > 0 {
		sent, err := socket(fds[1]).send(input[:min(step, len(input))], false)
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
	return outcome{n.received, bytes.Clone(memory[guard:][:size])}
}

func TestFramesSurviveAnySplit(t *testing.T) {
	n := newTarget(t)
	input := bytes.Join([][]byte{
		frame(1, nil), putFrame(3, noise(200)), frame(frameHeartbeat, nil), frame(1, noise(70)), putFrame(255, []byte{9}),
		putFrame(200, noise(57)), frame(1, []byte("after a refused put")),
	}, nil)
	want := outcome{[][]byte{{}, noise(70)}, make([]byte, size)}
	copy(want.memory[3:], noise(200))
	want.memory[255] = 9
	for step := 1; step <= len(input); step++ {
		require.Equal(t, want, n.feed(t, input, step), "step %d", step)
	}
}

// FuzzFrames checks that no input writes outside the region or wedges the
// stream, and that how it is cut into reads changes nothing.
func FuzzFrames(f *testing.F) {
	f.Add(append(frame(1, []byte("hello")), putFrame(8, noise(100))...), uint8(3))
	f.Add(append(putFrame(1<<64-4, noise(60)), frame(1, nil)...), uint8(50))
	f.Add(append(frame(frameGoodbye, make([]byte, goodbyeSize)), frame(1, nil)...), uint8(0))
	f.Add([]byte{255, 255, 255, 1}, uint8(1))
	f.Add([]byte("GET / HTTP/1.1\r\n\r\n"), uint8(4))
	n := newTarget(f)
	f.Fuzz(func(t *testing.T, input []byte, step uint8) {
		require.Equal(t, n.feed(t, input, len(input)), n.feed(t, input, int(step)+1))
	})
}

func FuzzAddressAndGreeting(f *testing.F) {
	n := newNode(f, Transport{}, -1)
	i := n.driver()
	f.Add(i.Address())
	f.Add(greeting{verdictAsk, name{1, 2}, name{3, 4}}.pack())
	f.Fuzz(func(t *testing.T, b []byte) {
		if a, err := parseAddress(b); err == nil {
			require.Equal(t, b, a.pack())
		} else {
			require.Error(t, i.Reachable(driver.Peer{Interface: b}))
		}
		if g, err := readGreeting(bytes.NewReader(b)); err == nil {
			require.Equal(t, b[8:greetingSize], g.pack()[8:])
		}
	})
}
