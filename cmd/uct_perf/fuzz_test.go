package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// A batch file means the same, or is refused the same, whatever ends its lines.
func FuzzBatchFile(f *testing.F) {
	f.Add("small -t am_lat -s 8 # the least\n\nlarge\t-t put_bw -D zcopy -s 4k,1MiB -n 1e3\n")
	f.Add("pieces -s 8:4 -w 1_000\n-t am_lat")
	path := f.TempDir() + "/tests"
	read := func(t *testing.T, text string) string {
		require.NoError(t, os.WriteFile(path, []byte("#\n"+text), 0o600))
		jobs, err := expand(job{}, []string{path})
		result := fmt.Sprint(err)
		for _, j := range jobs {
			result += fmt.Sprint(j.names, j.Sizes, j.Layout)
		}
		return result
	}
	f.Fuzz(func(t *testing.T, text string) {
		text = strings.ReplaceAll(text, "\r", "")
		require.Equal(t, read(t, text), read(t, strings.ReplaceAll(text, "\n", "\r\n")))
	})
}

// This only parses: nothing is run, and no server is dialed.
func FuzzCommandLine(f *testing.F) {
	f.Add("-l -t am_bw -x shm -s 1.5k -n 1e6 -c 0,1 --json")
	f.Add("--server --sweep 8:1M -p 80")
	f.Fuzz(func(t *testing.T, line string) {
		o, err := parseOptions(strings.Fields(line))
		if err != nil {
			return
		}
		for _, size := range append(o.Sizes, o.sweep...) {
			require.GreaterOrEqual(t, size, 0)
		}
	})
}
