package report

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/cmd/uct_perf/internal/bench"
)

func result(t *testing.T) bench.Result {
	p := bench.Defaults()
	var err error
	p.Test, err = bench.FindTest("am_lat")
	require.NoError(t, err)
	return bench.Result{
		Params: p, Final: true, Iterations: 100000, Percentile: 5e-9, P50: 1e-6, P99: 2e-6, P999: 3e-6,
		Recent:  bench.Rates{Latency: 6e-9, BytesPerSecond: 1213.96 * (1 << 20), MessagesPerSecond: 159116237},
		Overall: bench.Rates{Latency: 7e-9, BytesPerSecond: 1 << 30, MessagesPerSecond: 134217728},
	}
}

func TestTableIsThatOfUCX(t *testing.T) {
	var out strings.Builder
	require.NoError(t, NewTable(&out, Options{}).Write([]string{"a", "s8"}, result(t)))
	require.Equal(t, `+--------------+--------------+------------------------------+---------------------+-----------------------+
|              |              |        latency (usec)        |   bandwidth (MB/s)  |  message rate (msg/s) |
+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+
|    Stage     | # iterations | 50.0%ile | average | overall |  average |  overall |  average  |  overall  |
+--------------+--------------+----------+---------+---------+----------+----------+-----------+-----------+
+a/s8----------+--------------+----------+---------+---------+----------+----------+-----------+-----------+
Final:                100000      0.005     0.006     0.007     1213.96    1024.00   159116237   134217728
`, out.String())
}

func TestThousandsAreSeparatedOnRequest(t *testing.T) {
	var out strings.Builder
	require.NoError(t, NewTable(&out, Options{Thousands: true}).Write(nil, result(t)))
	require.Contains(t, out.String(), " 100,000 ")
	require.Contains(t, out.String(), " 159,116,237 134,217,728\n")
}

func TestCSVIsThatOfUCX(t *testing.T) {
	var out strings.Builder
	require.NoError(t, NewCSV(&out, Options{}).Write(nil, result(t)))
	require.Equal(t, `iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr
100000,0.005,0.006,0.007,1213.96,1024.00,159116237,134217728
`, out.String())
}

func TestEveryFormatMarksAModel(t *testing.T) {
	for _, model := range []bool{false, true} {
		var out strings.Builder
		r := result(t)
		r.Model = model
		for _, w := range []Writer{
			NewTable(&out, Options{}), NewTable(&out, Options{FinalOnly: true}), NewTable(&out, Options{Sweep: true}),
			NewCSV(&out, Options{SomeModel: true}), NewCSV(&out, Options{SomeModel: true, Sweep: true}), NewJSON(&out),
		} {
			out.Reset()
			require.NoError(t, w.Write(nil, r))
			lines := strings.Split(strings.TrimSpace(out.String()), "\n")
			require.Equal(t, model, strings.Contains(lines[len(lines)-1], "model"), out.String())
		}
	}
}
