package core_test

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/ucp/internal/testbed"
)

// BenchmarkMatch times both ends of an 8-byte message over shm, on one core, among
// many posted receives that are matched in order, from ten busy tags, or at random.
func BenchmarkMatch(b *testing.B) {
	for _, pattern := range []string{"in-order", "busy", "random"} {
		for _, posted := range []uint64{10, 100_000} {
			b.Run(fmt.Sprintf("%s/posted=%d", pattern, posted), func(b *testing.B) {
				p, buf := newPair(b, testbed.Named(b, "shm"), core.Config{}), make([]byte, 8)
				receives, tags := make([]core.Request, posted), make([]uint32, 200_000)
				for tag := range posted {
					require.NoError(b, p.wb.Recv(tag, exact, buf, &receives[tag]))
				}
				for i := range uint64(len(tags)) {
					tags[i] = uint32(map[string]uint64{"in-order": i % posted, "busy": i % 10 * (posted / 10), "random": rand.Uint64N(posted)}[pattern])
				}
				b.ReportAllocs()
				for i := 0; b.Loop(); i++ {
					tag := uint64(tags[i%200_000])
					for p.a.TrySend(tag, buf) != nil {
						p.progress()
					}
					for p.wb.Progress(); receives[tag].Pending(); {
						p.progress()
					}
					if err := p.wb.Recv(tag, exact, buf, &receives[tag]); err != nil {
						b.Fatal(err)
					}
				}
			})
		}
	}
}
