package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
)

func TestBadArgumentsAreExplained(t *testing.T) {
	t.Chdir(t.TempDir())
	require.NoError(t, os.WriteFile("taken", []byte("kept"), 0o600))
	for want, args := range map[string][]string{
		"--socket PATH is needed":   {},
		"neither ib nor roce":       {"--socket", "s", "--link", "wifi"},
		"MTU 1500 is not":           {"--socket", "s", "--mtu", "1500"},
		"unexpected argument":       {"--socket", "s", "extra"},
		"PATH is needed":            {"--socket", ""},
		"cannot be negative":        {"--socket", "s", "--delay", "-1"},
		"unknown flag":              {"--sock"},
		"remove it if no other":     {"--socket", "s", "--socket", "taken"},
		"no such file or directory": {"--socket", "s", "--log", "missing/log"},
	} {
		var stderr bytes.Buffer
		assert.NotZero(t, run(t.Context(), args, io.Discard, &stderr))
		assert.Contains(t, stderr.String(), want)
		assert.NoFileExists(t, "s")
	}
	assert.FileExists(t, "taken")
}

func TestHelpListsTheFlags(t *testing.T) {
	var stdout bytes.Buffer
	assert.Zero(t, run(t.Context(), []string{"--help"}, &stdout, io.Discard))
	assert.Contains(t, stdout.String(), "--no-devx")
}

func TestEndsWithItsMachineOrASignal(t *testing.T) {
	for name, end := range map[string]func(signal func()){
		"machine": func(func()) {
			conn, err := net.Dial("unix", "s")
			require.NoError(t, err)
			require.NoError(t, conn.Close())
		},
		"signal": func(signal func()) { signal() },
	} {
		t.Run(name, func(t *testing.T) {
			t.Chdir(t.TempDir())
			ctx, signal := context.WithCancel(t.Context())
			defer signal()
			r, w := io.Pipe()
			status := make(chan int)
			go func() { status <- run(ctx, []string{"--socket", "s", "--link", " RoCE"}, w, t.Output()) }()
			output := bufio.NewReader(r)
			line, err := output.ReadString('\n')
			require.NoError(t, err)
			require.Equal(t, "listening at s\n", line)
			end(signal)
			assert.NoError(t, json.NewDecoder(output).Decode(&mlx5sim.Stats{}))
			assert.Zero(t, <-status)
			assert.NoFileExists(t, "s")
		})
	}
}
