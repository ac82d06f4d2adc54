package ucx_test

import (
	"context"
	"errors"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx"
)

// These lie on both sides of each limit, ours and UCX's.
var sizes = []int{0, 1, 8, 1000, 1016, 1017, 8100, 8192, 8193, 65500, 65536, 200_000, 256 << 10, 256<<10 + 1, 1<<20 + 5}

func TestEveryOperationAtEverySize(t *testing.T) {
	onEachRelease(t, func(t *testing.T, r release) {
		s := newPair(t, r.startPeer(t, "PEER_ATOMICS=y"), ucx.Config{})
		ways["we connect first"](s)
		s.exchangeAll(sizes...)
		s.exchangeAll(64 << 20)
		memory, remote := s.share(16)
		s.exchangeAtomics(memory, remote, true)
	})
}

func TestEveryWayToConnect(t *testing.T) {
	onEachRelease(t, func(t *testing.T, r release) {
		for _, version := range []string{"v1", "v2"} {
			process := r.startPeer(t, "UCX_ADDRESS_VERSION="+version)
			port := process.do("listen", "127.0.0.1", 0)
			for name, connect := range ways {
				for _, peerMode := range []bool{false, true} {
					t.Logf("address %s, %s, peer mode %v", version, name, peerMode)
					s := newPair(t, process, ucx.Config{PeerErrorMode: peerMode})
					s.port = port
					connect(s)
					s.exchangeAll(8, 20_000, 300_000)
					s.do("close")
					if strings.Contains(name, "dial") { // otherwise UCX keeps the endpoint, and says nothing
						_, err := s.conn.Read(make([]byte, 1))
						require.Equal(t, io.EOF, err)
						require.ErrorIs(t, s.conn.Send(s.ctx, 0, nil), ucx.ErrPeerClosed)
					}
				}
			}
		}
	})
}

func TestPeerSettings(t *testing.T) {
	t.Parallel()
	for _, c := range []struct{ way, settings string }{
		{"we connect first", "UCX_TCP_TX_SEG_SIZE=1k UCX_TCP_RX_SEG_SIZE=1k"},
		{"we connect first", "UCX_TCP_RX_SEG_SIZE=16k UCX_TCP_PUT_ENABLE=n"},
		{"we dial", "UCX_TCP_TX_SEG_SIZE=512 UCX_TCP_RX_SEG_SIZE=512 UCX_ADDRESS_VERSION=v2"},
		{"it connects first", "UCX_TCP_TX_SEG_SIZE=512k UCX_TCP_RX_SEG_SIZE=1m"},
		{"it connects first", "UCX_RNDV_THRESH=inf UCX_ADDRESS_DEBUG_INFO=y UCX_TLS=all"},
		{"we dial", "UCX_RNDV_THRESH=0 UCX_ADDRESS_DEBUG_INFO=y"},
		{"it dials", "UCX_CM_USE_ALL_DEVICES=n"},
		{"it dials", "UCX_SA_DATA_VERSION=v1"},
	} {
		t.Run(c.settings, func(t *testing.T) {
			s := newPair(t, newest(t).startPeer(t, strings.Fields(c.settings)...), ucx.Config{})
			ways[c.way](s)
			s.exchangeAll(0, 8, 1500, 20_000, 200_000, 2<<20)
		})
	}
}

func TestSettingsThatWeCannotFollowNameTheRemedy(t *testing.T) {
	t.Parallel()
	dial := func(s *pair) error {
		address := s.peerListens()
		s.begin("accept")
		_, err := s.worker.Dial(s.ctx, address)
		s.result()
		return err
	}
	connectBoth := func(mode int) func(*pair) error {
		return func(s *pair) error {
			s.do("connect", s.address(), mode)
			return s.connect()
		}
	}
	for _, c := range []struct {
		setting, remedy string
		peerMode        bool
		connect         func(*pair) error
	}{
		{"UCX_TLS=self,sysv", "add tcp to its UCX_TLS", false, (*pair).connect},
		{"UCX_UNIFIED_MODE=y", "UCX_UNIFIED_MODE", false, (*pair).connect},
		{"UCX_CM_USE_ALL_DEVICES=n", "UCX_CM_USE_ALL_DEVICES=y", false, dial},
		{"UCX_TLS=tcp", "Config.PeerErrorMode", true, connectBoth(0)},
	} {
		t.Run(c.remedy, func(t *testing.T) {
			t.Parallel()
			s := newPair(t, newest(t).startPeer(t, c.setting), ucx.Config{PeerErrorMode: c.peerMode, ConnectTimeout: time.Hour})
			s.mayLog = true
			require.ErrorContains(t, c.connect(s), c.remedy)
			s.do("address") // it has survived
		})
	}
}

func TestAThousandConnectionsLeaveNoErrorInTheLog(t *testing.T) {
	onEachRelease(t, func(t *testing.T, r release) {
		each := 1000 / len(ways)
		if r != newest(t) {
			each /= 10
		}
		for name, connect := range ways {
			t.Run(name, func(t *testing.T) {
				s := newPair(t, r.startPeer(t), ucx.Config{PeerErrorMode: true})
				for i := range each {
					connect(s)
					s.begin("tag-recv", i, 100, i, 100)
					require.NoError(t, s.conn.Send(s.ctx, uint64(i), pattern(100, uint64(i))))
					s.end()
					switch i % 3 {
					case 0:
						s.do("close")
						require.NoError(t, s.conn.Close())
					case 1:
						require.NoError(t, s.conn.Close())
						s.begin("close")
						s.result() // which reports a reset if it has seen a client or server leave
					case 2:
						s.begin("close")
						require.NoError(t, s.conn.Close())
						s.result()
					}
				}
			})
		}
	})
}

func TestThePeerReadsItsStreamAfterWeClose(t *testing.T) {
	t.Parallel()
	s := newPair(t, newest(t).startPeer(t), ucx.Config{})
	ways["we connect first"](s)
	_, err := s.conn.Write(pattern(100_000, 1))
	require.NoError(t, err)
	require.NoError(t, s.conn.Close())
	s.do("flush")
	s.do("stream-recv", 100_000, 1)
}

func TestShortBuffersEndTheMessageOnly(t *testing.T) {
	onEachRelease(t, func(t *testing.T, r release) {
		s := newPair(t, r.startPeer(t), ucx.Config{})
		ways["it dials"](s)
		for _, size := range []int{100, 100_000, 3 << 20} {
			s.begin("tag-send", 1, size, 1, 0)
			got, err := s.worker.Recv(s.ctx, 1, ucx.ExactTag, make([]byte, 10))
			require.ErrorIs(t, err, io.ErrShortBuffer)
			require.Equal(t, size, got.Len)
			s.end()

			s.begin("tag-recv", 1, size, 1, 10)
			require.NoError(t, s.conn.Send(s.ctx, 1, pattern(size, 1)))
			_, answer := s.result()
			require.Contains(t, answer, "truncated")
		}
		s.exchangeMessages(1000)
	})
}

func TestASendThatIsGivenUpStillArrivesWhole(t *testing.T) {
	t.Parallel()
	s := newPair(t, newest(t).startPeer(t), ucx.Config{})
	ways["we dial"](s)
	data := pattern(3<<20, 1)
	ctx, cancel := context.WithTimeout(s.ctx, 200*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, s.conn.Send(ctx, 1, data), context.DeadlineExceeded)
	clear(data)
	s.do("tag-recv", 1, len(data), 1, len(data))
}

func TestEachSideLearnsOfTheOthersFailure(t *testing.T) {
	t.Parallel()
	for name, connect := range ways {
		t.Run(name, func(t *testing.T) {
			s := newPair(t, newest(t).startPeer(t), ucx.Config{PeerErrorMode: true})
			connect(s)
			memory, _ := s.share(64)
			require.NoError(t, memory.Close())
			s.begin("get", 0, 8, 0)
			<-s.conn.Done()
			require.ErrorIs(t, s.conn.Err(), ucs.ErrRemoteAccess)
			ok, _ := s.result()
			require.False(t, ok)
			s.do("await-failure")

			connect(s)
			s.do("flush")
			waiting := make(chan error)
			go func() { waiting <- s.conn.SendSync(s.ctx, 1, nil) }()
			s.kill()
			err := <-waiting
			require.ErrorIs(t, err, ucs.ErrPeerFailed)
			require.False(t, errors.Is(err, io.EOF))
		})
	}
}

func TestARejectedClientIsTold(t *testing.T) {
	t.Parallel()
	s := newPair(t, newest(t).startPeer(t), ucx.Config{})
	address := s.peerListens()
	s.begin("reject")
	_, err := s.worker.Dial(s.ctx, address)
	require.ErrorContains(t, err, "rejected")
	s.end()
}
