package cycles

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestCounterRunsWhileAsleep(t *testing.T) {
	before := Now()
	time.Sleep(5 * time.Millisecond)
	after := Now()
	require.Greater(t, after, before+5000, "no machine's counter is slower than 1 MHz")
}

func BenchmarkNow(b *testing.B) {
	for b.Loop() {
		Now()
	}
}
