//go:build guest

package core_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/uct/mlx5"
)

func TestOffloadThroughTheKernel(t *testing.T) {
	model := guest.Model{Check: func(t *testing.T, stats mlx5sim.Stats) {
		assert.Greater(t, stats.TagMatches, uint64(50))
		assert.NotZero(t, stats.TagRendezvous)
		assert.NotZero(t, stats.TagUnexpected)
	}}
	guest.Machine{}.WithModels(model).Run(t, func(t *testing.T) {
		bed := testbed.Bed{Transport: mlx5.Transport{TagOffload: true}}
		runMixed(t, bed, core.Config{})
		p := newPair(t, bed, core.Config{})
		src, dst := testbed.Fill(p.buffer(p.wa, 64<<10, true), 1), p.buffer(p.wb, 64<<10, true)
		for range 10 {
			clear(dst)
			got := p.recv(1, exact, dst)
			p.roundTrip()
			p.succeed(p.send(1, src), got)
			testbed.SameBytes(t, src, dst)
		}
	})
}
