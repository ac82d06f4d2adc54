package mlx5_test

import (
	"context"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
)

func (r *rig) adapter(model mlx5sim.Config, addresses ...string) *mlx5sim.Adapter {
	adapter, err := r.fabric.NewAdapter(model)
	require.NoError(r, err)
	if len(addresses) > 0 {
		r.setAddresses(adapter, 1, addresses...)
	}
	return adapter
}

func (r *rig) setAddresses(adapter *mlx5sim.Adapter, port int, addresses ...string) {
	var prefixes []netip.Prefix
	for _, address := range addresses {
		prefixes = append(prefixes, netip.MustParsePrefix(address))
	}
	require.NoError(r, adapter.SetAddresses(port, prefixes...))
}

// eachTransport runs a test with RC and with UD. open makes a host on an adapter.
func eachTransport(t *testing.T, test func(r *rig, open func(*mlx5sim.Adapter) *host)) {
	for name, transport := range map[string]func(mlx5.Hardware) uct.Transport{
		"rc_mlx5": func(h mlx5.Hardware) uct.Transport { return mlx5.Transport{Hardware: h} },
		"ud_mlx5": func(h mlx5.Hardware) uct.Transport { return mlx5.UD{Hardware: h} },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			test(r, func(a *mlx5sim.Adapter) *host {
				return r.hostOn(a, transport(mlx5.Hardware{Sim: a.Open}), mlx5.SimDevice)
			})
		})
	}
}

var roce = mlx5sim.Config{RoCE: true}

func TestNewEndpointsFollowAnAddressToAnotherGIDIndex(t *testing.T) {
	const home, other = "192.0.2.1/24", "192.0.2.77/24"
	eachTransport(t, func(r *rig, open func(*mlx5sim.Adapter) *host) {
		a, b := open(r.adapter(roce, home)), open(r.adapter(roce, "192.0.2.2/24"))
		a.exchange(b)
		r.setAddresses(a.adapter, 1, other)
		r.setAddresses(a.adapter, 1, other, home)
		r.setAddresses(a.adapter, 1, home)
		require.NoError(r, a.domain.Check())
		a.exchange(b)
	})
}

func TestADomainSaysWhenItMustBeOpenedAgain(t *testing.T) {
	eachTransport(t, func(r *rig, open func(*mlx5sim.Adapter) *host) {
		a, b := open(r.adapter(roce, "192.0.2.1/24")), open(r.adapter(roce, "192.0.2.2/24"))
		refuses := func(reopen bool, reason string) {
			_, err := a.iface.NewEndpoint(uct.EndpointConfig{})
			for _, err := range []error{err, a.domain.Check()} {
				require.ErrorIs(r, err, ucs.ErrDevice)
				require.ErrorContains(r, err, reason)
				if reopen {
					require.ErrorIs(r, err, ucs.ErrDeviceChanged)
				} else {
					require.NotErrorIs(r, err, ucs.ErrDeviceChanged)
				}
			}
		}
		require.NoError(r, a.adapter.SetLink(1, false))
		refuses(false, "port 1 is down")
		require.NoError(r, a.adapter.SetLink(1, true))
		a.exchange(b)

		r.setAddresses(a.adapter, 1)
		refuses(true, "no longer has the address 192.0.2.1")
		a = open(a.adapter)
		require.NoError(r, a.domain.Check())
		r.setAddresses(a.adapter, 1, "192.0.2.3/24")
		require.ErrorIs(r, a.domain.Check(), ucs.ErrDeviceChanged, "it has a link-local address, and could have a better")
		a = open(a.adapter)
		a.exchange(b)
	})
}

func TestAnUnpluggedDeviceMustBeOpenedAgain(t *testing.T) {
	eachTransport(t, func(r *rig, open func(*mlx5sim.Adapter) *host) {
		a := open(r.adapter(mlx5sim.Config{}))
		require.NoError(r, a.adapter.Unplug())
		_, err := a.iface.NewEndpoint(uct.EndpointConfig{})
		require.ErrorIs(r, err, ucs.ErrDeviceChanged)
		require.ErrorIs(r, a.domain.Check(), ucs.ErrDeviceChanged)
	})
}

func TestThePortOnThePeersNetworkRanksFirst(t *testing.T) {
	r := newRig(t)
	fast := r.adapter(mlx5sim.Config{RoCE: true, Gbps: 400, Networks: [2]uint8{1}})
	dual := r.adapter(mlx5sim.Config{RoCE: true, Gbps: 25, NUMANode: 1, Ports: 2, Networks: [2]uint8{1, 2}})
	// Routes to loopback addresses exist on every host, and no packet takes them.
	r.setAddresses(dual, 2, "198.51.100.1/24", "127.5.0.1/16")
	peerAdapter := r.adapter(mlx5sim.Config{RoCE: true, Networks: [2]uint8{2}}, "127.5.0.2/16")
	peer := r.hostOn(peerAdapter, mlx5.Transport{Hardware: mlx5.Hardware{Sim: peerAdapter.Open}}, mlx5.SimDevice)

	transport := mlx5.Transport{Hardware: mlx5.Hardware{Sim: fast.Open, MoreSims: []func() (devx.Driver, error){dual.Open}}}
	devices, err := transport.Devices()
	require.NoError(t, err)
	var models []uct.Device
	for _, d := range uct.RankDevices(devices, netip.MustParseAddr("127.5.0.2")) {
		if d.Model {
			models = append(models, d)
		}
	}
	require.Len(t, models, 3)
	require.Equal(t, "sim1:2@127.5.0.1", models[0].Name)
	require.EqualValues(t, 25, models[0].Gbps)
	require.Equal(t, 1, models[0].NUMANode)
	require.Equal(t, "sim", models[1].Name)

	right := r.hostOn(dual, transport, models[0].Name)
	require.Equal(t, models[0].Name, right.domain.Device().Name)
	require.NoError(t, right.domain.Resolve(t.Context(), peer.iface.Address()))
	right.exchange(peer)
	wrong := r.hostOn(fast, transport, models[1].Name)
	require.ErrorIs(t, wrong.domain.Resolve(t.Context(), peer.iface.Address()), ucs.ErrUnreachable)
}

func TestResolvingHoldsUpNothing(t *testing.T) {
	eachTransport(t, func(r *rig, open func(*mlx5sim.Adapter) *host) {
		a, b := open(r.adapter(roce)), open(r.adapter(roce))
		stranger := open(r.adapter(mlx5sim.Config{RoCE: true, Networks: [2]uint8{1}}))

		// The stranger's resolution lasts until the test lets it end.
		began, end := make(chan struct{}), make(chan struct{})
		defer close(end)
		a = r.hostOn(a.adapter, stalling(a, stranger, began, end), mlx5.SimDevice)
		ctx, cancel := context.WithCancel(r.Context())
		resolved := make(chan error)
		go func() { resolved <- a.domain.Resolve(ctx, stranger.iface.Address()) }()
		<-began
		a.exchange(b)
		a.allocate(8)
		cancel()
		require.ErrorIs(r, <-resolved, context.Canceled)
	})
}

// stalling returns h's transport, on which resolving the stranger closes began and
// waits for end.
func stalling(h, stranger *host, began, end chan struct{}) uct.Transport {
	hardware := mlx5.Hardware{Sim: func() (devx.Driver, error) {
		driver, err := h.adapter.Open()
		return staller{driver, stranger.domain.Device().Addresses[0].Prefix.Addr(), began, end}, err
	}}
	if h.domain.Transport() == "ud_mlx5" {
		return mlx5.UD{Hardware: hardware}
	}
	return mlx5.Transport{Hardware: hardware}
}

type staller struct {
	devx.Driver
	stranger   netip.Addr
	began, end chan struct{}
}

func (s staller) ResolveMAC(pd devx.Handle, route devx.Route) ([6]byte, error) {
	if route.DGID.IP() == s.stranger {
		close(s.began)
		select {
		case <-s.end:
		case <-time.After(time.Minute):
			panic("the resolution held something up")
		}
	}
	return s.Driver.ResolveMAC(pd, route)
}
