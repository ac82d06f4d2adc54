package churn

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/gouct/gouct/ucp"
)

// RunWithCuts is Run while some rails are cut and restored, one at a time. Each stays cut
// for up to longest. set is called on another goroutine.
func RunWithCuts(t testing.TB, client, server *ucp.Conn, seed uint64, d time.Duration, rails int, longest time.Duration, set func(rail int, cut bool)) {
	t.Helper()
	stop, stopped := make(chan struct{}), make(chan struct{})
	random := rand.New(rand.NewPCG(seed, 0))
	pause := func() bool {
		select {
		case <-stop:
			return false
		case <-time.After(time.Duration(random.Int64N(int64(longest)))):
			return true
		}
	}
	cuts, felt := 0, 0
	go func() {
		defer close(stopped)
		for pause() {
			rail := random.IntN(rails)
			set(rail, true)
			pause()
			if slices.ContainsFunc(client.Path().Rails, func(r ucp.Rail) bool { return r.Err != nil }) {
				felt++
			}
			set(rail, false)
			cuts++
		}
	}()
	defer func() {
		close(stop)
		<-stopped
		t.Logf("a rail was down at the end of %d of %d cuts", felt, cuts)
	}()
	Run(t, client, server, seed, d)
}
