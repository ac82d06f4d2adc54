package uct_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/shm"
)

func TestAHandlerThatComputesInAnIdleProgramIsPreempted(t *testing.T) {
	// open returns an interface, and a function that waits for its next message.
	open := func(handle func()) (*uct.Interface, func(context.Context) (string, error)) {
		domain, worker := must(shm.Transport{}.Open("")), must(uct.NewWorker())
		t.Cleanup(func() { _, _ = worker.Close(), domain.Close() })
		// The keepalive's timer would end a stall within a second, and so hide it.
		iface, got := must(domain.OpenInterface(worker, uct.InterfaceConfig{Keepalive: -1})), ""
		require.NoError(t, iface.SetHandler(1, func(m uct.Message) {
			handle()
			got = string(m.Data)
		}))
		return iface, func(ctx context.Context) (string, error) {
			got = ""
			err := worker.ProgressUntil(ctx, func() bool { return got != "" })
			return got, err
		}
	}
	connect := func(iface *uct.Interface, link *testenv.Link) *uct.Endpoint {
		link.Send(iface.Address())
		return must(iface.Connect(testenv.Receive[[]byte](link), uct.EndpointConfig{}))
	}
	messages := []string{"one", "two", "three"}
	echo := testenv.NewProgram(t, func(link *testenv.Link) {
		iface, next := open(testenv.AwaitPreemption)
		ep := connect(iface, link)
		for range messages {
			require.NoError(t, ep.AmShortV(1, [][]byte{[]byte(must(next(context.Background())))}))
		}
	})
	iface, next := open(func() {})
	ep := connect(iface, echo.Start().Link)
	for _, want := range messages {
		time.Sleep(200 * time.Millisecond) // so that the peer has nothing left to do
		require.NoError(t, ep.AmShortV(1, [][]byte{[]byte(want)}))
		ctx, cancel := testenv.Patience(context.Background(), 5*time.Second)
		got, err := next(ctx)
		cancel()
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
}
