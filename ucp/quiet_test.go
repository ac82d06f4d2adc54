package ucp_test

import (
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
)

// heapWithoutTheModel returns the live bytes that no function of the model has allocated.
func heapWithoutTheModel() (bytes int64) {
	runtime.GC()
	runtime.GC() // the profile lags by a cycle
	n, _ := runtime.MemProfile(nil, false)
	records := make([]runtime.MemProfileRecord, 2*n)
	n, _ = runtime.MemProfile(records, false)
	for _, r := range records[:n] {
		if !slices.ContainsFunc(r.Stack(), func(pc uintptr) bool { return strings.Contains(runtime.FuncForPC(pc-1).Name(), "/mlx5sim.") }) {
			bytes += r.InUseBytes()
		}
	}
	return bytes
}

// It reports the memory of each end, but for its send queue. Run it with -benchtime 1000x.
func BenchmarkQuietRDMAConnection(b *testing.B) {
	defer func(usual int) { runtime.MemProfileRate = usual }(runtime.MemProfileRate)
	runtime.MemProfileRate = 1
	config := on(testbed.Named(b, "rc_mlx5"), ucp.Config{Workers: 1})
	d, l := &ucp.Dialer{Config: config}, listen(b, config)
	connect(b, d, l) // which opens the queues that all share
	heap, stack := heapWithoutTheModel(), stackInUse()
	var conns []*ucp.Conn
	for range b.N {
		client := must(d.Dial(b.Context(), l.Addr().String()))
		server := must(l.AcceptConn(b.Context()))
		conns = append(conns, client, server)
		require.NoError(b, client.Send(b.Context(), 1, []byte("hello")))
		must(server.Recv(b.Context(), 1, ucp.ExactTag, make([]byte, 5)))
	}
	time.Sleep(200 * time.Millisecond) // until each has a goroutine that listens to it
	b.ReportMetric(float64(heapWithoutTheModel()-heap)/float64(len(conns)), "heap-B/end")
	b.ReportMetric(float64(stackInUse()-stack)/float64(len(conns)), "stack-B/end")
	for _, c := range conns {
		require.NoError(b, c.Close())
	}
}
