package ucp_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucp/internal/testbed"
)

// A mapped file that has been truncated faults as this memory does.
func TestACallWhoseBufferFaultsFails(t *testing.T) {
	barred, err := unix.Mmap(-1, 0, 100_000, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	require.NoError(t, err)
	defer func() { require.NoError(t, unix.Munmap(barred)) }()
	for _, transport := range []string{"shm", "tcp"} {
		for _, size := range []int{10, 10_000, len(barred)} {
			t.Run(fmt.Sprint(transport, "/", size), func(t *testing.T) {
				ctx, bad, good := testbed.Context(t), barred[:size], make([]byte, size)
				connect := func() (*ucp.Conn, *ucp.Conn) { return pair(t, on(testbed.Named(t, transport), ucp.Config{})) }

				client, _ := connect()
				require.Error(t, client.Send(ctx, 1, bad))
				client, _ = connect()
				n, err := client.Write(bad)
				require.Error(t, err)
				require.Zero(t, n)

				client, server := connect()
				require.NoError(t, client.Send(ctx, 1, good))
				_, err = server.Recv(ctx, 1, ucp.ExactTag, bad)
				require.Error(t, err)
				client, server = connect()
				_, err = client.Write(good)
				require.NoError(t, err)
				_, err = server.Read(bad)
				require.Error(t, err)
			})
		}
	}
}
