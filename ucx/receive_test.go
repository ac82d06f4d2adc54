package ucx

import (
	"context"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
)

func TestAGraceThatIsNotNeededLeavesNoTimer(t *testing.T) {
	const receives = 20_000
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	before := testenv.HeapInUse()
	for range receives {
		patient, release := outlast(ended, time.Hour)
		runtime.Gosched() // for the timer to start
		require.NoError(t, patient.Err())
		release()
	}
	require.Eventually(t, func() bool { return testenv.HeapInUse()-before < 50*receives }, 5*time.Second, 10*time.Millisecond)
}
