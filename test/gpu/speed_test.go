//go:build linux && gpu

package gpu

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
)

var speed = flag.Bool("speed", false, "run TestPrintSpeed")

// scattered returns 4,096 blocks in random places on both sides. Size 0 is from 16 to 128 KiB.
func scattered(size int) (blocks []block) {
	const count, pitch = 4096, 256 << 10
	random := rand.New(rand.NewPCG(5, 6))
	local, remote := random.Perm(count), random.Perm(count)
	for i := range count {
		n := size
		if n == 0 {
			n = (16 + random.IntN(113)) << 10
		}
		blocks = append(blocks, block{local[i] * pitch, remote[i] * pitch, n})
	}
	return blocks
}

// driverCopies queues one copy for each block on a stream, and waits once.
func driverCopies(to, from uintptr, blocks []block) (took time.Duration) {
	withDriver(func() {
		var stream uintptr
		driver("cuStreamCreate", uintptr(unsafe.Pointer(&stream)), 1)
		defer driver("cuStreamDestroy_v2", stream)
		memcpy, synchronize := symbol("cuMemcpyDtoDAsync_v2"), symbol("cuStreamSynchronize")
		for range 2 { // the first warms the stream up
			var failed uintptr
			start := time.Now()
			for _, b := range blocks {
				result, _, _ := purego.SyscallN(memcpy, to+uintptr(b.local), from+uintptr(b.remote), uintptr(b.n), stream)
				failed |= result
			}
			result, _, _ := purego.SyscallN(synchronize, stream)
			took = time.Since(start)
			if uint32(failed|result) != 0 {
				panic("a copy failed")
			}
		}
	})
	return took
}

// TestPrintSpeed is a benchmark: it judges no timing. It is a test because it needs a peer.
// Each figure is the median of 9 pairs of runs, or of at least 3 slow ones. The ratio is to
// the driver, copying the same blocks within one process and one GPU.
func TestPrintSpeed(t *testing.T) {
	program := ownerProgram(t)
	if !*speed {
		t.Skip("run it with -speed")
	}
	const size = 1 << 30
	works := []struct {
		name   string
		blocks []block
	}{
		{"4096 x 16 KiB", scattered(16 << 10)}, {"4096 x 16-128 KiB", scattered(0)}, {"4096 x 128 KiB", scattered(128 << 10)},
		{"1 x 1 GiB", []block{{0, 0, size}}}, {"1 x 4 KiB", []block{{0, 0, 4096}}},
	}
	for _, transport := range betweenProcesses {
		t.Run(transport, func(t *testing.T) {
			r := newRig(t, program, transport)
			a, b := r.local(gpu, size, 1), r.local(gpu, size, 1)
			for _, pair := range [][2]kind{{gpu, gpu}, {gpu, adopted}, {gpu, host}, {host, gpu}, {host, host}} {
				local, remote := r.local(pair[0], size, 1), r.remote(pair[1], size, 2)
				for _, work := range works {
					var spans []ucp.Span
					var bytes float64
					for _, b := range work.blocks {
						spans, bytes = append(spans, local.span(b.local, b.remote, b.n)), bytes+float64(b.n)
					}
					line := fmt.Sprintf("%-4s %-4s with %-8s %-18s", transport, pair[0], pair[1], work.name)
					for _, direction := range []ucp.Direction{ucp.Get, ucp.Put} {
						transfer := must(r.conn.NewTransfer(ucp.TransferConfig{Direction: direction, Spans: spans, Remote: remote.Remote}))
						var times, ratios []float64
						for total := 0.0; len(times) < 9 && (len(times) < 3 || total < 0.3); total += times[len(times)-1] {
							theirs := driverCopies(a.buffer.Pointer(), b.buffer.Pointer(), work.blocks).Seconds()
							start := time.Now()
							require.NoError(t, transfer.Start())
							require.NoError(t, transfer.Wait(r.ctx))
							ours := time.Since(start).Seconds()
							times, ratios = append(times, ours), append(ratios, theirs/ours)
						}
						line += fmt.Sprintf(" | %s %9.0f us %7.1f GB/s %6.2fx", [...]string{"get", "put"}[direction],
							median(times)*1e6, bytes/median(times)/1e9, median(ratios))
					}
					fmt.Println(line)
				}
			}
		})
	}
}

func median(values []float64) float64 {
	slices.Sort(values)
	return values[len(values)/2]
}
