package fabric_test

import (
	"bytes"
	"context"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucp/internal/testbed"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
)

// A relay is a Peer that passes signals to other Rails, and may damage one on the way.
type relay struct {
	to     **fabric.Rails
	memory *fabric.Memory
	// damage is what the signal with the number victim is XORed with, and may lengthen it.
	damage       []byte
	victim, told int
	cut          int
	refusals     chan error
	// giveUp ends the wait for a key, which a signal that has lost its meaning never brings.
	giveUp func()
}

func (r *relay) Memory(uint64) *fabric.Memory { return r.memory }

func (r *relay) Tell(message []byte) {
	if r.told == r.victim {
		message = slices.Concat(message, make([]byte, max(len(r.damage)-len(message), 0)))
		for i, b := range r.damage {
			message[i] ^= b
		}
		message = message[:max(len(message)-r.cut, 0)]
		defer time.AfterFunc(2*time.Millisecond, r.giveUp)
	}
	r.told++
	if err := (*r.to).Receive(message); err != nil {
		select {
		case r.refusals <- err:
		default:
		}
	}
}

// Whatever becomes of one of the signals that open a lane and fetch a key, the rails refuse
// it as a breach of the protocol or live with it, and then close with nothing left behind.
func FuzzSignals(f *testing.F) {
	for victim := range uint8(4) {
		f.Add(victim, uint8(0), []byte{})
		f.Add(victim, victim, []byte{victim + 1})
		f.Add(victim, uint8(0), append(make([]byte, 26+5*victim), 1))
	}
	bed := testbed.Model(f, mlx5sim.Config{})
	a, b := connectOn(f, bed)
	all := bytes.Repeat([]byte{0xa5}, 3*64)
	f.Fuzz(func(t *testing.T, victim, cut uint8, damage []byte) {
		memory := fabric.NewMemory(all[64:128], uct.RemoteAll)
		var initiator, target *fabric.Rails
		refusals := make(chan error, 1)
		relays := [2]*relay{{to: &target}, {to: &initiator}}
		for _, r := range relays {
			r.memory, r.victim, r.refusals = memory, -1, refusals
		}
		hit := relays[victim%2]
		hit.victim, hit.cut, hit.damage = int(victim/2%2), int(cut), damage
		initiator, target = a.Rails(relays[0], netip.Addr{}), b.Rails(relays[1], netip.Addr{})

		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		hit.giveUp = cancel
		_ = initiator.FetchKey(initiator.Remote(1), ctx) // any outcome will do
		initiator.Close(ucs.ErrClosed)
		target.Close(ucs.ErrClosed)
		require.NoError(t, memory.Close())
		select {
		case err := <-refusals:
			require.ErrorIs(t, err, ucs.ErrProtocol)
		default:
		}
		require.Equal(t, len(all), bytes.Count(all, []byte{0xa5}))
	})
}
