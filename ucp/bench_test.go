//go:build linux

package ucp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

// Each benchmark talks to a server in another process, over ucp and over the
// plain socket that it would replace.
var contenders = []struct {
	name, network string
	transports    []uct.Transport
}{
	{"unix-socket", "unix", nil},
	{"ucp-shm", "ucp", nil},
	{"tcp-socket", "tcp", nil},
	{"ucp-tcp", "ucp", []uct.Transport{tcp.Transport{}}},
}

// inParallel shares b.N calls of a step among goroutines.
func inParallel(b *testing.B, steps []func() error) {
	b.ReportAllocs()
	b.ResetTimer()
	var wg sync.WaitGroup
	for i, step := range steps {
		wg.Go(func() {
			for range (b.N + i) / len(steps) {
				if err := step(); err != nil {
					b.Error(err)
					return
				}
			}
		})
	}
	wg.Wait()
	b.StopTimer()
}

// benchmarkStreams gives each caller a connection of its own.
func benchmarkStreams(b *testing.B, mode byte, size int, step func(net.Conn, []byte) error) {
	for _, callers := range []int{1, 8, 64} {
		for _, c := range contenders {
			b.Run(fmt.Sprintf("callers=%d/%s", callers, c.name), func(b *testing.B) {
				s, d := startServer(b, c.network), &ucp.Dialer{Config: ucp.Config{Transports: c.transports}}
				var steps []func() error
				for range callers {
					conn, buf := s.dial(b, d, mode), make([]byte, size)
					for i := range buf {
						buf[i] = byte(i) // untouched pages would all be one
					}
					steps = append(steps, func() error { return step(conn, buf) })
				}
				b.SetBytes(int64(size))
				inParallel(b, steps)
			})
		}
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	benchmarkStreams(b, echoStream, 8, func(c net.Conn, buf []byte) error {
		_, err := c.Write(buf)
		if err == nil {
			_, err = io.ReadFull(c, buf)
		}
		return err
	})
}

func BenchmarkWrite1MiB(b *testing.B) {
	benchmarkStreams(b, sinkStream, 1<<20, func(c net.Conn, buf []byte) error {
		_, err := c.Write(buf)
		return err
	})
}

// BenchmarkTaggedRoundTrip has all callers share one connection.
func BenchmarkTaggedRoundTrip(b *testing.B) {
	for _, callers := range []uint64{1, 8, 64} {
		b.Run(fmt.Sprintf("callers=%d", callers), func(b *testing.B) {
			ctx, c := context.Background(), startServer(b, "ucp").dial(b, new(ucp.Dialer), echoTags).(*ucp.Conn)
			var steps []func() error
			for tag := range callers {
				buf := make([]byte, 8)
				steps = append(steps, func() error {
					err := c.Send(ctx, tag, buf)
					if err == nil {
						_, err = c.Recv(ctx, tag, ucp.ExactTag, buf)
					}
					return err
				})
			}
			inParallel(b, steps)
		})
	}
}

// BenchmarkActiveRoundTrip has a handler answer.
func BenchmarkActiveRoundTrip(b *testing.B) {
	for _, callers := range []int{1, 8} {
		b.Run(fmt.Sprintf("callers=%d", callers), func(b *testing.B) {
			ctx, s, d := context.Background(), startServer(b, "ucp", handlerVariable+"=1"), new(ucp.Dialer)
			var steps []func() error
			for range callers {
				c, buf := s.dial(b, d, sinkStream).(*ucp.Conn), make([]byte, 8)
				steps = append(steps, func() error {
					err := c.SendActive(ctx, 0, buf)
					if err == nil {
						_, err = c.Recv(ctx, 0, ucp.AnyTag, buf)
					}
					return err
				})
			}
			inParallel(b, steps)
		})
	}
}

// BenchmarkDial times connecting until a byte has gone each way, and then closing.
func BenchmarkDial(b *testing.B) {
	for _, c := range contenders {
		b.Run(c.name, func(b *testing.B) {
			s, d := startServer(b, c.network), &ucp.Dialer{Config: ucp.Config{Transports: c.transports}}
			s.dial(b, d, echoStream) // keeps the transport open
			var dialing, closing time.Duration
			for buf := make([]byte, 1); b.Loop(); {
				start := time.Now()
				conn, err := s.connect(context.Background(), d)
				require.NoError(b, err)
				_, written := conn.Write([]byte{echoByte})
				_, read := conn.Read(buf)
				connected := time.Now()
				require.NoError(b, errors.Join(written, read, conn.Close()))
				dialing, closing = dialing+connected.Sub(start), closing+time.Since(connected)
			}
			b.ReportMetric(float64(dialing)/float64(b.N), "ns/dial")
			b.ReportMetric(float64(closing)/float64(b.N), "ns/close")
		})
	}
}
