package wait_test

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/wait"
)

type method func(*wait.Spinner, func() bool) bool

var methods = map[string]method{"Spin": (*wait.Spinner).Spin, "SpinIfIdle": (*wait.Spinner).SpinIfIdle, "Watch": (*wait.Spinner).Watch}

// spins returns how many of some waits, for something that never comes, poll at all.
func spins(t *testing.T, s *wait.Spinner, spin method, waits int) (count int) {
	for range waits {
		polled := false
		require.False(t, spin(s, func() bool { polled = true; return false }))
		if polled {
			count++
		}
	}
	return count
}

func TestPollingThatDoesNotPayAlmostStops(t *testing.T) {
	for name, spin := range methods {
		require.Less(t, spins(t, new(wait.Spinner), spin, 5000), 50, name)
	}
}

func TestOffNeverPolls(t *testing.T) {
	for name, spin := range methods {
		require.Zero(t, spins(t, &wait.Spinner{Off: true}, spin, 1000), name)
	}
}

func TestPollingIsTriedAgain(t *testing.T) {
	s := new(wait.Spinner)
	spins(t, s, (*wait.Spinner).Spin, 5000)
	require.Eventually(t, func() bool { return spins(t, s, (*wait.Spinner).Spin, 300) > 0 }, time.Minute, time.Millisecond)
}

func TestWaitsThatAreFarApartStopPollingForGood(t *testing.T) {
	s := new(wait.Spinner)
	spins(t, s, (*wait.Spinner).Spin, 1)
	for range 50 {
		time.Sleep(time.Millisecond)
		require.Zero(t, spins(t, s, (*wait.Spinner).Spin, 2))
	}
}

func TestAPollerLetsTheGoroutineRunThatItWaitsFor(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	came := 0
	for range 20 { // the budget may run out while another program has the processor
		var ran atomic.Bool
		go ran.Store(true)
		if new(wait.Spinner).Spin(ran.Load) {
			came++
		}
	}
	require.Greater(t, came, 10)
}

func TestASocketIsPolledOnlyWhileNoOtherIsWaitedFor(t *testing.T) {
	var first, second wait.Spinner
	polls := 0
	poll := func() bool { polls++; return true }
	for range 1000 {
		first.SpinIfIdle(poll)
		second.SpinIfIdle(poll)
	}
	require.Zero(t, polls)
	for deadline := time.Now().Add(time.Minute); polls == 0 && time.Now().Before(deadline); {
		first.SpinIfIdle(poll)
	}
	require.NotZero(t, polls)
}

// crowd leaves the test one processor, which it shares with a goroutine that never blocks. It
// returns that goroutine's count of its rounds.
func crowd(t *testing.T) *atomic.Int64 {
	var rounds atomic.Int64
	var stop atomic.Bool
	var busy sync.WaitGroup
	procs := runtime.GOMAXPROCS(1)
	busy.Go(func() {
		for !stop.Load() {
			rounds.Add(1)
		}
	})
	t.Cleanup(func() {
		stop.Store(true)
		busy.Wait()
		runtime.GOMAXPROCS(procs)
	})
	return &rounds
}

func TestAHoldKeepsTheProcessorOfACrowdedProgram(t *testing.T) {
	rounds := crowd(t)
	var s wait.Spinner
	kept := false
	for i := 0; i < 100 && !kept; i++ { // another program may take the time that it is allowed
		time.Sleep(time.Millisecond)
		before, due := rounds.Load(), time.Now().Add(500*time.Microsecond)
		kept = s.Hold(func() bool { return time.Now().After(due) }) && rounds.Load() == before
	}
	require.True(t, kept)
}

func TestAHoldGivesUp(t *testing.T) {
	crowd(t)
	for range 3 {
		require.False(t, new(wait.Spinner).Hold(func() bool { return false }))
	}
}

func TestNoMemberOfAGroupIsForgotten(t *testing.T) {
	const players, rounds = 16, 300
	var turn atomic.Int64
	var all sync.WaitGroup
	for player := range int64(players) {
		all.Go(func() {
			var s wait.Spinner
			mine := func() bool { return turn.Load()%players == player }
			for range rounds {
				for !s.Watch(mine) && !mine() {
					runtime.Gosched() // in place of a sleep
				}
				if !mine() {
					t.Error("a member was woken out of turn")
				}
				turn.Add(1)
			}
		})
	}
	all.Wait()
	require.EqualValues(t, players*rounds, turn.Load())
}

func TestSlowPollsAreChargedInFull(t *testing.T) {
	polls := 0
	require.False(t, new(wait.Spinner).Spin(func() bool {
		polls++
		for start := time.Now(); time.Since(start) < 2*time.Microsecond; {
		}
		return false
	}))
	require.Less(t, polls, 100, "60 µs are over after 30")
}

func TestGlancesStopWhenTheyFailOrOthersWantToRun(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	s, set, unset := new(wait.Spinner), uint64(1), uint64(0)
	// glances reports whether a glance follows a Watch that has ended at once.
	glances := func() bool {
		for !s.Watch(func() bool { return true }) { // earlier tests may have paused the polling
			runtime.Gosched()
		}
		return s.Glance(&set, false)
	}
	for deadline := time.Now().Add(time.Minute); !glances(); {
		require.True(t, time.Now().Before(deadline))
	}
	require.False(t, s.Glance(&unset, false))
	require.False(t, s.Glance(&set, false), "after one that has failed")

	var stop atomic.Bool
	defer stop.Store(true)
	go func() {
		for !stop.Load() {
			runtime.Gosched()
		}
	}()
	for range 1000 {
		require.False(t, glances())
	}
}
