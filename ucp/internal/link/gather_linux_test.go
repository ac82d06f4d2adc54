package link_test

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp/internal/link"
	"github.com/gouct/gouct/ucp/internal/testbed"
)

// The test writes far more than there is room for, so the kernel takes some calls only in part.
func TestGatheredWritesArriveWholeAndInOrder(t *testing.T) {
	near, far := testenv.TCPPair(t)
	defer func() { require.NoError(t, far.Close()) }()
	require.NoError(t, near.(*net.TCPConn).SetWriteBuffer(64<<10))
	socket := link.Over(near)
	defer func() { require.NoError(t, socket.Close(true)) }()

	want := testbed.Bytes(8<<20, 1)
	var head [24]byte
	for i, rest := 0, want; len(rest) > 0; i++ {
		write := socket.(link.Gatherer).Gather
		if i%200 == 199 {
			write = socket.Write
		}
		n := copy(head[:], rest)
		body := rest[n:min(len(rest), n+i%7*i)]
		require.NoError(t, write(head[:n], body))
		rest = rest[n+len(body):]
	}
	require.NotZero(t, socket.Undelivered())

	got, read := make([]byte, len(want)), make(chan error, 1)
	go func() {
		_, err := io.ReadFull(far, got)
		read <- err
	}()
	require.Eventually(t, func() bool {
		pending, err := socket.Pending()
		return pending == 0 || err != nil
	}, time.Minute, time.Millisecond)
	require.NoError(t, far.SetReadDeadline(time.Now().Add(time.Minute)))
	require.NoError(t, <-read)
	testbed.SameBytes(t, want, got)
}
