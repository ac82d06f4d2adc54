package core_test

import (
	"errors"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
)

// With one sender, which receive gets which message does not depend on timing:
// each receive, in order, gets the first message that matches and is not taken.
// So a run may race as it likes, and is then compared with that plain rule.
type mixedRun struct {
	*pair
	rng      *rand.Rand
	src, dst [2][]byte // a Go slice and library memory
	dstUsed  int
	sends    []*mixedSend
	receives []*mixedReceive
}

type mixedSend struct {
	core.Request
	tag   uint64
	data  []byte
	taken bool
}

// A mixedReceive is a receive, a claim, or a probe that found something.
type mixedReceive struct {
	core.Request
	tag, mask uint64
	buf       []byte
	probed    *core.Envelope
}

const (
	mixedSteps   = 150
	mixedLongest = 100_000
	untouched    = 0xa5
)

func (m *mixedRun) size() int {
	return m.rng.IntN([]int{1, 30, 200, 200, 3000, 9000, 30_000, mixedLongest}[m.rng.IntN(8)])
}

func (m *mixedRun) send() {
	s := &mixedSend{tag: m.rng.Uint64N(4) * 0x4000_0000_0000_0001}
	s.data = m.src[m.rng.IntN(2)][m.rng.IntN(1000):][:m.size()]
	post := m.a.Send
	if m.rng.IntN(5) == 0 {
		post = m.a.SendSync
	}
	require.NoError(m, post(s.tag, s.data, &s.Request))
	m.sends = append(m.sends, s)
}

func (m *mixedRun) newReceive() *mixedReceive {
	r := &mixedReceive{tag: m.rng.Uint64N(4) * 0x4000_0000_0000_0001, mask: []uint64{exact, exact, exact, 0, 1, 1 << 63}[m.rng.IntN(6)]}
	size := mixedLongest
	if m.rng.IntN(3) == 0 {
		size = m.size()
	}
	r.buf = make([]byte, size)
	if m.rng.IntN(2) == 0 && m.dstUsed+size <= len(m.dst[1]) {
		r.buf = m.dst[1][m.dstUsed:][:size]
		m.dstUsed += size
	}
	copy(r.buf, m.dst[0])
	return r
}

func (m *mixedRun) receive(r *mixedReceive) {
	require.NoError(m, m.wb.Recv(r.tag, r.mask, r.buf, &r.Request))
	m.receives = append(m.receives, r)
}

func (m *mixedRun) step() {
	switch choice := m.rng.IntN(20); {
	case choice < 6:
		m.send()
	case choice < 12:
		m.receive(m.newReceive())
	case choice == 12:
		r := m.newReceive()
		if found, ok := m.wb.Probe(r.tag, r.mask); ok {
			r.probed, m.receives = &found, append(m.receives, r)
		}
	case choice == 13:
		r := m.newReceive()
		if claim, ok := m.wb.Claim(r.tag, r.mask); ok {
			m.receives = append(m.receives, r)
			m.progress()
			require.NoError(m, claim.Recv(r.buf, &r.Request))
		}
	case choice == 14 && len(m.receives) > 0:
		m.receives[len(m.receives)-1-m.rng.IntN(min(len(m.receives), 5))].Cancel()
	case choice == 15 && len(m.sends) > 0:
		m.sends[len(m.sends)-1-m.rng.IntN(min(len(m.sends), 5))].Cancel()
	default:
		for range m.rng.IntN(40) {
			m.workers[m.rng.IntN(2)].Progress()
		}
		m.progress()
	}
}

func canceled(r *core.Request) bool { return !r.Pending() && errors.Is(r.Err(), ucs.ErrCanceled) }

// drain receives whatever is left, and cancels the receives that get nothing.
func (m *mixedRun) drain() {
	m.until(func() bool {
		if _, ok := m.wb.Probe(0, 0); ok {
			r := m.newReceive()
			r.mask = 0
			m.receive(r)
		}
		owed := 0
		for _, s := range m.sends {
			if s.Pending() {
				return false
			} else if !canceled(&s.Request) {
				owed++
			}
		}
		for _, r := range m.receives {
			if r.probed == nil && !r.Pending() && !canceled(&r.Request) {
				owed--
			}
		}
		return owed == 0
	})
	for _, r := range m.receives {
		r.Cancel()
		_ = m.wait(&r.Request) // check looks at it
	}
}

func (m *mixedRun) check() {
	for _, r := range m.receives {
		matches := func(s *mixedSend) bool { return (s.tag^r.tag)&r.mask == 0 && !s.taken && !canceled(&s.Request) }
		i := slices.IndexFunc(m.sends, matches)
		switch {
		case r.probed != nil:
			seen := func(s *mixedSend) bool { return *r.probed == core.Envelope{Tag: s.tag, Len: len(s.data), Sender: m.b} }
			withdrawn := slices.ContainsFunc(m.sends, func(s *mixedSend) bool { return canceled(&s.Request) && seen(s) })
			require.True(m, withdrawn || i >= 0 && seen(m.sends[i]), "a probe found %+v", *r.probed)
		case canceled(&r.Request):
			testbed.SameBytes(m, m.dst[0][:len(r.buf)], r.buf)
		default:
			require.GreaterOrEqual(m, i, 0, "a receive got a message that the list does not give it")
			m.checkMatch(m.sends[i], r)
		}
	}
	for _, s := range m.sends {
		require.True(m, s.taken != canceled(&s.Request))
	}
	require.Zero(m, m.b.Counters().Held)
}

func (m *mixedRun) checkMatch(s *mixedSend, r *mixedReceive) {
	s.taken = true
	require.NoError(m, s.Err())
	n := min(len(s.data), len(r.buf))
	if n < len(s.data) {
		require.ErrorIs(m, r.Err(), io.ErrShortBuffer)
	} else {
		require.NoError(m, r.Err())
	}
	require.Equal(m, s.tag, r.Tag())
	require.Same(m, m.b, r.Sender())
	testbed.SameBytes(m, s.data[:n], r.Bytes())
	testbed.SameBytes(m, m.dst[0][n:len(r.buf)], r.buf[n:])
}

func runMixed(t *testing.T, bed testbed.Bed, config core.Config) {
	if bed.Adapter != nil {
		bed.Adapter.SetFaults(mlx5sim.Faults{Delay: 12})
	}
	for _, config.Window = range []int{0, 8 << 10} {
		m := &mixedRun{pair: newPair(t, bed, config)}
		m.src = [2][]byte{testbed.Bytes(mixedLongest+1000, 1), testbed.Fill(m.buffer(m.wa, mixedLongest+1000, true), 2)}
		m.dst = [2][]byte{slices.Repeat([]byte{untouched}, mixedLongest), m.buffer(m.wb, 20*mixedLongest, true)}
		for seed := range uint64(8) {
			m.rng, m.sends, m.receives, m.dstUsed = rand.New(rand.NewPCG(seed, uint64(config.Window))), nil, nil, 0
			for range mixedSteps {
				m.step()
			}
			m.drain()
			m.check()
		}
	}
}

func TestMixedTrafficMatchesAsAPlainListDoes(t *testing.T) {
	testbed.Each(t, func(t *testing.T, bed testbed.Bed) { runMixed(t, bed, core.Config{}) })
}

func TestOffloadChangesNoResult(t *testing.T) {
	testenv.CheckLeaks(t)
	bed := testbed.Model(t, mlx5sim.Config{}).WithTagOffload()
	runMixed(t, bed, core.Config{})
	stats := bed.Adapter.Stats()
	t.Logf("%d matched by the device, %d of them fetched; %d left to software", stats.TagMatches, stats.TagRendezvous, stats.TagUnexpected)
	require.Greater(t, stats.TagMatches, uint64(50))
	require.NotZero(t, stats.TagRendezvous)
	require.NotZero(t, stats.TagUnexpected)
}
