package deadline

import (
	"context"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCancelEndsOneReadOnly(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer func() { _, _ = r.Close(), w.Close() }()
	ctx, cancel := context.WithCancel(t.Context())
	restore := OnCancel(ctx, r.SetReadDeadline)
	go cancel()
	b := make([]byte, 1)
	_, err = r.Read(b)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	restore()

	_, err = w.WriteString("x")
	require.NoError(t, err)
	_, err = r.Read(b)
	require.NoError(t, err)
	require.Equal(t, "x", string(b))
}
