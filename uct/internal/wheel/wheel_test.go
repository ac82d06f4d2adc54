package wheel

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestWheelRingsExactlyWhatIsDue(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	var w Wheel
	var now time.Duration
	due := map[*Alarm]time.Duration{}
	alarms := make([]Alarm, 200)
	for i := range alarms {
		a := &alarms[i]
		a.Ring = func() {
			require.Contains(t, due, a)
			require.LessOrEqual(t, due[a], now)
			delete(due, a)
		}
	}
	spans := []time.Duration{time.Millisecond, 100 * time.Millisecond, 30 * time.Second}
	for range 20000 {
		a, span := &alarms[rng.IntN(len(alarms))], spans[rng.IntN(len(spans))]
		d := time.Duration(rng.Int64N(int64(span)))
		switch rng.IntN(8) {
		case 0:
			w.Stop(a)
			delete(due, a)
		case 1:
			now += d / 4
			for w.Expire(now, 3) == 3 {
			}
			next, ok := w.Next()
			require.Equal(t, len(due) > 0, ok)
			for _, at := range due {
				if next <= now || at < next {
					t.Fatalf("at %v the wheel asks for %v, with an alarm due at %v", now, next, at)
				}
			}
		default:
			due[a] = w.Set(a, now+d)
			require.True(t, due[a] >= now+d && due[a] < now+d+Tick)
		}
		_, set := due[a]
		require.Equal(t, set, a.IsSet())
	}
}
