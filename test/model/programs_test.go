//go:build guest

package model

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/guest"
)

var nextPort = 20000

// runPair runs a program as a server and then as its client, and returns the
// client's output. All of these take -p PORT, and the server's name last.
func runPair(t *testing.T, command string) string {
	t.Helper()
	nextPort++
	args := append([]string{"60", "env"}, strings.Fields(fmt.Sprint(command, " -p ", nextPort))...)
	server := guest.Start(t, "timeout", args...)
	listening := regexp.MustCompile(fmt.Sprintf(`:%04X 0+:0000 0A`, nextPort))
	require.Eventually(t, func() bool {
		v4, _ := os.ReadFile("/proc/net/tcp")
		v6, _ := os.ReadFile("/proc/net/tcp6")
		return listening.Match(v4) || listening.Match(v6)
	}, 30*time.Second, 20*time.Millisecond, "the server did not listen")
	output := guest.Start(t, "timeout", append(args, "127.0.0.1")...).Succeed()
	assert.NotRegexp(t, `UCX +(WARN|ERROR)|invalid data`, output+server.Succeed())
	return output
}

func (d device) withGID(flag string) string {
	if d.gid == "" {
		return ""
	}
	return " " + flag + " " + d.gid
}

func (d device) testVerbsExamples(t *testing.T) {
	for _, program := range []string{
		"ibv_rc_pingpong -c", "ibv_rc_pingpong -c -e -s 20000", "ibv_rc_pingpong -c -j",
		"ibv_uc_pingpong -c", "ibv_ud_pingpong -c", "ibv_srq_pingpong -c", "ibv_xsrq_pingpong",
	} {
		t.Run(program, func(t *testing.T) {
			assert.Regexp(t, "40 iters|success", runPair(t, program+" -n 40 -d "+d.name+d.withGID("-g")))
		})
	}
}

func (d device) testPerftest(t *testing.T) {
	for _, program := range []string{
		"ib_write_lat", "ib_read_lat", "ib_atomic_lat", "ib_write_lat -c DC",
		"ib_write_bw --odp -s 65536", "ib_read_lat --odp -s 65536", "ib_send_lat --odp -s 65536",
	} {
		t.Run(program, func(t *testing.T) {
			// The times that follow are "inf" if load spoils perftest's calibration.
			assert.Regexp(t, `(?m)^ \d+ +20 `, runPair(t, program+" -F -n 20 -d "+d.name+d.withGID("-x")))
		})
	}
}

// ucxBatch writes ucx_perftest's list of tests, so that one start runs them all.
func ucxBatch(t *testing.T, tests ...string) string {
	path := t.TempDir() + "/batch"
	var lines string
	for i, test := range tests {
		lines += fmt.Sprintf("test%d %s -n 30 -w 2\n", i, test)
	}
	require.NoError(t, os.WriteFile(path, []byte(lines), 0o644))
	return path
}

func (d device) runUCX(t *testing.T, env, flags string, tests ...string) {
	output := runPair(t, fmt.Sprintf("UCX_MEM_EVENTS=n UCX_NET_DEVICES=%s:1 %s ucx_perftest -f -v %s -b %s", d.name, env, flags, ucxBatch(t, tests...)))
	for i := range tests {
		assert.Regexp(t, fmt.Sprintf("test%d, *30,", i), output)
	}
}

func matches(pattern, text string) []string {
	return regexp.MustCompile(pattern).FindAllString(text, -1)
}

// logOf returns what the model logs while body runs.
func (d device) logOf(t *testing.T, body func()) string {
	before := len(guest.ModelLog(t, d.index))
	body()
	return guest.ModelLog(t, d.index)[before:]
}

func (d device) testUCX(t *testing.T) {
	for _, transport := range []string{"rc_mlx5", "dc_mlx5"} {
		log := d.logOf(t, func() {
			d.runUCX(t, "", "-x "+transport+" -d "+d.name+":1",
				"-t am_lat", "-t am_lat -s 1024", "-t put_lat", "-t get -D bcopy", "-t get -D zcopy -s 65536",
				"-t fadd -s 8", "-t cswap -s 8", "-t swap -s 8", "-t fadd -s 4", "-t cswap -s 4", "-t add_lat -s 4")
		})
		for _, command := range []string{"CREATE_CQ", "CREATE_RMP", "CREATE_QP"} {
			assert.NotEmpty(t, matches(command+` uid=[1-9]\d* number=\w+ devx`, log), "%s did not use DEVX for %s", transport, command)
		}
	}
	d.runUCX(t, "", "-x ud_mlx5 -d "+d.name+":1", "-t am_lat")
}

// testConnectionManager passes management datagrams through QP1.
func testConnectionManager(t *testing.T) {
	server := guest.Start(t, "timeout", "60", "rping", "-s", "-V", "-C", "5", "-a", "10.1.1.1")
	guest.Shell(t, `timeout 30 bash -c 'until rdma resource show cm_id | grep -q LISTEN; do sleep 0.05; done'
		timeout 60 rping -c -V -C 5 -a 10.1.1.1`)
	server.Succeed()
}

// testUnload has the kernel destroy all that it made, which fails if the model
// thinks any of it in use.
func testUnload(t *testing.T) {
	before := kernelWarnings(t)
	guest.Shell(t, "rmmod mlx5_ib mlx5_core")
	assert.Equal(t, before, kernelWarnings(t))
	for _, d := range []device{infiniBand, roce} {
		log := guest.ModelLog(t, d.index)
		assert.NotEmpty(t, matches("DISABLE_HCA", log))
		assert.Empty(t, matches(`(?m)^DE.*syndrome.*`, log))
	}
}

func testLogsAreClean(t *testing.T) {
	assert.Empty(t, kernelWarnings(t))
	for _, d := range []device{infiniBand, roce} {
		assert.Empty(t, matches(`(?m)^QP .*syndrome.*`, guest.ModelLog(t, d.index)))
	}
}

// kernelWarnings leaves one out: the model has no vendor capability in its
// configuration space, which only firmware dumps need.
func kernelWarnings(t *testing.T) string {
	return guest.Shell(t, `dmesg --level=warn+ | { grep -iE 'mlx5|infiniband|cqe_dump' || true; } | sed '/valid vendor specific ID/d'`)
}
