package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/internal/bench"
)

const beCommand = "REALPROGRAMS_TEST_BE_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(beCommand) != "" || os.Getenv(jobVariable) != "" {
		main()
	}
	os.Exit(m.Run())
}

func needMachine(t *testing.T) {
	testenv.NeedRoot(t)
	if runtime.NumCPU() < 2 {
		testenv.Missing(t, "two CPUs")
	}
}

func command(t *testing.T, args ...string) string {
	needMachine(t)
	cmd := exec.Command(os.Args[0], args...)
	cmd.Env = append(os.Environ(), beCommand+"=1", "PATH=") // it needs no other program
	out, err := cmd.CombinedOutput()
	require.NoError(t, err, string(out))
	return string(out)
}

func TestEveryRowRunsWithTheRightBytes(t *testing.T) {
	out := command(t, "-pairs", "1", "-time", "5ms", "-bulk", "4194304", "-verify", "-transports", "all")
	for name := range strings.FieldsSeq(command(t, "-list", "-transports", "all")) {
		require.Regexp(t, `\| `+name+` +\| (near|far|both) +\| +[\d.]+`, out)
	}
}

func TestBothProcessesAreProfiled(t *testing.T) {
	dir := t.TempDir()
	command(t, "-quick", "-time", "5ms", "-isolate=false", "-transports", "TCP", "-rows", "echo/100B/1$", "-cpuprofile", dir)
	profiles, err := filepath.Glob(filepath.Join(dir, "tcp-echo-100B-1.gouct.*.pprof"))
	require.NoError(t, err)
	require.Len(t, profiles, 2)
	for _, name := range profiles {
		info, err := os.Stat(name)
		require.NoError(t, err)
		require.NotZero(t, info.Size())
	}
}

func TestDelayLineDelaysBothWays(t *testing.T) {
	needMachine(t)
	const roundTrip = 20 * time.Millisecond
	s, err := options{isolate: true, cpus: []int{0, 1}}.runOnce(row{roundTrip: roundTrip},
		job{Contender: "tcp", Row: "echo/100B/1", Socket: true, Time: 50 * time.Millisecond})
	require.NoError(t, err)
	require.GreaterOrEqual(t, s.client.P99, roundTrip)
}

func TestChangedBytesEndARun(t *testing.T) {
	var stale []byte
	replayFirst := func(request []byte) ([]byte, error) {
		if stale == nil {
			stale = append(stale, request...)
		}
		return stale, nil
	}
	l, request := new(load), payload(100)
	require.NoError(t, l.request(replayFirst, request, true))
	require.ErrorIs(t, l.request(replayFirst, request, true), errChanged)

	left := 3
	err := sink(setting{size: 100, verify: true}, func(buf []byte) (int, error) {
		left--
		if left > 0 {
			copy(buf, payload(100))
		}
		return len(buf), nil
	})
	require.ErrorIs(t, err, errChanged)
	require.Zero(t, left)
}

func TestP99IsWithinItsBucket(t *testing.T) {
	for _, unit := range []time.Duration{1, 7, time.Microsecond, time.Second} {
		h := new(histogram)
		for i := range time.Duration(1000) {
			h.add((i + 1) * unit)
		}
		require.GreaterOrEqual(t, h.p99(), 990*unit)
		require.LessOrEqual(t, h.p99(), 1023*unit)
	}
}

func TestSteadyRowsCompareCPUAndOthersSpeed(t *testing.T) {
	run := func(requests int, cpu time.Duration) sample {
		return sample{
			server: usage{Elapsed: 2 * time.Second, CPU: 2 * cpu},
			client: usage{Elapsed: time.Second, CPU: cpu, Requests: requests, P99: time.Millisecond, Allocations: 3000},
		}
	}
	c := comparison{contenders[0], row{name: "x", shm: 2}, bench.Near, []pair{{run(1000, time.Millisecond), run(3000, 6*time.Millisecond)}}}
	line := func() string { return strings.Join(strings.Fields(c.markdown()), " ") }
	require.Equal(t, "| shm/x | near | 1000, 3000 | 1000, 1000 | 2.00, 4.00 | 3.00, 1.00 | 3.00x | 3.00x to 3.00x | 2.00x | met |", line())
	c.row.rate = 1000
	require.Contains(t, line(), "| 0.50x | 0.50x to 0.50x | 2.00x | **missed** |")
	c.row.maxP99 = 2 * time.Millisecond
	require.Equal(t, "| shm/x | near | 3000 | 1000 | 4.00 | 1.00 | | | 2ms | met |", line())
}
