package main

import (
	"fmt"
	"net"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/cmd/uct_perf/internal/bench"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/uct/catalog"
)

// everyTest returns a batch file of each test in each layout, with whole
// messages and with pieces.
func everyTest(t *testing.T, transport string) (path string, count int) {
	var lines []string
	for _, test := range bench.Tests {
		if transport == "rc_verbs" && test.Name == "swap" { // verbs has no such atomic
			continue
		}
		for _, layout := range test.Layouts() {
			sizes := map[bench.Layout][]string{
				bench.Short:    {"8", "61"},
				bench.ShortIOV: {"8", "3,17,9 -i 40"},
				bench.Bcopy:    {"1", "900"},
				bench.Zcopy:    {"8", "900 -O 4 -H 0", "300,211 -i 1024"},
				bench.SendIOV:  {"3,17,9 -i 40"},
				bench.RecvIOV:  {"3,17,9 -i 40"},
				bench.BothIOV:  {"300,211 -i 1024"},
			}[layout]
			if layout == bench.Auto {
				sizes, layout = []string{"8 -C", "9000 -U -E sleep"}, "contig"
			}
			if test.Scattered() {
				sizes = []string{"5000 --blocks 7", "61 --blocks 3 --go-memory -O 2"}
			}
			if strings.Contains(test.Description, "atomic") {
				sizes = []string{"8", "8 -O 8", "4"}
				if transport == "rc_verbs" { // verbs has only 64-bit atomics
					sizes = sizes[:2]
				}
			}
			for _, size := range sizes {
				lines = append(lines, fmt.Sprintf("%s/%s/%d -t %[1]s -D %[2]s -s %[4]s", test.Name, layout, len(lines), size))
			}
		}
	}
	return writeFile(t, "tests", strings.Join(lines, "\n")), len(lines)
}

// eachDevice runs a subtest on each device of the tour.
func eachDevice(t *testing.T, body func(t *testing.T, transport, device string, model bool)) {
	for _, transport := range catalog.All() {
		devices, _ := tourDevices(transport)
		for _, d := range devices {
			t.Run(transport.Name()+"/"+d.Name, func(t *testing.T) { body(t, transport.Name(), d.Name, d.Model) })
		}
	}
}

func requireVerified(t *testing.T, out string, count int, iterations uint64, model bool) {
	all := records(t, out)
	require.Len(t, all, count)
	for _, r := range all {
		require.True(t, r.Verified)
		require.Equal(t, iterations, r.Iterations)
		require.Equal(t, model, r.Timing == "model")
		require.Positive(t, r.BytesPerSecond)
	}
}

func TestEveryTestAndLayoutInLoopback(t *testing.T) {
	eachDevice(t, func(t *testing.T, transport, device string, model bool) {
		testenv.CheckLeaks(t)
		batch, count := everyTest(t, transport)
		out := succeed(t, fmt.Sprintf("-l --verify --json -n 140 -w 0 -x %s -d %s -b %s", transport, device, batch))
		requireVerified(t, out, count, 140, model)
	})
}

func TestLargeMessagesAndGoMemory(t *testing.T) {
	batch := writeFile(t, "tests", "put -t put_bw\nget -t get_bw\nheap_put -t put_bw --go-memory\nheap_get -t get_bw --go-memory\n"+
		"tag -t tag_bw\nheap_tag -t tag_sync_lat --go-memory\nam -t ucp_am_bw\nstream -t stream_bw")
	eachDevice(t, func(t *testing.T, transport, device string, model bool) {
		out := succeed(t, fmt.Sprintf("-l --verify --json -s 300001 -n 5 -w 0 -x %s -d %s -b %s", transport, device, batch))
		requireVerified(t, out, 8, 5, model)
	})
}

func TestEveryTestAndLayoutBetweenProcesses(t *testing.T) {
	for _, where := range []string{"-x posix -d memory", "-x tcp -d lo"} {
		t.Run(where, func(t *testing.T) {
			server, address := startServer(t, "")
			finished := make(chan outcome, 1)
			go func() { finished <- server.finish() }() // its banners would fill a pipe
			batch, count := everyTest(t, "")
			out := succeed(t, fmt.Sprintf("%s --verify --json %s -n 12 -w 0 -W 4 -b %s", where, address, batch))
			requireVerified(t, out, count, 12, false)
			served := <-finished
			require.Zero(t, served.status, served.stderr)
			require.Equal(t, count, strings.Count(served.stdout, "| Test:"))
		})
	}
}

func TestUncheckedLoopsBetweenProcesses(t *testing.T) {
	var lines string
	for _, test := range bench.Tests {
		lines += fmt.Sprintf("%s -t %[1]s --blocks 9\n", test.Name)
	}
	lines += "wrap -t am_bw -n 1000 -D zcopy -H 0 -O 8\nquiet -t put_lat -o\nquiet -t put_bw -o"
	server, address := startServer(t, "")
	out := succeed(t, "-x shm -n 20 -w 3 --json -b "+writeFile(t, "tests", lines)+" "+address)
	require.Len(t, records(t, out), len(bench.Tests)+3)
	require.Zero(t, server.finish().status)
}

func TestThreadsAreEachCheckedAndAddUp(t *testing.T) {
	batch := writeFile(t, "tests", "tag -t tag_lat -D iov,iov -s 8,100\nput -t put_bw\nget -t ucp_get\nam -t am_bw")
	server, address := startServer(t, "")
	for _, where := range []string{"-l -x tcp", "-x shm " + address} {
		out := succeed(t, "-T 3 --verify --json -n 20 -w 0 -b "+batch+" "+where)
		requireVerified(t, out, 4, 20, false)
		for _, r := range records(t, out) {
			require.InEpsilon(t, 3e6, r.MessagesPerSecond*r.Latency, 1e-6)
		}
	}
	require.Zero(t, server.finish().status)
}

func TestUCPTestsChooseTheirTransport(t *testing.T) {
	server, address := startServer(t, "")
	o := perf("-t tag_lat -s 0 -n 5 -w 0 --verify --json " + address)
	require.Contains(t, o.stderr, "the transport is shm/memory")
	require.Equal(t, "shm", records(t, o.stdout)[0].Transport)
	require.Zero(t, server.finish().status)
}

func TestModelRunsOnlyByNameAndIsMarked(t *testing.T) {
	o := perf("-l -t am_lat -x rc_mlx5 -n 5 -w 0 -v")
	require.NotContains(t, o.stdout, "model")
	if o.status != 0 { // there is no card
		require.Contains(t, o.stderr, "-d sim runs the software model")
	}
	for _, format := range []string{"", "-f", "-v", "--json", "--sweep 8:8", "-t tag_bw -v"} {
		lines := strings.Split(strings.TrimSpace(succeed(t, "-l -t am_lat -x rc_mlx5 -d sim -n 5 -w 0 "+format)), "\n")
		require.Contains(t, lines[len(lines)-1], "model", format)
	}
}

func TestTagTestsWithOffload(t *testing.T) {
	tests := writeFile(t, "tests", "a -t tag_lat\nb -t tag_bw\nc -t tag_sync_lat\nd -t tag_sync_bw")
	kinds := writeFile(t, "kinds", "short\neager -s 5000 -C\nlong -s 70000\nunexpected -s 70000 -U\nheap -s 70000 --go-memory")
	out := succeed(t, "-l -x rc_mlx5 -d sim --tag-offload --verify --json -n 20 -w 0 -b "+tests+" -b "+kinds)
	requireVerified(t, out, 20, 20, true)
}

func TestEachWayOfTheModel(t *testing.T) {
	tests := writeFile(t, "tests", "a -t am_bw\nb -t put_bw -s 9000\nc -t put_lat\nd -t get\ne -t fadd\nf -t cswap -s 4\ng -t swap\nh -t add_mr")
	ways := writeFile(t, "ways", `plain --model plain-cqe-replies
		big --model big-endian-atomics
		forced --model adaptive-routing
		adaptive --model Adaptive-Routing,no-forced-order
		relaxed --model relaxed-keys-only,roce --gid 198.18.0.1 --sl 3 --tclass 162`)
	for _, transport := range []string{"rc_mlx5", "dc_mlx5"} {
		requireVerified(t, succeed(t, "-l -x "+transport+" -d sim --verify --json -n 20 -w 0 -b "+tests+" -b "+ways), 40, 20, true)
	}
}

func TestPathFlagsReachThePort(t *testing.T) {
	for flags, refusal := range map[string]string{
		"-x rc_mlx5 -d sim --model roce --gid 9": `no GID with the index, address or interface "9"`,
		"-x ud_mlx5 -d sim --model roce --sl 8":  "option SL is 8",
		"-x shm --tclass 106":                    "shm does not have a GID, service level or traffic class",
		"-x rc_mlx5 -d sim --model fast":         `no trait "fast"`,
	} {
		o := start(t, "-l -t am_lat "+flags).finish()
		require.NotZero(t, o.status, flags)
		require.Contains(t, o.stderr, refusal)
	}
}

func TestTour(t *testing.T) {
	out := succeed(t, "")
	eachDevice(t, func(t *testing.T, transport, device string, model bool) {
		_, section, found := strings.Cut(out, "\n"+transport+"/"+device)
		require.True(t, found, out)
		section, _, _ = strings.Cut(section, "\n\n")
		checked := strings.Count(section, "verified")
		require.Equal(t, len(stops), checked, section)
		require.Equal(t, model, strings.Count(section, "(model timing)") == checked, section)
	})
}

func TestSurvivorFailsWhenItsPeerDies(t *testing.T) {
	for _, test := range []string{"am_lat -x shm", "put_bw -x shm", "am_bw -x tcp -d lo", "get -x tcp -d lo", "tag_bw -x shm -E sleep"} {
		for _, victim := range []string{"server", "client"} {
			t.Run(test+"/"+victim, func(t *testing.T) {
				server, address := startServer(t, "")
				client := start(t, "-n 0 --timeout 1h -t "+test+" "+address)
				server.await(t, "| Test:")
				dying, survivor := server, client
				if victim == "client" {
					dying, survivor = client, server
				}
				require.NoError(t, dying.Process.Kill())
				end := survivor.finish()
				require.Equal(t, exitFailed, end.status)
				require.Regexp(t, "the "+victim+" is gone|peer failed", end.stderr)
			})
		}
	}
}

func TestClientFailsWhenItsServerStops(t *testing.T) {
	server, address := startServer(t, "")
	client := start(t, "-n 0 --timeout 1s -t am_lat -x shm "+address)
	server.await(t, "| Test:")
	require.NoError(t, server.Process.Signal(syscall.SIGSTOP))
	end := client.finish()
	require.Equal(t, exitFailed, end.status)
	require.Regexp(t, "nothing has happened for 1s|has not answered for 1s", end.stderr)
}

func TestServerOutlastsStrangersAndRefusals(t *testing.T) {
	server, address := startServer(t, "")
	for _, junk := range []string{"", "GET / HTTP/1.0\r\n\r\n", `{"Hello":"something else"}` + "\n"} {
		conn, err := net.Dial("tcp", address)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		_, err = conn.Write([]byte(junk))
		require.NoError(t, err)
	}
	batch := writeFile(t, "tests", "far -x self\nhuge -x tcp -d lo -D short -s 1g\ngood -x tcp -d lo")
	o := perf("-t am_bw -n 10 -w 0 --json -b " + batch + " " + address)
	require.Equal(t, exitFailed, o.status)
	require.Regexp(t, "far: the server cannot run the test: .*unreachable", o.stderr)
	require.Contains(t, o.stderr, "huge: tcp/lo: am short takes at most")
	require.Equal(t, []string{"good"}, records(t, o.stdout)[0].Names)
	require.Zero(t, server.finish().status)
}
