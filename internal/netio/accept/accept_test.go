package accept

import (
	"net"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

// A scripted listener answers Accept with each error that it is sent.
type scripted struct {
	net.Listener
	answers chan error
}

func (l scripted) Accept() (net.Conn, error) { return nil, <-l.answers }

func TestStrangersWaitTheirTurnAndFailuresAreRetried(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := scripted{answers: make(chan error, MaxStrangers+3)}
		l.answers <- syscall.EMFILE
		for range MaxStrangers + 1 {
			l.answers <- nil
		}
		served, failures, leave := make(chan func(), MaxStrangers+1), make(chan error, 1), make(chan struct{})
		go Loop(t.Context(), l, func(_ net.Conn, known func()) {
			served <- known
			<-leave
		}, func(err error) { failures <- err })
		time.Sleep(2 * Pause)
		require.ErrorIs(t, <-failures, syscall.EMFILE)
		require.Len(t, served, MaxStrangers)

		(<-served)()
		synctest.Wait()
		require.Len(t, served, MaxStrangers, "one more was let in")
		l.answers <- net.ErrClosed
		close(leave)
	})
}
