//go:build !nocuda

package cuda

import (
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
)

// Goroutines that outnumber the processors change threads between C calls.
func TestTheLoadersReasonSurvivesABusyScheduler(t *testing.T) {
	const missing = "libgouct-has-no-such-library.so"
	var loaders sync.WaitGroup
	for range 4 * runtime.GOMAXPROCS(0) {
		loaders.Go(func() {
			for range 1000 {
				if !assert.ErrorContains(t, loadLibrary(missing), missing) {
					return
				}
			}
		})
	}
	loaders.Wait()
}
