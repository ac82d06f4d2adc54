package main

import (
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/launchtest"
)

func launch(t *testing.T, job launchtest.Job, line string) (string, error) {
	self, err := os.Executable()
	require.NoError(t, err)
	job.Command, job.Env = append([]string{self}, strings.Fields(line)...), commandEnv
	return job.Mpiexec(t)
}

func TestUnderMpiexec(t *testing.T) {
	for name, job := range map[string]launchtest.Job{
		"one host":   {Ranks: 2},
		"two hosts":  {Ranks: 2, Hosts: 2},
		"link-local": {Ranks: 2, Hosts: 2, LinkLocal: true},
	} {
		t.Run(name, func(t *testing.T) {
			out, err := launch(t, job, "-t am_bw -x tcp -s 500 -n 200 -w 0 --verify --json")
			require.NoError(t, err, out)
			requireVerified(t, out, 1, 200, false)
		})
	}
}

func TestJobThatCannotRunEndsAndSaysWhy(t *testing.T) {
	out, err := launch(t, launchtest.Job{Ranks: 3}, "-t am_bw -x tcp")
	require.Error(t, err)
	require.Contains(t, out, "this job has 3")

	out, err = launch(t, launchtest.Job{Ranks: 2}, "-t am_bw -x nope")
	require.Error(t, err)
	require.Contains(t, out, `there is no transport "nope"`)
}
