// Package testbed gives ucp's tests each transport that runs without hardware.
package testbed

import (
	"context"
	"math/rand/v2"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/catalog"
	"github.com/gouct/gouct/uct/mlx5"
)

// A Bed is a transport and the device to run it on.
type Bed struct {
	Transport uct.Transport
	Device    string
	// Adapter is the model under an RDMA transport, if it is the test's own.
	Adapter *mlx5sim.Adapter
}

// Model returns rc_mlx5 on a new model adapter, and fails the test if the driver
// misuses that.
func Model(tb testing.TB, config mlx5sim.Config) Bed {
	fabric := mlx5sim.NewFabric(mlx5sim.FabricConfig{Seed: 1})
	adapter, err := fabric.NewAdapter(config)
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, fabric.Violations()) })
	return Bed{mlx5.Transport{Hardware: mlx5.Hardware{Sim: adapter.Open}}, mlx5.SimDevice, adapter}
}

// WithTagOffload turns the offload of a Model on.
func (b Bed) WithTagOffload() Bed {
	t := b.Transport.(mlx5.Transport)
	t.TagOffload = true
	b.Transport = t
	return b
}

// Named returns the bed of a transport, or for "offload" rc_mlx5 with tag offload.
func Named(tb testing.TB, name string) Bed {
	switch name {
	case "rc_mlx5":
		return Model(tb, mlx5sim.Config{})
	case "offload":
		return Model(tb, mlx5sim.Config{}).WithTagOffload()
	}
	t, err := catalog.Find(name)
	require.NoError(tb, err)
	return Bed{Transport: t, Device: map[string]string{"tcp": "lo", "ud_mlx5": mlx5.SimDevice, "dc_mlx5": mlx5.SimDevice}[name]}
}

// Each runs a test, with a check for leaks, on the named transports, or on all.
func Each(t *testing.T, test func(*testing.T, Bed), names ...string) {
	if len(names) == 0 {
		names = []string{"shm", "tcp", "rc_mlx5", "ud_mlx5"}
	}
	for _, name := range names {
		t.Run(name, func(t *testing.T) {
			testenv.CheckLeaks(t)
			test(t, Named(t, name))
		})
	}
}

// Context ends a test that hangs.
func Context(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), 60*time.Second)
	tb.Cleanup(cancel)
	return ctx
}

// Fill fills b with bytes that depend on the seed and their place, and returns it.
func Fill(b []byte, seed uint64) []byte {
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(seed >> 24)}).Read(b) // never fails
	return b
}

// Bytes is Fill for a new slice.
func Bytes(n int, seed uint64) []byte { return Fill(make([]byte, n), seed) }

// SameBytes fails the test, briefly, unless got is want.
func SameBytes(tb testing.TB, want, got []byte) {
	tb.Helper()
	if len(want) != len(got) {
		tb.Fatalf("got %d bytes, want %d", len(got), len(want))
	}
	if string(want) == string(got) {
		return
	}
	for i := range want {
		if want[i] != got[i] {
			tb.Fatalf("byte %d of %d is %#x, want %#x", i, len(want), got[i], want[i])
		}
	}
}

// Soak lengthens a test that runs for a time by the factor in GOUCT_SOAK.
func Soak(d time.Duration) time.Duration {
	factor, _ := strconv.Atoi(os.Getenv("GOUCT_SOAK"))
	return d * time.Duration(max(factor, 1))
}
