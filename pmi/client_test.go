package pmi

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
)

func variables(settings ...string) environment {
	return func(name string) string {
		for _, s := range settings {
			if value, ok := strings.CutPrefix(s, name+"="); ok {
				return value
			}
		}
		return ""
	}
}

// scripted returns rank 0 of 2, whose launcher answers each request after the
// opening ones by calling answer, and hangs up if that returns nothing.
func scripted(tb testing.TB, answer func(request string) string) *Client {
	near, far := net.Pipe()
	opening := []string{"cmd=response_to_init rc=0\n", "cmd=maxes keylen_max=64 vallen_max=1024\r\n", "cmd=my_kvsname kvsname=k\n"}
	go func() {
		defer func() { _ = far.Close() }()
		for i, lines := 0, bufio.NewScanner(far); lines.Scan(); i++ {
			reply := "cmd=finalize_ack\n"
			if i < len(opening) {
				reply = opening[i]
			} else if lines.Text() != "cmd=finalize" {
				reply = answer(lines.Text())
			}
			if _, err := io.WriteString(far, reply); reply == "" || err != nil {
				return
			}
		}
	}()
	c, err := introduce(tb.Context(), near, variables("PMI_FD=9", "PMI_RANK= 0", "PMI_SIZE=2\r"))
	require.NoError(tb, err)
	tb.Cleanup(func() { _ = c.Close() })
	return c
}

func TestJobOfOne(t *testing.T) {
	ctx := t.Context()
	c, err := connect(ctx, variables("SLURM_STEP_NUM_TASKS=1"))
	require.NoError(t, err)
	require.Equal(t, [2]int{0, 1}, [2]int{c.Rank(), c.Size()})
	value := []byte("first")
	require.NoError(t, errors.Join(c.Put(ctx, "k", value), c.Barrier(ctx)))
	clear(value)
	require.ErrorIs(t, c.Put(ctx, "k", nil), ucs.ErrInvalid)
	require.ErrorIs(t, c.Put(ctx, "huge", make([]byte, MaxValue+1)), ucs.ErrInvalid)
	got, err := c.Get(ctx, 0, "k")
	require.NoError(t, err)
	require.Equal(t, "first", string(got))
	_, err = c.Get(ctx, 0, "huge")
	require.ErrorIs(t, err, ErrNotFound)
	_, err = c.Get(ctx, 1, "k")
	require.ErrorIs(t, err, ucs.ErrInvalid)
	require.NoError(t, errors.Join(c.Close(), c.Close()))
	require.ErrorIs(t, c.Barrier(ctx), ucs.ErrClosed)
}

func TestBadEnvironmentIsNamed(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	for setting, want := range map[string]string{
		"PMI_FD=three":                "not a number",
		fmt.Sprint("PMI_FD=", r.Fd()): "not a socket from the launcher",
		"PMI_SIZE=4":                  "dropped PMI_FD",
		"OMPI_COMM_WORLD_SIZE=2":      "MPICH",
	} {
		_, err := connect(t.Context(), variables(setting))
		require.ErrorContains(t, err, want)
	}
	require.NoError(t, errors.Join(r.Close(), w.Close()), "a descriptor that is not the launcher's stays open")
}

// The settings for prterun are those that Open MPI 5.0's gives its ranks.
func TestRanksOfOtherLaunchersDoNotRunAlone(t *testing.T) {
	for settings, launcher := range map[string]string{
		"PMIX_RANK=0 PMIX_NAMESPACE=prterun-vm-4@1 PRTE_LAUNCHED=1":                        "prterun",
		"PMIX_RANK=2 PMIX_NAMESPACE=prterun-vm-4@1 PRTE_LAUNCHED=1 SLURM_STEP_NUM_TASKS=1": "prterun",
		"PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0 SLURM_STEP_NUM_TASKS=2":                 "srun",
		"PMIX_RANK=0":                      "PMIx",
		"RANK=0 WORLD_SIZE=3":              "torchrun",
		"HOROVOD_SIZE=2":                   "horovodrun",
		"MV2_COMM_WORLD_SIZE=2":            "mpirun_rsh",
		"JSM_NAMESPACE_SIZE=2 PMIX_RANK=0": "jsrun",
		"FLUX_JOB_SIZE=2":                  "Flux",
		"PALS_RANKID=0":                    "Cray",
		"ALPS_APP_PE=1":                    "aprun",
	} {
		_, err := connect(t.Context(), variables(strings.Fields(settings)...))
		require.ErrorIs(t, err, errors.ErrUnsupported, settings)
		require.ErrorContains(t, err, launcher)
	}
}

func TestTheOnlyRankOfAnotherLauncherRunsAlone(t *testing.T) {
	for _, settings := range []string{
		"RANK=0 WORLD_SIZE=1",
		"WORLD_SIZE=4096", // with no RANK, it means something else
		"OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0 PRTE_LAUNCHED=1",
		"SLURM_STEP_NUM_TASKS=1 PMIX_RANK=0 PMIX_NAMESPACE=slurm.pmix.7.0",
	} {
		c, err := connect(t.Context(), variables(strings.Fields(settings)...))
		require.NoError(t, err, settings)
		require.Equal(t, 1, c.Size())
	}
}

func TestCanceledGetLeavesTheClientUsable(t *testing.T) {
	testenv.CheckLeaks(t)
	ctx, cancel := context.WithCancel(t.Context())
	returned := make(chan struct{})
	c := scripted(t, func(request string) string {
		if !strings.Contains(request, entryName(1, "slow")) {
			return "cmd=get_result rc=0 value=1:Yg\n"
		}
		cancel()
		<-returned
		return "cmd=get_result rc=0 value=1:YQ\n"
	})
	_, err := c.Get(ctx, 1, "slow")
	close(returned)
	require.ErrorIs(t, err, context.Canceled)
	got, err := c.Get(t.Context(), 1, "fast")
	require.NoError(t, err)
	require.Equal(t, "b", string(got))
	require.NoError(t, c.Close())
}

func TestBarrierEndsWithoutTheOtherRanks(t *testing.T) {
	testenv.CheckLeaks(t)
	for _, want := range []error{context.Canceled, ucs.ErrClosed, ucs.ErrPeerFailed} {
		ctx, cancel := context.WithCancel(t.Context())
		returned := make(chan struct{})
		var c *Client
		c = scripted(t, func(string) string {
			switch {
			case errors.Is(want, context.Canceled):
				cancel()
			case errors.Is(want, ucs.ErrClosed):
				_ = c.Close()
			default:
				return ""
			}
			<-returned
			return ""
		})
		require.ErrorIs(t, c.Barrier(ctx), want)
		close(returned)
		require.Error(t, c.Barrier(t.Context()))
		require.NoError(t, c.Close())
		cancel()
	}
}

func TestMalformedRepliesAreErrors(t *testing.T) {
	for _, reply := range []string{
		"\n", "cmd=barrier_out\n", "cmd=get_result rc=0\n", "cmd=get_result value=-1:\n", "cmd=get_result value=99999999999:AA\n",
		"cmd=get_result value=1:**\n", "cmd=get_result value=1:AAAA\n", strings.Repeat("x", 2*maxMessage),
	} {
		c := scripted(t, func(string) string { return reply })
		_, err := c.Get(t.Context(), 1, "k")
		require.ErrorIs(t, err, ucs.ErrProtocol, "%.40q", reply)
		require.NoError(t, c.launcher.wire.conn.Close())
	}
}

func TestCountedMessages(t *testing.T) {
	require.Equal(t, "18    cmd=kvs-get;key=k;", string(pmi2.format([]string{"cmd=kvs-get", "key=k"})))
	reply, used, err := parseCounted([]byte("    20cmd=x;errmsg=a;;b c;more"))
	require.NoError(t, err)
	require.Equal(t, 26, used)
	require.Equal(t, message{"cmd": "x", "errmsg": "a;b c"}, reply)
}

// FuzzParsers checks that a reply is the same however much has arrived after it,
// and is not taken before it is whole.
func FuzzParsers(f *testing.F) {
	f.Add([]byte("cmd=get_result rc=0 msg=success value=3:YWJj\ncmd="))
	f.Add([]byte("29    cmd=kvs-get-response;rc=0;;;;"))
	f.Add([]byte("-00001cmd=x;"))
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, d := range []dialect{pmi1, pmi2} {
			reply, used, err := d.parse(b)
			if reply == nil {
				continue
			}
			require.NoError(t, err)
			again, _, _ := d.parse(b[:used])
			require.Equal(t, reply, again)
			early, _, err := d.parse(b[:used-1])
			require.NoError(t, err)
			require.Nil(t, early)
		}
	})
}
