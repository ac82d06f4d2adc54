package workload

import (
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// run runs both sides in this process.
func run(t *testing.T, job Job) ([]float64, error) {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	near, err := net.Dial("tcp", l.Addr().String())
	require.NoError(t, err)
	far, err := l.Accept()
	require.NoError(t, err)
	require.NoError(t, l.Close())
	served := make(chan error)
	go func() {
		err := Serve(far, job)
		_ = far.Close()
		served <- err
	}()
	times, err := Run(near, job)
	require.NoError(t, near.Close())
	if serverErr := <-served; err == nil {
		err = serverErr
	}
	return times, err
}

func TestEveryLoopRunsOverEveryAPI(t *testing.T) {
	all := []Loop{PingPong, Stream, Put, Get, PutFlush, FetchAdd, Connect, Close, Allocate, Register, GetBlocks, PutBlocks}
	for _, c := range []struct {
		api       API
		transport string
		tls       bool
		loops     []Loop
	}{
		{UCT, "tcp", false, all[:10]}, {Tagged, "tcp", false, all}, {Socket, "tcp", false, all},
		{Conn, "tcp", false, all[:2]}, {Active, "tcp", false, all[1:2]}, {Call, "tcp", false, all[:1]}, {UCX, "tcp", false, all[:4]},
		{UCPNet, "shm", false, all[:2]}, {UCPNet, "tcp", false, all[:2]}, {Conn, "tcp", true, all[:2]}, {Socket, "tcp", true, all[:2]},
	} {
		for _, loop := range c.loops {
			t.Run(fmt.Sprint(c.api, "/", c.transport, "/", loop), func(t *testing.T) {
				job := Job{API: c.api, Loop: loop, Transport: c.transport, Device: "lo", TLS: c.tls, Host: "127.0.0.1",
					Sizes: []int{1, 20_001}, Senders: 1, WorkingSet: 64 << 10, Sample: time.Millisecond}
				if loop == FetchAdd {
					job.Sizes = []int{8}
				} else if loop == Stream && c.api != Active && c.api != UCX || c.api == Call {
					job.Senders = 3
				}
				times, err := run(t, job)
				require.NoError(t, err)
				require.Len(t, times, len(job.Sizes))
				require.Positive(t, times[0])
			})
		}
	}
}

func TestSlotsMoveThroughTheirShareAndReadEveryByte(t *testing.T) {
	s := slots{area: make([]byte, 1024), start: 256, end: 512, size: 65, moves: true}
	var offsets []int
	for range 3 {
		_, offset := s.next()
		offsets = append(offsets, offset)
	}
	require.Equal(t, []int{256, 384, 256}, offsets)

	buf, _ := s.next()
	fill(buf, filler)
	require.NoError(t, s.read(buf))
	require.ErrorIs(t, s.read(buf[1:]), errWrongData)
	buf[64]++
	require.ErrorIs(t, s.read(buf), errWrongData)
}
