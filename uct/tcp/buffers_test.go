package tcp

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestPoolExceedsItsBoundOnlyWhileThatIsUsed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p bufferPool
		var held [16][]byte
		for i := range held {
			held[i] = make([]byte, maxPooled/4)
		}
		for range 10 {
			for _, b := range held {
				p.put(b)
			}
			time.Sleep(trimTime / 4)
			for i := range held {
				held[i] = p.get()
				require.Equal(t, maxPooled/4, cap(held[i]), "a busy stream would have to allocate")
			}
			time.Sleep(trimTime + trimTime/3)
		}
		for _, b := range held {
			p.put(b)
		}
		time.Sleep(3 * trimTime)
		synctest.Wait()
		require.Equal(t, maxPooled, p.bytes)
		require.Len(t, p.free, 4)
	})
}
