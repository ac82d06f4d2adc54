package ucs

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestAheadAcrossTheWrap(t *testing.T) {
	assert.Equal(t, 5, Ahead[uint16](2, math.MaxUint16-2))
	assert.Equal(t, -5, Ahead[uint16](math.MaxUint16-2, 2))
	assert.Equal(t, 1, Ahead[uint32](0, math.MaxUint32))
	assert.Equal(t, math.MaxInt32, Ahead[uint32](math.MaxInt32, 0))
	assert.Equal(t, math.MinInt32, Ahead[uint32](1<<31, 0))
	assert.Zero(t, Ahead[uint32](7, 7))
}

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
			require.True(t, due[a] >= now+d && due[a] < now+d+WheelTick)
		}
		_, set := due[a]
		require.Equal(t, set, a.IsSet())
	}
}
