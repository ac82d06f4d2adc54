package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/launchtest"
	"github.com/gouct/gouct/ucp"
)

const (
	// faultVariable makes the test binary a rank, and says what badRank does wrong.
	faultVariable = "GOUCT_TEST_MESH_FAULT"
	badRank       = "5"
	ranks         = 16
)

func TestMain(m *testing.M) {
	switch fault := os.Getenv(faultVariable); {
	case fault == "":
		os.Exit(m.Run())
	case fault == "none" || os.Getenv("PMI_RANK") != badRank:
		main()
	default:
		misbehave(context.Background(), fault)
	}
}

func misbehave(ctx context.Context, fault string) {
	job, err := ucp.Join(ctx)
	if err != nil {
		panic(err)
	}
	switch fault {
	case "wrong bytes":
		_ = job.Conn(0).Send(ctx, 0, []byte("12345678"))
		_ = job.Conn(0).Wait(ctx)
		_ = job.Close()
		return
	case "killed while exchanging":
		for _, peer := range peers(job) {
			_ = job.Conn(peer).Send(ctx, 0, message(job.Rank(), peer, 0))
		}
	case "killed before the barrier":
		_ = exchange(ctx, job)
	}
	_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
}

func job(fault string, flags ...string) launchtest.Job {
	return launchtest.Job{Ranks: ranks, Command: []string{os.Args[0]}, Env: []string{faultVariable + "=" + fault}, Flags: flags}
}

func requireAllChecked(t *testing.T, transports, out string, err error) {
	require.NoError(t, err, out)
	for rank := range ranks {
		require.Contains(t, out, fmt.Sprintf("rank %d checked %d peers over %s\n", rank, ranks-1, transports))
	}
}

func TestAlone(t *testing.T) { require.NoError(t, run(t.Context())) }

func TestOnOneHost(t *testing.T) {
	out, err := job("none").Mpiexec(t)
	requireAllChecked(t, "[shm]", out, err)
}

func TestOverNetworkNamespaces(t *testing.T) {
	spread := job("none")
	spread.Hosts = 4
	out, err := spread.Mpiexec(t)
	requireAllChecked(t, "[shm tcp]", out, err)
}

func TestUnderSrun(t *testing.T) {
	out, err := job("none", "--mpi=pmi2").Srun(t)
	requireAllChecked(t, "[shm]", out, err)
}

// spared is job, with mpiexec kept from killing the survivors, which would hide a
// hang. Even with the flag it does so if its own child dies of a signal, and it
// sends the others SIGUSR1.
func spared(fault string) launchtest.Job {
	j := job(fault, "-disable-auto-cleanup")
	j.Command = []string{"bash", "-c", `trap "" USR1; "$0"; exit $?`, os.Args[0]}
	return j
}

func requireSurvivorsFailed(t *testing.T, out string, err error) {
	require.Error(t, err, out)
	require.Equal(t, ranks-1, strings.Count(out, "mesh: rank "), out)
	require.NotContains(t, out, "checked")
}

func TestKilledRankFailsAllOthers(t *testing.T) {
	for _, fault := range []string{"killed at once", "killed while exchanging", "killed before the barrier"} {
		t.Run(fault, func(t *testing.T) {
			doomed := spared(fault)
			doomed.Hosts = 2
			out, err := doomed.Mpiexec(t)
			requireSurvivorsFailed(t, out, err)
		})
	}
	t.Run("srun", func(t *testing.T) {
		out, err := job("killed while exchanging", "--mpi=pmi2").Srun(t)
		requireSurvivorsFailed(t, out, err)
	})
}

func TestWrongBytesFailTheJob(t *testing.T) {
	out, err := spared("wrong bytes").Mpiexec(t)
	require.Error(t, err, out)
	require.Contains(t, out, "mesh: rank 0: with rank "+badRank+": message 0 has wrong bytes")
}
