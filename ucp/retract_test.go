package ucp_test

import (
	"context"
	"io"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
)

// A stalled adapter's send queue fills, and what does not fit it is still in the process.
func TestACallThatGivesUpLeavesNothingInTheProcess(t *testing.T) {
	bed := testbed.Model(t, mlx5sim.Config{})
	client, server := pair(t, on(bed, ucp.Config{}))
	want := testbed.Bytes(1<<20-1, 1)
	bed.Adapter.SetFaults(mlx5sim.Faults{Stall: true})
	written := 0
	for n := -1; n != 0; written += n {
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(2*time.Millisecond)))
		var err error
		n, err = client.Write(want[written:][:1000])
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.Less(t, written, 130_000, "more than a send queue holds was counted as written")
	}
	brief, cancel := context.WithTimeout(t.Context(), 5*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, client.Send(brief, 1, []byte("withdrawn")), context.DeadlineExceeded)

	bed.Adapter.SetFaults(mlx5sim.Faults{})
	ctx := testbed.Context(t)
	require.NoError(t, client.Send(ctx, 1, []byte("sent")))
	require.NoError(t, client.Shutdown(ctx))
	got, err := io.ReadAll(server)
	require.NoError(t, err)
	testbed.SameBytes(t, want[:written], got)
	_, message, err := server.RecvNew(ctx, 1, ucp.ExactTag, 100)
	require.NoError(t, err)
	require.Equal(t, "sent", string(message))
}
