package connections

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime/pprof"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/gouct/gouct/internal/netio/raceorder"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucp"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// scaled returns full with GOUCT_SOAK set, and otherwise small.
func scaled[T any](small, full T) T {
	if os.Getenv("GOUCT_SOAK") != "" {
		return full
	}
	return small
}

// light cuts a count or size down under the race detector, which makes all work ten times as costly.
func light(n int) int {
	if raceorder.Enabled {
		return max(n/8, 1)
	}
	return n
}

// slowly allows for the guest's emulation.
func slowly(d time.Duration) time.Duration {
	if guest.Inside() {
		return 3 * d
	}
	return d
}

var (
	// patience is how long anything may take.
	patience = slowly(scaled(30*time.Second, 2*time.Minute))
	// moment is how long a call that waits for nothing may take, on a loaded machine.
	moment = slowly(2 * time.Second)
)

// patient returns a context that ends only if the test hangs.
func patient(t *testing.T) context.Context {
	ctx, cancel := testenv.Patience(context.Background(), patience)
	t.Cleanup(cancel)
	return ctx
}

func timeout(t *testing.T, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	t.Cleanup(cancel)
	return ctx
}

// start runs f meanwhile.
func start(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

// within fails the test, and shows where it waits, unless done is ready in time.
func within(t *testing.T, d time.Duration, done <-chan error) error {
	t.Helper()
	ctx, cancel := testenv.Patience(context.Background(), d)
	defer cancel()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		var stacks strings.Builder
		_ = pprof.Lookup("goroutine").WriteTo(&stacks, 1) // a Builder never fails
		require.FailNow(t, context.Cause(ctx).Error(), stacks.String())
		return nil
	}
}

// finish fails the test if f hangs.
func finish(t *testing.T, f func() error) error {
	t.Helper()
	return within(t, patience, start(f))
}

// atOnce fails the test if f waits.
func atOnce(t *testing.T, f func() error) error {
	t.Helper()
	return within(t, moment, start(f))
}

// together runs f for each number below count, all at once.
func together(count int, f func(i int) error) error {
	var group errgroup.Group
	for i := range count {
		group.Go(func() error { return f(i) })
	}
	return group.Wait()
}

// eventually repeats an attempt until it succeeds. It is for what a loaded machine can spoil
// now and then, but a fault spoils every time.
func eventually(t *testing.T, attempt func() error) {
	t.Helper()
	ctx := patient(t)
	for err := attempt(); err != nil; err = attempt() {
		if ctx.Err() != nil {
			require.NoError(t, err)
		}
		time.Sleep(10 * time.Millisecond)
	}
}

// data returns bytes that depend on the seed and their place.
func data(size, seed int) []byte { return fill(make([]byte, size), seed) }

func fill(b []byte, seed int) []byte {
	const period = 65521 // a prime, so that no misplaced block of a round size goes unseen
	n, _ := rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b[:min(len(b), period)])
	for n < len(b) {
		n += copy(b[n:], b[:n])
	}
	return b
}

// same says briefly how got differs from want.
func same(want, got []byte) error {
	if bytes.Equal(want, got) {
		return nil
	}
	at := 0
	for at < min(len(want), len(got)) && want[at] == got[at] {
		at++
	}
	return fmt.Errorf("got %d bytes, want %d, and they differ from byte %d", len(got), len(want), at)
}

// readToEnd checks that the rest of a stream is want, and then a clean end.
func readToEnd(c net.Conn, want []byte) error {
	got, err := io.ReadAll(c)
	return errors.Join(err, same(want, got))
}

func write(c net.Conn, b []byte) error {
	_, err := c.Write(b)
	return err
}

func readByte(c net.Conn) error {
	_, err := c.Read(make([]byte, 1))
	return err
}

// writeUntilFull returns what a connection took before its buffers filled.
func writeUntilFull(t *testing.T, c net.Conn) []byte {
	t.Helper()
	all := data(16*mib, 1)
	var n int
	require.NoError(t, c.SetWriteDeadline(time.Now().Add(300*time.Millisecond)))
	require.ErrorIs(t, finish(t, func() (err error) {
		n, err = c.Write(all)
		return err
	}), os.ErrDeadlineExceeded)
	require.NoError(t, c.SetWriteDeadline(time.Time{}))
	return all[:n]
}

func closeWrite(c net.Conn) error { return c.(interface{ CloseWrite() error }).CloseWrite() }

// isReset reports whether err is what a socket gives a writer whose peer has gone.
func isReset(err error) bool {
	return errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

func echo(c net.Conn) {
	_, _ = io.CopyBuffer(struct{ io.Writer }{c}, struct{ io.Reader }{c}, make([]byte, 4*kib)) // the client sees a failure
	_ = c.Close()
}

// serve accepts until the listener closes. As net/http does, it waits out other errors.
func serve(l net.Listener, handle func(net.Conn)) {
	for {
		c, err := l.Accept()
		switch {
		case err == nil:
			go handle(c)
		case errors.Is(err, net.ErrClosed):
			return
		default:
			time.Sleep(5 * time.Millisecond)
		}
	}
}

var pings atomic.Int32

// ping checks a connection to echo.
func ping(c net.Conn) error {
	want, got := data(100, int(pings.Add(1))), make([]byte, 100)
	if err := write(c, want); err != nil {
		return err
	}
	if _, err := io.ReadFull(c, got); err != nil {
		return err
	}
	return same(want, got)
}

func requirePing(t *testing.T, c net.Conn) {
	t.Helper()
	require.NoError(t, finish(t, func() error { return ping(c) }))
}

// A server is a peer that listens.
type server struct {
	*testenv.Peer
	address string
}

// serverProgram must come before all that has an effect. See testenv.NewProgram.
func (b *bed) serverProgram(body func(l net.Listener, link *testenv.Link)) (startAt func(address string) server) {
	program := testenv.NewProgram(b.t, func(link *testenv.Link) {
		l := b.listen(testenv.Receive[string](link))
		link.Send(l.Addr().String())
		body(l, link)
	})
	return func(address string) server {
		peer := program.Start()
		peer.Send(address)
		return server{peer, testenv.Receive[string](peer.Link)}
	}
}

func (b *bed) echoProgram() (startAt func(address string) server) {
	return b.serverProgram(func(l net.Listener, _ *testenv.Link) { serve(l, echo) })
}

// receive checks the next message with a tag.
func receive(ctx context.Context, c *ucp.Conn, tag uint64, want []byte) error {
	buf := make([]byte, len(want))
	got, err := c.Recv(ctx, tag, ucp.ExactTag, buf)
	if err != nil {
		return err
	}
	return same(want, buf[:got.Len])
}

// allocate returns memory that holds data(size, seed).
func allocate(t *testing.T, c *ucp.Conn, size, seed int) *ucp.Memory {
	t.Helper()
	memory, err := c.Allocate(size, ucp.RemoteAll)
	require.NoError(t, err)
	fill(memory.Bytes(), seed)
	return memory
}

func share(t *testing.T, c *ucp.Conn, memory *ucp.Memory) []byte {
	t.Helper()
	key, err := c.Share(patient(t), memory)
	require.NoError(t, err)
	return key
}

func open(t *testing.T, c *ucp.Conn, key []byte) *ucp.Remote {
	t.Helper()
	remote, err := c.Open(patient(t), key)
	require.NoError(t, err)
	return remote
}

// requireBytes checks all of some remote memory.
func requireBytes(t *testing.T, remote *ucp.Remote, want []byte) {
	t.Helper()
	got := make([]byte, remote.Len())
	require.NoError(t, remote.Get(patient(t), got, 0))
	require.NoError(t, same(want, got))
}

// accesses are the ways to touch remote memory, each of which waits for its outcome.
var accesses = map[string]func(context.Context, *ucp.Remote) error{
	"Get": func(ctx context.Context, r *ucp.Remote) error { return r.Get(ctx, make([]byte, r.Len()), 0) },
	"WriteAt": func(_ context.Context, r *ucp.Remote) error {
		_, err := r.WriteAt(make([]byte, r.Len()), 0)
		return err
	},
	"FetchAdd": func(ctx context.Context, r *ucp.Remote) error {
		_, err := r.FetchAdd(ctx, 0, 1)
		return err
	},
}

func unless(ok bool, format string, args ...any) error {
	if ok {
		return nil
	}
	return fmt.Errorf(format, args...)
}
