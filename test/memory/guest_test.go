//go:build guest

// Package memory_test runs out of memory, mappings and addresses, where that harms
// nobody: in the guest.
package memory_test

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/ucp/core"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/shm"
	"github.com/gouct/gouct/uct/tcp"
)

const (
	mib = 1 << 20
	// The limit is on the group above the process's own, as in a pod.
	pod, container = "/sys/fs/cgroup/pod", pod + "/container"
	setup          = `mountpoint -q /sys/fs/cgroup || mount -t cgroup2 none /sys/fs/cgroup
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir -p ` + container + `; echo 96M >` + pod + `/memory.max
echo madvise >/sys/kernel/mm/transparent_hugepage/enabled
echo advise >/sys/kernel/mm/transparent_hugepage/shmem_enabled`
)

var transports = []uct.Transport{shm.Transport{}, tcp.Transport{}}

func TestShortages(t *testing.T) {
	guest.Machine{Setup: setup, Commands: []string{"./cmd/uct_perf"}}.Run(t, func(t *testing.T) {
		t.Run("HugePages", testHugePages)
		t.Run("MoreThanTheCgroup", testMoreThanTheCgroup)
		t.Run("ConcurrentCalls", testConcurrentCalls)
		t.Run("TwoProcesses", testTwoProcesses)
		t.Run("MoreThanTheMachineHasLeft", testMoreThanTheMachineHasLeft)
		t.Run("Mappings", testMappings)
		t.Run("Addresses", testAddresses)
		t.Run("Perf", testPerf)
		assert.NotContains(t, guest.Shell(t, "dmesg"), "oom-kill")
	})
}

// alone runs body in a process of its own.
func alone(t *testing.T, body func(t *testing.T)) {
	process, _ := guest.Spawn(t, func(t *testing.T, _ *guest.Link) { body(t) })
	process.Succeed()
}

func enterCgroup(t *testing.T) {
	require.NoError(t, os.WriteFile(container+"/cgroup.procs", []byte("0"), 0))
}

func open(t *testing.T, transport uct.Transport) *uct.Domain {
	d, err := transport.Open("")
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, d.Close()) })
	return d
}

// use allocates memory, and touches every page of it.
func use(d *uct.Domain, size int) (*uct.Region, error) {
	r, err := d.Allocate(size, uct.RemoteAll)
	if err == nil {
		touch(r.Bytes())
	}
	return r, err
}

func touch(b []byte) {
	for at := 0; at < len(b); at += os.Getpagesize() {
		b[at] = 1
	}
}

// kibibytes returns a figure of a file such as /proc/meminfo.
func kibibytes(t *testing.T, file, name string) (n int) {
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	_, rest, _ := strings.Cut(string(text), name+":")
	_, err = fmt.Sscan(rest, &n)
	require.NoError(t, err)
	return n
}

func testHugePages(t *testing.T) {
	for i, figure := range []string{"ShmemPmdMapped", "AnonHugePages"} {
		d := open(t, transports[i])
		before := kibibytes(t, "/proc/self/smaps_rollup", figure)
		_, err := use(d, 8*mib)
		require.NoError(t, err)
		assert.GreaterOrEqual(t, kibibytes(t, "/proc/self/smaps_rollup", figure)-before, 8<<10, figure)
	}
}

func testMoreThanTheCgroup(t *testing.T) {
	alone(t, func(t *testing.T) {
		enterCgroup(t)
		for _, transport := range transports {
			d := open(t, transport)
			_, err := use(d, 200*mib)
			require.ErrorIs(t, err, unix.ENOMEM)
			require.ErrorContains(t, err, pod+" has 96 MiB")
			r, err := use(d, 64*mib)
			require.NoError(t, err)
			require.NoError(t, r.Close())

			w, err := core.NewWorker(core.Config{Transports: []uct.Transport{transport}})
			require.NoError(t, err)
			_, err = w.Allocate(200*mib, uct.RemoteAll)
			require.ErrorIs(t, err, unix.ENOMEM)
			require.NoError(t, w.Close())
		}
	})
}

func testConcurrentCalls(t *testing.T) {
	alone(t, func(t *testing.T) {
		enterCgroup(t)
		var calls sync.WaitGroup
		errs := make([]error, 8)
		for i := range errs {
			d := open(t, transports[i%2])
			calls.Go(func() { _, errs[i] = use(d, 30*mib) })
		}
		calls.Wait()
		require.Contains(t, errs, nil)
		require.ErrorIs(t, errors.Join(errs...), unix.ENOMEM)
	})
}

// Each would fit alone, and sees enough room when it starts.
func testTwoProcesses(t *testing.T) {
	rival := func(t *testing.T, link *guest.Link) {
		enterCgroup(t)
		d := open(t, transports[link.Receive()[0]])
		link.Send(nil)
		link.Receive()
		_, err := use(d, 60*mib)
		link.Send(fmt.Append(nil, err))
		link.Receive()
	}
	first, a := guest.Spawn(t, rival)
	second, b := guest.Spawn(t, rival)
	a.Send([]byte{0})
	b.Send([]byte{1})
	a.Receive()
	b.Receive()
	a.Send(nil)
	b.Send(nil)
	assert.Contains(t, string(a.Receive())+string(b.Receive()), "can spare")
	a.Send(nil)
	b.Send(nil)
	first.Succeed()
	second.Succeed()
}

func testMoreThanTheMachineHasLeft(t *testing.T) {
	other, link := guest.Spawn(t, func(t *testing.T, link *guest.Link) {
		held, err := unix.Mmap(-1, 0, 64*mib, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
		require.NoError(t, err)
		link.Send(held[:1])
		link.Receive()
	})
	link.Receive()
	for _, transport := range transports {
		_, err := use(open(t, transport), kibibytes(t, "/proc/meminfo", "MemTotal")<<10-64*mib)
		require.ErrorIs(t, err, unix.ENOMEM)
		require.ErrorContains(t, err, "the machine has")
	}
	link.Send(nil)
	other.Succeed()
}

// exhaust allocates until that fails, and checks that the Go heap can still grow.
func exhaust(t *testing.T, size int, limit string) {
	for i, transport := range transports {
		d := open(t, transport)
		var last *uct.Region
		for {
			r, err := d.Allocate(size, 0)
			if err != nil {
				require.ErrorContains(t, err, limit)
				break
			}
			last = r
		}
		require.NotNil(t, last)
		if i == len(transports)-1 { // once, since the heap keeps its addresses
			runtime.KeepAlive(make([]byte, 70*mib))
		}
		require.NoError(t, d.Close())
	}
}

func testMappings(t *testing.T) {
	const file = "/proc/sys/vm/max_map_count"
	usual := guest.Shell(t, "cat "+file)
	alone(t, func(t *testing.T) {
		require.NoError(t, os.WriteFile(file, []byte("500"), 0))
		exhaust(t, 1, "mappings that vm.max_map_count allows")
	})
	require.NoError(t, os.WriteFile(file, []byte(usual), 0))
}

func testAddresses(t *testing.T) {
	alone(t, func(t *testing.T) {
		limit := uint64(kibibytes(t, "/proc/self/status", "VmSize")<<10 + 250*mib)
		require.NoError(t, unix.Setrlimit(unix.RLIMIT_AS, &unix.Rlimit{Cur: limit, Max: limit}))
		exhaust(t, 8*mib, "RLIMIT_AS")
	})
}

func testPerf(t *testing.T) {
	perf := func(size int, flags string) string {
		return guest.Shell(t, "echo 0 >"+container+"/cgroup.procs; uct_perf -l -x tcp -t put_bw -D zcopy --verify -n 1 -w 0 -f -s "+strconv.Itoa(size)+" "+flags)
	}
	perf(8*mib, "")
	for _, flags := range []string{"", "--go-memory"} {
		assert.Contains(t, perf(64*mib, flags+" || true"), "can spare")
	}
}
