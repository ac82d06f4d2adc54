package connections

import (
	"net"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
)

func TestWorkThatAMessageStartsInAnIdleProgramIsPreempted(t *testing.T) {
	on(t, onSocket|onSHM|onTCP, func(t *testing.T, b *bed) {
		startAt := b.serverProgram(func(l net.Listener, link *testenv.Link) {
			runtime.GOMAXPROCS(testenv.Receive[int](link))
			serve(l, func(c net.Conn) {
				for buf := make([]byte, kib); ; {
					n, err := c.Read(buf)
					testenv.AwaitPreemption()
					if err != nil || write(c, buf[:n]) != nil {
						return
					}
				}
			})
		})
		for _, procs := range []int{1, 2} {
			s := startAt(anyPort)
			s.Send(procs)
			c := b.dial(s.address)
			for range 3 {
				time.Sleep(200 * time.Millisecond) // so that the server has nothing left to do
				require.NoError(t, atOnce(t, func() error { return ping(c) }), "with %d processors", procs)
			}
		}
	})
}
