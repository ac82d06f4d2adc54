package bench

import (
	"context"
	"errors"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/uct"
)

func params(t *testing.T, test string) Params {
	p := Defaults()
	var err error
	p.Test, err = FindTest(test)
	require.NoError(t, err)
	p.Transport, p.Verify, p.Iterations, p.Warmup = "self", true, 20, 0
	return p
}

// A fault stands between a loop and its transport, for one operation.
type fault func(m *slot, post func() error) error

// faulty returns an opener of sides that suffer f on their victim'th operation.
func faulty(victim uint64, f fault) opener {
	return func(ctx context.Context, p *Params, r role) (side, error) {
		s, err := openSide(ctx, p, r)
		if err != nil {
			return nil, err
		}
		if ucp, ok := s.(*ucpSide); ok {
			return faultyUCPSide{ucp, victim, f}, nil
		}
		return faultySide{s.(*uctSide), victim, f}, nil
	}
}

type faultySide struct {
	*uctSide
	victim uint64
	fault  fault
}

func (s faultySide) aim(key []byte) error {
	err := s.uctSide.aim(key)
	post := s.post
	s.inline = 0
	s.post = func(m *slot, number uint64) error {
		if number != s.victim {
			return post(m, number)
		}
		return s.fault(m, func() error { return post(m, number) })
	}
	return err
}

type faultyUCPSide struct {
	*ucpSide
	victim uint64
	fault  fault
}

func (s faultyUCPSide) aim(key []byte) error {
	err := s.ucpSide.aim(key)
	post := s.post
	s.post = func(m *slot, number uint64, r *core.Request) error {
		if number != s.victim {
			return post(m, number, r)
		}
		return s.fault(m, func() error { return errors.Join(post(m, number, r), s.wait(r)) })
	}
	return err
}

// flipInFlight changes a bit of what is sent, and leaves no trace at the sender.
func flipInFlight(at int) fault {
	return func(m *slot, post func() error) error {
		flip := func() {
			m.local[at] ^= 0x10
			if at < 8 {
				m.word ^= 0x10 << (8 * at)
			}
		}
		flip()
		defer flip()
		return post()
	}
}

// flipOnReturn changes a bit of what a get or a fetch has brought. On self that
// is there as soon as it is posted.
func flipOnReturn(at int) fault {
	return func(m *slot, post func() error) error {
		defer func() { m.local[at] ^= 0x10 }()
		return post()
	}
}

func TestVerifyCatchesOneBitInAnyByte(t *testing.T) {
	for _, c := range []struct {
		test     string
		layout   Layout
		size     int
		from, to int // the loop rewrites the byte that numbers a message
		flip     func(int) fault
	}{
		{"am_lat", Short, 21, 1, 21, flipInFlight},
		{"am_bw", Bcopy, 21, 1, 21, flipInFlight},
		{"am_bw", ShortIOV, 21, 1, 21, flipInFlight},
		{"put_lat", Short, 21, 0, 20, flipInFlight},
		{"put_bw", Zcopy, 21, 0, 21, flipInFlight},
		{"get", Bcopy, 21, 0, 21, flipOnReturn},
		{"get_bw", Zcopy, 21, 0, 21, flipOnReturn},
		{"add_lat", Short, 8, 0, 8, flipInFlight},
		{"add_mr", Short, 4, 0, 4, flipInFlight},
		{"fadd", Short, 8, 0, 8, flipInFlight},
		{"fadd", Short, 8, 0, 8, flipOnReturn},
		{"swap", Short, 4, 0, 4, flipInFlight},
		{"swap", Short, 4, 0, 4, flipOnReturn},
		{"cswap", Short, 8, 0, 8, flipInFlight},
		{"cswap", Short, 8, 0, 8, flipOnReturn},
		{"tag_lat", Auto, 21, 0, 21, flipInFlight},
		{"tag_bw", Auto, 21, 0, 21, flipInFlight},
		{"stream_bw", Auto, 21, 0, 21, flipInFlight},
		{"ucp_am_bw", Auto, 21, 0, 21, flipInFlight},
		{"ucp_put_bw", Auto, 21, 0, 21, flipInFlight},
		{"ucp_get", Auto, 21, 0, 21, flipOnReturn},
		{"ucp_add", Auto, 4, 0, 4, flipInFlight},
		{"ucp_fadd", Auto, 8, 0, 8, flipInFlight},
	} {
		p := params(t, c.test)
		p.Layout, p.Sizes = c.layout, []int{c.size}
		for at := c.from; at < c.to; at++ {
			_, err := (&Client{open: faulty(7, c.flip(at))}).Run(p, nil)
			require.ErrorIs(t, err, errCorrupt, "%s, byte %d", c.test, at)
			require.ErrorContains(t, err, fmt.Sprintf("operation 7 of round 1, byte %d ", at), c.test)
		}
	}
}

func TestVerifyCatchesAnOperationThatIsLostOrRepeated(t *testing.T) {
	lose := func(*slot, func() error) error { return nil }
	for _, test := range []string{"put_bw", "get", "add_mr", "fadd", "swap", "cswap"} {
		_, err := (&Client{open: faulty(7, lose)}).Run(params(t, test), nil)
		require.ErrorIs(t, err, errCorrupt, test)
	}
	repeat := func(_ *slot, post func() error) error {
		require.NoError(t, post())
		return post()
	}
	for _, test := range []string{"am_bw", "add_mr", "fadd", "swap"} {
		_, err := (&Client{open: faulty(7, repeat)}).Run(params(t, test), nil)
		require.ErrorIs(t, err, errCorrupt, test)
	}
}

func TestLostMessageEndsInTimeout(t *testing.T) {
	p := params(t, "am_lat")
	p.Timeout = 50 * time.Millisecond
	_, err := (&Client{open: faulty(7, func(*slot, func() error) error { return nil })}).Run(p, nil)
	require.ErrorContains(t, err, "nothing has happened for 50ms")
}

func TestBothSidesLearnOfCorruptionAtTheServer(t *testing.T) {
	testenv.CheckLeaks(t)
	ln, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	served := make(chan error)
	go func() { served <- Server{}.Serve(ln) }()
	conn, err := net.Dial("tcp", ln.Addr().String())
	require.NoError(t, err)
	c, err := NewClient(conn, time.Minute)
	require.NoError(t, err)

	c.open = faulty(7, flipInFlight(50))
	p := params(t, "am_bw")
	p.Transport, p.Device, p.Layout, p.Sizes = "tcp", "lo", Bcopy, []int{100}
	_, err = c.Run(p, nil)
	require.ErrorContains(t, err, "the server failed: verification failed: after operation 7 of round 1, byte 50 ")
	require.ErrorIs(t, <-served, errCorrupt)
	require.True(t, c.Broken())
	require.NoError(t, c.Close())
}

func TestTagOffloadSendsThroughTheDevice(t *testing.T) {
	for offload, want := range map[bool]uint64{false: 0, true: 20} {
		p := params(t, "tag_lat")
		p.Transport, p.Device, p.TagOffload = "rc_mlx5", "sim", offload
		s := connected(t, &p)
		s.prepare(20)
		require.NoError(t, s.run(&meter{ctx: t.Context()}, 20))
		require.Equal(t, want, s.(*ucpSide).ep.Link().Counters().Ops[uct.OpTag].Calls)
		require.NoError(t, s.close())
	}
}

// connected returns a side that is its own peer.
func connected(t *testing.T, p *Params) side {
	s, err := openSide(t.Context(), p, loopback)
	require.NoError(t, err)
	key, err := s.connect(s.address())
	require.NoError(t, err)
	require.NoError(t, s.aim(key))
	return s
}

func TestLoopsAllocateNothing(t *testing.T) {
	if raceorder.Enabled {
		t.Skip("the race detector empties pools at random")
	}
	for _, test := range Tests {
		for _, layout := range test.Layouts() {
			p := params(t, test.Name)
			p.Layout, p.Verify, p.Blocks = layout, false, 3
			s := connected(t, &p)
			m := &meter{ctx: t.Context()}
			round := func() {
				s.prepare(100)
				if err := s.run(m, 100); err != nil {
					t.Fatal(err)
				}
			}
			for range 10 { // queues grow to their size
				round()
			}
			require.Zero(t, testing.AllocsPerRun(20, round), "%s %s", test.Name, layout)
			require.NoError(t, s.close())
		}
	}
}
