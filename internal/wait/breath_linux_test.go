package wait

import (
	"os"
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestABreathLetsAGoroutineRunWhoseDescriptorIsReady(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer func() { require.NoError(t, w.Close()) }()
	var got atomic.Int32
	go func() {
		defer r.Close() //nolint:errcheck // it is only read
		for b := []byte{0}; ; got.Store(int32(b[0])) {
			if _, err := r.Read(b); err != nil {
				return
			}
		}
	}()
	for want := range byte(100) {
		_, err := w.Write([]byte{want + 1})
		require.NoError(t, err)
		require.True(t, breathe())
		runtime.Gosched()
		runtime.Gosched() // since one may come straight back
		require.EqualValues(t, want+1, got.Load())
	}
}

func TestBreathingAllocatesNothingAndLeavesNothingOpen(t *testing.T) {
	require.Zero(t, testing.AllocsPerRun(1000, func() { breathe() }))
	require.Eventually(t, func() bool {
		beacon.Lock()
		defer beacon.Unlock()
		return beacon.file == nil
	}, time.Minute, time.Millisecond)
}
