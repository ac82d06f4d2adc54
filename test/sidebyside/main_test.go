package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/internal/bench"
)

const beCommand = "SIDEBYSIDE_TEST_BE_COMMAND"

func TestMain(m *testing.M) {
	if os.Getenv(beCommand) != "" {
		main()
	}
	os.Exit(m.Run())
}

// uct_perf takes ucx_perftest's command lines, so it stands in for that here.
func TestRowsAndSweepsRunInTheirOwnNamespace(t *testing.T) {
	testenv.NeedRoot(t)
	testenv.NeedProgram(t, "ip")
	if runtime.NumCPU() < 2 {
		testenv.Missing(t, "two CPUs")
	}
	prefix := t.TempDir()
	perf, err := buildPerf(filepath.Join(prefix, "bin"))
	require.NoError(t, err)
	require.NoError(t, os.Symlink(perf, filepath.Join(prefix, "bin", "ucx_perftest")))

	run := func(args ...string) string {
		cmd := exec.Command(os.Args[0], append(args, "-ucx", prefix, "-perf", perf, "-pairs", "1", "-out", prefix)...)
		cmd.Env = append(os.Environ(), beCommand+"=1")
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, string(out))
		return string(out)
	}
	out := run("-rows", "shm/fadd")
	require.Regexp(t, `\| shm/fadd/8 +\| short +\| (near|far|both) +\| +[\d.]+ \| +[\d.]+ \| +[\d.]+x `, out)
	table, err := os.ReadFile(filepath.Join(prefix, "table.md"))
	require.NoError(t, err)
	require.Equal(t, bench.WithoutTargets(out), string(table))

	out = run("-survey", "-rows", "^(ucx/shm|rc/dc_mlx5)/(uct/fadd|ucp/fetch-add)$", "-sample", "2ms")
	require.Regexp(t, `\| ucx/shm/uct/fadd/4 +\| short +\| (near|far|both) +\| +[\d.]+ \| +[\d.]+ \|`, out)
	require.Regexp(t, `\| shm/ucp/fetch-add \| (near|far|both) \| \**[\d.]+`, out)
	require.Regexp(t, `\| Against RC, on the model \|.*\n.*\n\| dc_mlx5/uct/fadd \| (near|far|both) \| \**[\d.]+`, out)
}
