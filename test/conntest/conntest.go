// Package conntest checks that a net.Conn behaves as a TCP socket does.
//
// It runs random scripts of reads, writes, deadlines, half-closes, closes, stops
// and kills on both ends of a connection. What a socket does in such a script
// depends on timing and on the sizes of its buffers, so the outcomes are not
// compared with one socket's. An oracle says which outcomes a socket can give, and
// which calls it cannot leave waiting. This package's tests hold the kernel's
// sockets to the same oracle.
package conntest

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
)

// A Subject is a way of connecting. Its connections need a CloseWrite method.
type Subject struct {
	// Listen and Dial are each called in both processes. Dial is given the
	// listener's Addr.
	Listen func() (net.Listener, error)
	Dial   func(address string) (net.Conn, error)
	// OneProcess keeps both ends in this process, and so leaves out stops and kills.
	OneProcess bool
	Differences
	// Scripts is how many scripts run. Zero means 40. GOUCT_SOAK multiplies it.
	Scripts int
	// Patience is how long a call that cannot block may take. Zero means 10 seconds.
	Patience time.Duration
}

// Differences are the outcomes that a subject cannot avoid, though a socket never has
// them. Neither hides a loss. The zero value allows none.
type Differences struct {
	// ConfirmsWrites says that a Write waits for a device to confirm its last bytes, so
	// that they survive an exit. A deadline or Close in that moment cannot take them
	// back, so the Write may give its whole count with that error.
	ConfirmsWrites bool
	// WindowOverTCP, if set, says that the subject sends frames of its own through TCP:
	// for CloseWrite, and once a stream is this long. The kernel of a killed peer answers
	// such a frame as it does unread data, with a reset.
	WindowOverTCP int
}

// Run fails the test at the first outcome that a socket could not give, and prints
// the history that led to it. It must be the first thing that its test does, since
// the other process runs the test again. GOUCT_SOAK_SEED is the first script's seed.
func Run(t *testing.T, s Subject) {
	t.Helper()
	_, err := run(t, s)
	require.NoError(t, err)
}

// run returns how often each call had each outcome.
func run(t *testing.T, s Subject) (map[string]int, error) {
	program := testenv.NewProgram(t, func(link *testenv.Link) {
		a := newAgent(s, func(r result) { link.Send(r) })
		for c := (command{}); link.Next(&c); c = (command{}) {
			a.do(c)
		}
	})
	d := newDirector(t, s, program)
	defer d.dismiss()
	first, seen := number("GOUCT_SOAK_SEED"), map[string]int{}
	for seed := first; seed < first+cmp.Or(s.Scripts, 40)*number("GOUCT_SOAK"); seed++ {
		h, err := d.play(rand.New(rand.NewPCG(uint64(seed), 0)))
		if err == nil {
			err = h.judge()
		}
		if err != nil {
			return seen, fmt.Errorf("with GOUCT_SOAK_SEED=%d, %w\n%v", seed, err, h)
		}
		for _, c := range h.calls {
			seen[fmt.Sprint(c.Op, " ", c.outcome())]++
		}
	}
	return seen, nil
}

func number(variable string) int {
	n, _ := strconv.Atoi(os.Getenv(variable))
	return max(n, 1)
}
