package ucp_test

import (
	"bytes"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/tcp"
)

func TestTheLibraryCannotInstallASignalHandler(t *testing.T) {
	imports, err := exec.Command("go", "list", "-deps", ".", "../uct/...", "../ibv/...", "../pmi").Output()
	require.NoError(t, err)
	require.Contains(t, strings.Fields(string(imports)), "syscall")
	require.NotContains(t, strings.Fields(string(imports)), "os/signal")
}

func TestAListenerWithoutConnectionsKeepsNoSpareBuffers(t *testing.T) {
	config := ucp.Config{Transports: []uct.Transport{tcp.Transport{}}, Workers: 1}
	listener, dialer := listen(t, config), &ucp.Dialer{Config: config}
	exchange := func(messages int) {
		client, server := connect(t, dialer, listener)
		sent, got := bytes.Repeat([]byte("spare"), 6000), make([]byte, 30_000)
		for range messages {
			require.NoError(t, client.Send(t.Context(), 1, sent))
		}
		require.NoError(t, client.CloseWrite())
		_, err := server.Read(got)
		require.Equal(t, io.EOF, err) // so all the messages are waiting
		require.NoError(t, server.Close())
		_ = client.Close() // the server did not receive them
	}
	exchange(1)
	before := testenv.HeapInUse()
	exchange(25)
	require.Less(t, testenv.HeapInUse()-before, 100<<10)
}

func TestLocalUseUnderALowMemlockLimitPrintsNothing(t *testing.T) {
	const variable = "UCP_TEST_LOW_MEMLOCK"
	if os.Getenv(variable) == "" {
		cmd := exec.Command("/proc/self/exe", "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), variable+"=1", "GORACE=atexit_sleep_ms=0")
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", output)
		require.Equal(t, "PASS", strings.Split(string(output), "\n")[0], "%s", output)
		return
	}
	require.NoError(t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: 64 << 10, Max: 64 << 10}))
	client, server := pair(t, ucp.Config{})
	require.Equal(t, "shm", client.Path().Transport)
	_, err := client.Write([]byte("quiet"))
	require.NoError(t, err)
	require.NoError(t, client.CloseWrite())
	got, err := io.ReadAll(server)
	require.NoError(t, err)
	require.Equal(t, "quiet", string(got))
}
