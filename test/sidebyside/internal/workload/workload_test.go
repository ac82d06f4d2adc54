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
	all := []Loop{PingPong, Stream, Put, PutFlush, Get, FetchAdd, Connect, Close, Allocate, Register}
	for api, loops := range map[API][]Loop{UCT: all, Tagged: all, Socket: all, Conn: all[:2], Active: all[1:2]} {
		for _, loop := range loops {
			t.Run(fmt.Sprint(api, "/", loop), func(t *testing.T) {
				job := Job{API: api, Loop: loop, Transport: "tcp", Device: "lo", Host: "127.0.0.1", Sizes: []int{1, 20_001},
					Senders: 1, WorkingSet: 64 << 10, Sample: time.Millisecond}
				if loop == FetchAdd {
					job.Sizes = []int{8}
				} else if loop == Stream && api != Active {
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
