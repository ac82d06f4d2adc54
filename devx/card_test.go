package devx_test

import (
	"context"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/devxtest"
)

func TestProcessesStartOnDifferentLinksOfABond(t *testing.T) {
	a := newAdapter(t, mlx5sim.Config{RoCE: true, Bonded: true})
	for range 40 { // each context stands for a process with one connection
		r := devxtest.NewRig(t, open(a))
		path := must(r.Config.Local.PathTo(r.Config.Local.Address))
		require.NoError(t, must(r.PD.CreateRC(r.Config)).Connect(devx.Peer{QPN: 99, Path: path}))
	}
	require.NotContains(t, a.Stats().BondedQPs, uint64(0))
}

func TestMakingQueuesQueriesNoCounters(t *testing.T) {
	var log strings.Builder
	r := devxtest.NewRig(t, open(newAdapter(t, mlx5sim.Config{Log: &log})))
	must(r.PD.CreateXRQ(devx.SRQConfig{Entries: 4}, 4, r.Config.RecvCQ))
	must(r.PD.CreateRC(r.Config))
	require.NoError(t, r.Close())
	require.NotRegexp(t, "QUERY_(CQ|RMP|XRQ|QP)", log.String())
}

// refuser refuses the objects that it is told to.
type refuser struct {
	devx.Driver
	refuses func(in []byte) bool
}

func (r refuser) Create(in, out []byte) (devx.Handle, error) {
	if r.refuses(in) {
		return devx.NoHandle, context.Canceled
	}
	return r.Driver.Create(in, out)
}

func TestRefusedDatagramsOrLargeCQEsFallBack(t *testing.T) {
	const createCQ, createQP = 0x04, 0x05 // the high bytes of the opcodes
	for name, refuses := range map[string]func(in []byte) bool{
		"UD":            func(in []byte) bool { return in[0] == createQP && in[25] == 2 },
		"128-byte CQEs": func(in []byte) bool { return in[0] == createCQ && in[17]>>5 == 1 },
	} {
		a := newAdapter(t, mlx5sim.Config{})
		d := must(devx.OpenInMode(devx.Auto, func(wantDEVX bool) (devx.Driver, error) {
			if wantDEVX {
				return refuser{must(a.Open()), refuses}, nil
			}
			return a.Open()
		}))
		require.ErrorIs(t, d.Fallback(), context.Canceled, name)
		require.NoError(t, d.Close())
	}
}

func TestAPortThatIsDownIsNoReasonToFallBack(t *testing.T) {
	a := newAdapter(t, mlx5sim.Config{RoCE: true})
	require.NoError(t, a.SetLink(1, false))
	d := must(devx.OpenInMode(devx.ForceDEVX, func(bool) (devx.Driver, error) { return a.Open() }))
	require.NoError(t, d.Close())
}

func TestTheSecondPortWorks(t *testing.T) {
	for _, roce := range []bool{false, true} {
		r := devxtest.NewRig(t, open(newAdapter(t, mlx5sim.Config{RoCE: roce, Ports: 2})))
		require.Equal(t, 2, r.Caps().Ports)
		first := r.Config.Local
		r.Config.Local = must(r.Local(2, devx.PathOptions{}))
		require.NotEqual(t, first.Address, r.Config.Local.Address)
		r.Connect(must(r.PD.CreateRC(r.Config)), must(r.PD.CreateRC(r.Config)))
	}
}

func TestChangesOfLinkAndAddressRaiseEvents(t *testing.T) {
	a := newAdapter(t, mlx5sim.Config{RoCE: true})
	r := devxtest.NewRig(t, open(a))
	events := must(r.OpenEvents())
	require.NoError(t, events.SubscribePorts(7))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()

	require.NoError(t, a.SetAddresses(1, netip.MustParsePrefix("192.0.2.9/24")))
	require.EqualValues(t, 7, must(events.Wait(ctx)))
	require.Equal(t, "192.0.2.9", must(r.Local(1, devx.PathOptions{})).GID.GID.String())

	require.NoError(t, a.SetLink(1, false))
	require.EqualValues(t, 7, must(events.Wait(ctx)))
	require.ErrorContains(t, errOf(r.Local(1, devx.PathOptions{})), "port 1 is down")
}

func TestOnlyTheFirstResolutionOfAnAddressWaits(t *testing.T) {
	const delay = 20 * time.Millisecond
	a := newAdapter(t, mlx5sim.Config{RoCE: true})
	r := devxtest.NewRig(t, open(a))
	route := must(r.Config.Local.PathTo(r.Config.Local.Address)).Route
	a.SetFaults(mlx5sim.Faults{ResolveDelay: delay})
	start := time.Now()
	mac := must(r.PD.ResolveMAC(route))
	require.GreaterOrEqual(t, time.Since(start), delay)
	a.SetFaults(mlx5sim.Faults{ResolveDelay: time.Hour})
	require.Equal(t, mac, must(r.PD.ResolveMAC(route)))
}

func TestOrderIsClaimedOnlyWhereItIsSure(t *testing.T) {
	for _, c := range []struct {
		model   mlx5sim.Config
		inOrder bool
	}{
		{mlx5sim.Config{}, true},
		{mlx5sim.Config{AdaptiveRouting: true}, true},
		{mlx5sim.Config{AdaptiveRouting: true, NoForcedOrder: true}, false},
		{mlx5sim.Config{AdaptiveRouting: true, NoForcedOrder: true, RoCE: true}, false},
	} {
		require.Equal(t, c.inOrder, devxtest.NewRig(t, open(newAdapter(t, c.model))).Caps().InOrder, "%+v", c.model)
	}
}
