package ucp_test

import (
	"context"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

// A heldSocket can keep what is written to it from the peer, as a slow network would.
type heldSocket struct {
	net.Conn
	mu      sync.Mutex
	holding bool
	held    []byte
}

func (s *heldSocket) Write(p []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.holding {
		s.held = append(s.held, p...)
		return len(p), nil
	}
	return s.Conn.Write(p)
}

func (s *heldSocket) hold() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.holding = true
}

func (s *heldSocket) holds() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.held)
}

func (s *heldSocket) release() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	_, err := s.Conn.Write(s.held)
	s.holding, s.held = false, nil
	return err
}

type heldConn struct {
	*ucp.Conn
	socket *heldSocket
}

func heldPair(t *testing.T, config ucp.Config) (client, server heldConn) {
	config.Transports = []uct.Transport{tcp.Transport{}}
	ctx, upgrader := testbed.Context(t), &ucp.Upgrader{Config: config}
	t.Cleanup(func() { require.NoError(t, upgrader.Close()) })
	near, far := net.Pipe()
	client.socket, server.socket = &heldSocket{Conn: near}, &heldSocket{Conn: far}
	accepted := start(func() (err error) {
		server.Conn, err = upgrader.Server(ctx, server.socket)
		return err
	})
	var err error
	client.Conn, err = upgrader.Client(ctx, client.socket)
	require.NoError(t, err)
	t.Cleanup(func() { _ = client.Close() })
	require.NoError(t, <-accepted)
	t.Cleanup(func() { _ = server.Close() })
	return client, server
}

// A receive whose window is full borrows a message, which its sender may withdraw even after
// sending all of it. Those bytes must not complete the message when a later receive has room.
func TestAMessageThatOutlivesItsFirstReceive(t *testing.T) {
	for name, givesUp := range map[string]bool{"is withdrawn": true, "is delivered": false} {
		t.Run(name, func(t *testing.T) {
			const window, size = 8 << 10, 4000
			const fills, overfills, subject = 1, 2, 3 // tags
			ctx := testbed.Context(t)
			client, server := heldPair(t, ucp.Config{Window: window})
			until := func(done func() bool) { require.Eventually(t, done, 10*time.Second, time.Millisecond) }
			waiting := func(tag uint64) bool {
				_, ok := server.Probe(tag, ucp.ExactTag)
				return ok
			}
			var got []byte
			receive := func(ctx context.Context, tag uint64) <-chan error {
				return start(func() (err error) {
					_, got, err = server.RecvNew(ctx, tag, ucp.ExactTag, 2*window)
					return err
				})
			}
			// receiveInVain gives up once the whole message is on its way.
			receiveInVain := func(tag uint64) {
				brief, cancel := context.WithCancel(ctx)
				defer cancel()
				before, received := client.socket.holds(), receive(brief, tag)
				until(func() bool { return client.socket.holds() >= before+size })
				if tag == subject {
					server.socket.hold()
				}
				cancel()
				require.ErrorIs(t, <-received, context.Canceled)
			}

			// Until it has timed a round trip, a sender holds back most of a borrowed message.
			received := receive(ctx, fills)
			require.NoError(t, client.Send(ctx, fills, make([]byte, 2*window)))
			require.NoError(t, <-received)

			require.NoError(t, client.Send(ctx, fills, make([]byte, window-1000)))
			want := testbed.Bytes(size, 1)
			sending, giveUp := context.WithCancel(ctx)
			defer giveUp()
			overfilled := start(func() error { return client.SendSync(ctx, overfills, want) })
			sent := start(func() error { return client.SendSync(sending, subject, want) })
			until(func() bool { return waiting(overfills) && waiting(subject) })
			client.socket.hold()
			receiveInVain(overfills)
			receiveInVain(subject)

			require.NoError(t, <-receive(ctx, fills))
			received = receive(ctx, subject)
			until(func() bool { return !waiting(subject) })
			if givesUp {
				giveUp()
				require.ErrorIs(t, <-sent, context.Canceled)
				want = []byte("the next message")
				sent = start(func() error { return client.Send(ctx, subject, want) })
			}
			require.NoError(t, client.socket.release())
			require.NoError(t, server.socket.release())
			require.NoError(t, <-received)
			testbed.SameBytes(t, want, got)
			require.NoError(t, <-sent)
			require.NoError(t, <-overfilled)
		})
	}
}
