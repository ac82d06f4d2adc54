package mlx5_test

import (
	"errors"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
)

// A rig is hosts on a stepped fabric, so that a test decides when the devices
// work. At its end it checks that the model saw nothing undefined, and that
// nothing is left on any adapter.
type rig struct {
	testing.TB
	fabric *mlx5sim.Fabric
	hosts  []*host
}

type host struct {
	rig     *rig
	adapter *mlx5sim.Adapter
	domain  *uct.Domain
	worker  *uct.Worker
	iface   *uct.Interface
	inbox   [][]byte // the messages of id 0
}

func newRig(tb testing.TB) *rig {
	r := &rig{TB: tb, fabric: mlx5sim.NewFabric(mlx5sim.FabricConfig{Stepped: true, Seed: 1})}
	tb.Cleanup(func() {
		require.NoError(tb, r.fabric.Violations())
		for _, h := range r.hosts {
			require.Zero(tb, h.adapter.Objects())
		}
	})
	return r
}

func (r *rig) host(model mlx5sim.Config, transport mlx5.Transport) *host {
	return r.hostOf(model, &transport, &transport.Hardware)
}

// hostOf takes any transport, and the Hardware that is part of it.
func (r *rig) hostOf(model mlx5sim.Config, transport uct.Transport, hardware *mlx5.Hardware) *host {
	adapter := r.adapter(model)
	hardware.Sim = adapter.Open
	return r.hostOn(adapter, transport, mlx5.SimDevice)
}

// hostOn opens a device of a transport, which is a port of adapter.
func (r *rig) hostOn(adapter *mlx5sim.Adapter, transport uct.Transport, device string) *host {
	h := &host{rig: r, adapter: adapter}
	var err error
	h.domain, err = transport.Open(device)
	require.NoError(r, err)
	h.worker, err = uct.NewWorker()
	require.NoError(r, err)
	r.Cleanup(func() {
		require.NoError(r, h.worker.Close())
		require.NoError(r, h.domain.Close())
	})
	h.iface, err = h.domain.OpenInterface(h.worker, uct.InterfaceConfig{Keepalive: -1})
	require.NoError(r, err)
	require.NoError(r, h.iface.SetHandler(0, func(m uct.Message) { h.inbox = append(h.inbox, append([]byte{}, m.Data...)) }))
	r.hosts = append(r.hosts, h)
	return h
}

// pair returns two hosts alike, and a's endpoint to b.
func (r *rig) pair(model mlx5sim.Config, transport mlx5.Transport) (a, b *host, ep *uct.Endpoint) {
	a, b = r.host(model, transport), r.host(model, transport)
	ep, _ = a.connect(b)
	return a, b, ep
}

func (h *host) newEndpoint() *uct.Endpoint {
	ep, err := h.iface.NewEndpoint(uct.EndpointConfig{})
	require.NoError(h.rig, err)
	return ep
}

func (h *host) connect(peer *host) (ours, theirs *uct.Endpoint) {
	ours = h.newEndpoint()
	theirs, err := peer.iface.Connect(ours.Address(), uct.EndpointConfig{})
	require.NoError(h.rig, err)
	require.NoError(h.rig, ours.Connect(theirs.Address()))
	h.rig.settle()
	return ours, theirs
}

// exchange sends a message each way on new endpoints. It waits in real time, by
// which UD resends.
func (h *host) exchange(peer *host) {
	ours, theirs := h.connect(peer)
	h.inbox, peer.inbox = nil, nil
	message := random(uint64(len(h.rig.hosts)), 24)
	for _, ep := range []*uct.Endpoint{ours, theirs} {
		h.rig.post(func() error { return ep.AmShort(0, 0, message) })
	}
	for start := time.Now(); len(h.inbox) == 0 || len(peer.inbox) == 0; h.rig.step() {
		require.NoError(h.rig, errors.Join(ours.Err(), theirs.Err()))
		require.Less(h.rig, time.Since(start), time.Minute)
	}
	require.Equal(h.rig, message, h.inbox[0][uct.AmHeaderSize:])
	require.Equal(h.rig, message, peer.inbox[0][uct.AmHeaderSize:])
}

func (h *host) allocate(size int) *uct.Region {
	region, err := h.domain.Allocate(size, uct.RemoteAll)
	require.NoError(h.rig, err)
	return region
}

// expose returns new memory of h's, and the key with which user reaches it.
func (h *host) expose(size int, user *host) ([]byte, *uct.RemoteKey) {
	region := h.allocate(size)
	return region.Bytes(), user.keyOf(region)
}

func (h *host) keyOf(region *uct.Region) *uct.RemoteKey {
	packed, err := region.PackKey()
	require.NoError(h.rig, err)
	key, err := h.domain.UnpackKey(packed)
	require.NoError(h.rig, err)
	return key
}

// step runs the devices and every worker once, and reports whether any had work.
func (r *rig) step() bool {
	busy := r.fabric.Step()
	for _, h := range r.hosts {
		busy = h.worker.Progress() > 0 || busy
	}
	return busy
}

func (r *rig) settle() {
	for r.step() {
	}
}

// maxSteps is far more than any wait takes, even through a device's retries.
const maxSteps = 100_000

func (r *rig) until(done func() bool) {
	r.Helper()
	for steps := 0; !done(); steps++ {
		if steps == maxSteps {
			r.Fatal("stalled")
		}
		r.step()
	}
}

// post retries an operation until it is accepted.
func (r *rig) post(op func() error) {
	r.Helper()
	var err error
	r.until(func() bool {
		err = op()
		return err != ucs.ErrNoResource //nolint:errorlint // never wrapped
	})
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) await(comp *ucs.Completion) error {
	r.Helper()
	r.until(func() bool { return comp.Pending() == 0 })
	return comp.Err()
}

func (r *rig) flush(ep *uct.Endpoint, scope uct.FlushScope) {
	r.Helper()
	var comp ucs.Completion
	require.NoError(r, ep.Flush(scope, &comp))
	require.NoError(r, r.await(&comp))
}

func random(seed uint64, n int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16)}).Read(b) // never fails
	return b
}
