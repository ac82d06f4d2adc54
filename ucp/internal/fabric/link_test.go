package fabric_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"net/netip"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A conversation is one end of a pair of channels. Closing it gives the round up.
type conversation struct{ in, out chan []byte }

var errGaveUp = errors.New("the peer gave the round up")

func (c conversation) Say(message []byte) error {
	c.out <- bytes.Clone(message)
	return nil
}

func (c conversation) Hear() ([]byte, error) {
	if message, ok := <-c.in; ok {
		return message, nil
	}
	return nil, errGaveUp
}

// A socket is one end of a connection that carries nothing but its end.
type socket struct {
	link.Link
	hangUp func()
	ended  chan struct{}
	woken  chan struct{}
}

func newSockets() (ends [2]*socket) {
	ended := [2]chan struct{}{make(chan struct{}), make(chan struct{})}
	for i := range ends {
		ends[i] = &socket{hangUp: sync.OnceFunc(func() { close(ended[1-i]) }), ended: ended[i], woken: make(chan struct{}, 1)}
	}
	return ends
}

func (s *socket) Read([]byte) (int, error) {
	select {
	case <-s.ended:
		return 0, io.EOF
	default:
		return 0, nil
	}
}

func (s *socket) Sleep(_ link.Direction, try func() bool) {
	for !try() {
		select {
		case <-s.ended:
		case <-s.woken:
			return
		}
	}
}

func (s *socket) Wake(link.Direction) {
	select {
	case s.woken <- struct{}{}:
	default:
	}
}

func (s *socket) Close(bool) error {
	s.hangUp()
	return nil
}

// A host is a node and its one transport.
type host struct {
	*fabric.Node
	transport uct.Transport
}

func newHost(tb testing.TB, bed testbed.Bed, config fabric.Config) host {
	config.Transports = []uct.Transport{bed.Transport}
	config.Devices = map[string]string{bed.Transport.Name(): bed.Device}
	h := host{fabric.NewNode(config), bed.Transport}
	tb.Cleanup(func() { require.NoError(tb, h.Close()) })
	return h
}

// An end is a link that may be closed twice.
type end struct {
	*fabric.Link
	socket *socket
	close  func() error
}

func tryConnect(tb testing.TB, dialer, listener host) (ends [2]end, errs [2]error) {
	turns := [2]chan []byte{make(chan []byte, 1), make(chan []byte, 1)}
	sockets := newSockets()
	var sides sync.WaitGroup
	for i, h := range []host{dialer, listener} {
		sides.Go(func() {
			defer close(turns[1-i])
			l, err := h.Connect(testbed.Context(tb), h.transport, conversation{turns[i], turns[1-i]}, i == 1, sockets[i], netip.IPv6Loopback())
			errs[i] = err
			if err == nil {
				l.Start()
				ends[i] = end{l, sockets[i], sync.OnceValue(func() error { return l.Close(true) })}
				tb.Cleanup(func() { require.NoError(tb, ends[i].close()) })
			}
		})
	}
	sides.Wait()
	return ends, errs
}

func connect(tb testing.TB, dialer, listener host) (a, b end) {
	ends, errs := tryConnect(tb, dialer, listener)
	require.NoError(tb, errors.Join(errs[:]...))
	return ends[0], ends[1]
}

func connectOn(tb testing.TB, bed testbed.Bed) (a, b end) {
	return connect(tb, newHost(tb, bed, fabric.Config{}), newHost(tb, bed, fabric.Config{}))
}

func onEach(t *testing.T, test func(*testing.T, testbed.Bed)) {
	testbed.Each(t, test, "rc_mlx5", "dc_mlx5", "ud_mlx5", "self")
}

// write writes data, with up to 16 bytes of each piece as its head.
func (e end) write(data []byte) (err error) {
	e.Sleep(link.Out, func() bool {
		for len(data) > 0 && err == nil {
			var room int
			room, err = e.Room(len(data))
			if room == 0 {
				break
			}
			piece := data[:min(room, len(data))]
			head := min(len(piece), 16)
			err, data = e.Write(piece[:head], piece[head:]), data[len(piece):]
		}
		return len(data) == 0 || err != nil
	})
	return err
}

// send is write, and then waits until nothing is pending.
func (e end) send(data []byte) error {
	err := e.write(data)
	for left := 1; left > 0 && err == nil; {
		e.Sleep(link.Out, func() bool {
			left, err = e.Pending()
			return left == 0 || err != nil
		})
	}
	return err
}

// A reader makes an end's Read block.
type reader struct{ end }

func (r reader) Read(p []byte) (n int, err error) {
	for n == 0 && err == nil {
		r.Sleep(link.In, func() bool {
			n, err = r.end.Read(p)
			return n > 0 || err != nil
		})
	}
	return n, err
}

func (e end) expect(tb testing.TB, want []byte) bool {
	got := make([]byte, len(want))
	_, err := io.ReadFull(reader{e}, got)
	return assert.NoError(tb, err) && assert.True(tb, bytes.Equal(want, got), "%d bytes arrived changed", len(want))
}

func TestBytesArriveInOrderBothWaysAtOnce(t *testing.T) {
	onEach(t, func(t *testing.T, bed testbed.Bed) {
		a, b := connectOn(t, bed)
		var all sync.WaitGroup
		for i, ends := range [][2]end{{a, b}, {b, a}} {
			data := testbed.Bytes(3<<20, uint64(i))
			all.Go(func() { ends[1].expect(t, data) })
			all.Go(func() {
				random := rand.New(rand.NewPCG(1, uint64(i)))
				for rest := data; len(rest) > 0; {
					n := min(len(rest), 1+random.IntN(1<<random.IntN(18)))
					assert.NoError(t, ends[0].write(rest[:n]))
					rest = rest[n:]
				}
			})
		}
		all.Wait()
	})
}

func TestNoWakeUpIsLostAmongLinksThatShareAWorker(t *testing.T) {
	onEach(t, func(t *testing.T, bed testbed.Bed) {
		dialer, listener := newHost(t, bed, fabric.Config{Workers: 2}), newHost(t, bed, fabric.Config{Workers: 1})
		var all sync.WaitGroup
		for i := range 6 {
			a, b := connect(t, dialer, listener)
			data := testbed.Bytes(100, uint64(i))
			all.Go(func() {
				for j := 0; j < 100*i && assert.NoError(t, a.send(data)) && a.expect(t, data); j++ {
				}
			})
			all.Go(func() {
				for j := 0; j < 100*i && b.expect(t, data) && assert.NoError(t, b.write(data)); j++ {
				}
			})
		}
		all.Wait()
	})
}

func TestWhatWasNoLongerPendingIsReadBeforeTheEnd(t *testing.T) {
	onEach(t, func(t *testing.T, bed testbed.Bed) {
		a, b := connectOn(t, bed)
		data := testbed.Bytes(300_000, 1)
		require.NoError(t, a.send(data))
		require.Zero(t, a.Undelivered())
		require.NoError(t, a.close())
		got, err := io.ReadAll(reader{b})
		require.NoError(t, err)
		testbed.SameBytes(t, data, got)
		_, err = b.Room(1)
		require.ErrorIs(t, err, syscall.EPIPE)
	})
}

func TestTheSocketsEndEndsTheLink(t *testing.T) {
	a, b := connectOn(t, testbed.Model(t, mlx5sim.Config{}))
	require.NoError(t, a.send([]byte("last words")))
	a.socket.hangUp()
	got, err := io.ReadAll(reader{b})
	require.NoError(t, err)
	require.Equal(t, "last words", string(got))
}

func TestBytesArePendingUntilThePeersDeviceHasThem(t *testing.T) {
	bed := testbed.Model(t, mlx5sim.Config{})
	a, b := connectOn(t, bed)
	bed.Adapter.SetFaults(mlx5sim.Faults{Stall: true})
	require.NoError(t, a.write([]byte("held")))
	for range 10 {
		left, err := a.Pending()
		require.NoError(t, err)
		require.Equal(t, 4, left)
		time.Sleep(time.Millisecond)
	}
	bed.Adapter.SetFaults(mlx5sim.Faults{})
	require.NoError(t, a.send(nil))
	b.expect(t, []byte("held"))
}

func TestALinkThatIsCutFailsWithoutEOF(t *testing.T) {
	bed := testbed.Model(t, mlx5sim.Config{})
	a, _ := connectOn(t, bed)
	bed.Adapter.SetFaults(mlx5sim.Faults{Unreachable: true})
	require.ErrorIs(t, a.send([]byte("lost")), ucs.ErrPeerFailed)
	require.Equal(t, 4, a.Undelivered())
	_, err := io.ReadAll(reader{a})
	require.ErrorIs(t, err, ucs.ErrPeerFailed)
}

func TestAPeerThatDoesNotReadTakesABoundedAmount(t *testing.T) {
	onEach(t, func(t *testing.T, bed testbed.Bed) {
		a, b := connectOn(t, bed)
		data := testbed.Bytes(4<<20, 1)
		const piece = 100
		for i := range 1000 {
			require.NoError(t, a.write(data[i*piece:][:piece]))
		}
		require.NoError(t, a.send(nil))
		var done atomic.Bool
		var writer sync.WaitGroup
		writer.Go(func() {
			assert.NoError(t, a.write(data[1000*piece:]))
			done.Store(true)
		})
		time.Sleep(50 * time.Millisecond)
		require.False(t, done.Load())
		b.expect(t, data)
		writer.Wait()
	})
}

func TestWakeEndsASleep(t *testing.T) {
	a, _ := connectOn(t, testbed.Named(t, "self"))
	for range 200 {
		go a.Wake(link.In)
		a.Sleep(link.In, func() bool { return false })
	}
}

func TestAnIdleNodeHoldsNothing(t *testing.T) {
	bed := testbed.Model(t, mlx5sim.Config{})
	dialer, listener := newHost(t, bed, fabric.Config{}), newHost(t, bed, fabric.Config{})
	for range 2 {
		t.Run("", func(t *testing.T) {
			testenv.CheckLeaks(t)
			a, b := connect(t, dialer, listener)
			require.NoError(t, a.send([]byte("hello")))
			b.expect(t, []byte("hello"))
		})
	}
}

func TestLinksOutliveTheirNode(t *testing.T) {
	testenv.CheckLeaks(t)
	h := newHost(t, testbed.Named(t, "self"), fabric.Config{})
	a, b := connect(t, h, h)
	require.NoError(t, h.Close())
	require.NoError(t, a.send([]byte("hello")))
	b.expect(t, []byte("hello"))
	_, errs := tryConnect(t, h, h)
	require.ErrorIs(t, errs[1], ucs.ErrClosed)
}

func TestASilentDeviceIsGivenUp(t *testing.T) {
	testenv.CheckLeaks(t)
	bed := testbed.Model(t, mlx5sim.Config{})
	bed.Adapter.SetFaults(mlx5sim.Faults{Stall: true})
	config := fabric.Config{Patience: 20 * time.Millisecond}
	_, errs := tryConnect(t, newHost(t, bed, config), newHost(t, bed, config))
	require.ErrorIs(t, errs[0], ucs.ErrUnreachable)
	require.ErrorIs(t, errs[1], errGaveUp)
}

func TestAListenerWithNoDeviceSaysNothing(t *testing.T) {
	bed := testbed.Model(t, mlx5sim.Config{})
	if devices, _ := bed.Transport.Devices(); len(devices) > 1 {
		t.Skip("this machine has a card")
	}
	bed.Device = "" // and the model is never chosen unasked
	h := newHost(t, bed, fabric.Config{})
	_, err := h.Connect(context.Background(), h.transport, nil, true, nil, netip.IPv6Loopback())
	require.ErrorIs(t, err, ucs.ErrUnreachable)
}

func BenchmarkListenerWithNoDevice(b *testing.B) {
	h := newHost(b, testbed.Bed{Transport: testbed.Model(b, mlx5sim.Config{}).Transport}, fabric.Config{})
	for b.Loop() {
		if _, err := h.Connect(b.Context(), h.transport, nil, true, nil, netip.IPv6Loopback()); err == nil {
			b.Fatal("connected")
		}
	}
}
