package ucp_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/test/launchtest"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
)

// jobRanks is no power of two, so that the barrier's rounds wrap unevenly.
const jobRanks = 5

// asJob runs body on each rank of a job, which is this same test run again under
// mpiexec. The ranks share dir.
func asJob(t *testing.T, body func(rank int, dir string)) {
	const dirVariable = "GOUCT_TEST_JOB_DIR"
	if dir := os.Getenv(dirVariable); dir != "" {
		rank, err := strconv.Atoi(os.Getenv("PMI_RANK"))
		require.NoError(t, err)
		body(rank, dir)
		return
	}
	out, err := launchtest.Job{
		Ranks:   jobRanks,
		Command: []string{os.Args[0], "-test.run=^" + t.Name() + "$"},
		Env:     []string{dirVariable + "=" + t.TempDir()},
	}.Mpiexec(t)
	require.NoError(t, err, out)
	require.Equal(t, jobRanks, strings.Count(out, "PASS"), out)
}

func TestNoRankLeavesABarrierEarly(t *testing.T) {
	asJob(t, func(rank int, dir string) {
		job, err := ucp.Join(t.Context())
		require.NoError(t, err)
		require.Equal(t, [2]int{rank, jobRanks}, [2]int{job.Rank(), job.Size()})
		for round := range 4 * jobRanks {
			if round%jobRanks == rank {
				time.Sleep(5 * time.Millisecond)
			}
			require.NoError(t, os.WriteFile(filepath.Join(dir, fmt.Sprint(round, "-", rank)), nil, 0o600))
			require.NoError(t, job.Barrier(t.Context()))
			arrived, err := filepath.Glob(filepath.Join(dir, fmt.Sprint(round, "-*")))
			require.NoError(t, err)
			require.Len(t, arrived, jobRanks)
		}
		require.Empty(t, job.Conn((rank+1)%jobRanks).Path().Transport, "barriers use none of the user's connections")
		require.NoError(t, job.Close())
	})
}

func TestRankThatCannotJoinFailsTheOthers(t *testing.T) {
	asJob(t, func(rank int, _ string) {
		if rank == 0 {
			_, err := ucp.JobConfig{Host: "192.0.2.1"}.Join(t.Context()) // not an address of this host
			require.ErrorContains(t, err, "join as rank 0")
			return
		}
		job, err := ucp.Join(t.Context())
		require.NoError(t, err)
		require.ErrorContains(t, job.Conn(0).Send(t.Context(), 0, nil), "could not join")
		require.Error(t, job.Barrier(t.Context()))
		require.ErrorIs(t, job.Barrier(t.Context()), ucs.ErrCanceled)
		_ = job.Close()
	})
}

func TestJobOfOneLeavesNothingBehind(t *testing.T) {
	testenv.CheckLeaks(t)
	job, err := ucp.Join(t.Context())
	require.NoError(t, err)
	require.Contains(t, job.Address(), "@127.0.0.1:")
	require.NoError(t, errors.Join(job.Barrier(t.Context()), job.Close(), job.Close()))
}

func ExampleJoin() {
	ctx := context.Background()
	job, err := ucp.Join(ctx)
	if err != nil {
		panic(err)
	}
	defer func() { _ = job.Close() }()

	if job.Rank() > 0 {
		err = job.Conn(0).Send(ctx, 1, []byte("hello"))
	}
	for rank := 1; job.Rank() == 0 && rank < job.Size() && err == nil; rank++ {
		_, err = job.Conn(rank).Recv(ctx, 1, ucp.ExactTag, make([]byte, 5))
	}
	fmt.Println("rank", job.Rank(), "of", job.Size(), errors.Join(err, job.Barrier(ctx)))
	// Output: rank 0 of 1 <nil>
}

func TestABarrierAfterCloseFails(t *testing.T) {
	job, err := ucp.Join(t.Context())
	require.NoError(t, err)
	require.NoError(t, errors.Join(job.Barrier(t.Context()), job.Close()))
	require.ErrorIs(t, job.Barrier(t.Context()), ucp.ErrClosed)
	require.Equal(t, "rank 7", job.Conn(7).RemoteAddr().String())
}
