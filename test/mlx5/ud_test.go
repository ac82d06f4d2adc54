//go:build guest || card

package mlx5

import (
	"errors"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/ucttest"
	"github.com/gouct/gouct/uct/ud"
	"github.com/gouct/gouct/uct/verbs"
)

func testUD(t *testing.T, device, uctPerf string) {
	direct := mlx5.UD{Config: ud.Config{PeerTimeout: 2 * time.Second}}
	t.Run("TalksToVerbs", func(t *testing.T) {
		testenv.CheckLeaks(t)
		port, _, _ := strings.Cut(device, "/")
		p := ucttest.NewPair(t, ucttest.Subject{Open: func(side ucttest.Side) (*uct.Domain, error) {
			if side == ucttest.Target {
				return verbs.UD{}.Open(port)
			}
			return direct.Open(device)
		}})
		p.Peer.StartStream(1, 500)
		p.AwaitStream(1, 500)
		p.Works(p.Endpoint)
	})
	// To keep the guest's run short, each link layer gets one of the long checks.
	if !guest.Inside() || device == "mlx5_1:1" {
		t.Run("Conformance", func(t *testing.T) {
			ucttest.Run(t, ucttest.Subject{Slow: guest.Inside(), Open: func(ucttest.Side) (*uct.Domain, error) { return direct.Open(device) }})
		})
	}
	if !guest.Inside() || device == "mlx5_0:1" {
		t.Run("VerifiedPerf", func(t *testing.T) {
			const batch = "../../uct/internal/udproto/testdata/perf.batch"
			output := runPerf(t, uctPerf, "-x", "ud_mlx5", "-d", device, "-b", batch, "--verify", "--json", "-w", "0", "-n", "10")
			tests := strings.Count(string(must(os.ReadFile(batch))(t)), " -t ")
			require.Equal(t, tests, strings.Count(output, `"verified":true`), output)
		})
	}
}

// sleepOnUD starts a worker that sleeps until its one endpoint fails.
func sleepOnUD(t *testing.T, device string) <-chan error {
	domain, worker := must(mlx5.UD{}.Open(device))(t), must(uct.NewWorker())(t)
	iface := must(domain.OpenInterface(worker, uct.InterfaceConfig{Keepalive: -1}))(t)
	ep := must(iface.Connect(iface.Address(), uct.EndpointConfig{}))(t)
	// The kernel destroys the queues before it takes their doorbell away, and the
	// model objects to a send in between. So let the handshake end first.
	var flushed ucs.Completion
	require.NoError(t, errors.Join(ep.AmShort(0, 0, nil), ep.Flush(uct.FlushRemote, &flushed), ep.Await(t.Context(), &flushed)))
	failure := make(chan error, 1)
	go func() {
		_ = worker.ProgressUntil(t.Context(), func() bool { return ep.Err() != nil })
		err := ep.Err()
		_, _ = worker.Close(), domain.Close() // the device may be gone
		failure <- err
	}()
	return failure
}
