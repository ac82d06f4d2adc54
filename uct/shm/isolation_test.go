//go:build linux

package shm

import (
	"bytes"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/netio/local"
	"github.com/gouct/gouct/internal/testenv"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/ucttest"
)

// inContainer gives the peers of s new user, PID, IPC, mount and network namespaces.
func inContainer(t *testing.T, s ucttest.Subject) ucttest.Subject {
	s.Process.Prepare = func(cmd *exec.Cmd) {
		a := cmd.SysProcAttr
		a.Cloneflags = unix.CLONE_NEWUSER | unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWNS | unix.CLONE_NEWNET
		a.UidMappings = []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}}
		a.GidMappings = []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}}
	}
	probe := exec.Command("/proc/self/exe", "-test.run=^$")
	probe.SysProcAttr, probe.Env = new(syscall.SysProcAttr), []string{"GORACE=atexit_sleep_ms=0"}
	s.Process.Prepare(probe)
	if probe.Run() != nil {
		testenv.Missing(t, "permission to make user namespaces")
	}
	return s
}

// socketDirectory is short enough to hold a socket's path, as t.TempDir may not be.
func socketDirectory(t *testing.T) string {
	dir, err := os.MkdirTemp("", "shm") //nolint:usetesting // see above
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	return dir
}

// roundTrip gets all of a window, and puts it back changed.
func roundTrip(t testing.TB, p *ucttest.Pair, w *ucttest.Window) {
	local, err := p.Domain.Register(make([]byte, len(w.Want)), 0)
	require.NoError(t, err)
	buf := local.Bytes()
	p.Post(func() error { return p.Endpoint.GetZcopy(buf, local, w.Key, 0, nil) })
	p.Flush()
	require.True(t, bytes.Equal(w.Want, buf))
	copy(buf, buf[1:])
	copy(w.Want, buf)
	p.Post(func() error { return p.Endpoint.PutZcopy(buf, local, w.Key, 0, nil) })
	p.Flush()
	require.NoError(t, local.Close())
}

var readFromParent = ucttest.Remote(func(n *ucttest.Node, packed []byte) ucttest.None {
	key, err := n.Domain.UnpackKey(packed)
	require.NoError(n.T, err)
	ep, buf := n.Endpoints[0], make([]byte, key.Len())
	comp := &ucs.Completion{Done: func(error) { _ = ep.AmShortV(halfID, [][]byte{buf}) }}
	require.NoError(n.T, ep.Enqueue(&uct.Request{Run: func() uct.Outcome {
		if ep.GetBcopy(buf, key, 0, comp) != nil {
			return uct.Blocked
		}
		return uct.Finished
	}}))
	return ucttest.None{}
})

func TestContainerIsReachedThroughACommonDirectory(t *testing.T) {
	testenv.CheckLeaks(t)
	p := ucttest.NewPair(t, inContainer(t, acrossProcesses(t, Transport{Directory: socketDirectory(t)})))
	p.Works(p.Endpoint)
	for _, kind := range []ucttest.Kind{ucttest.GoSlice, ucttest.Allocated} {
		w := p.Expose(kind, 100_000, uct.RemoteAll)
		roundTrip(t, p, w)
		w.Check()
	}

	// From inside, this process has no PID at all.
	region, err := p.Domain.Register([]byte("from the host"), uct.RemoteRead)
	require.NoError(t, err)
	packed, err := region.PackKey()
	require.NoError(t, err)
	var echoed string
	require.NoError(t, p.Interface.SetHandler(halfID, func(m uct.Message) { echoed = string(m.Data) }))
	readFromParent(p.Peer, packed)
	p.Until("the container's get", func() bool { return echoed != "" })
	require.Equal(t, "from the host", echoed)
}

func TestContainerWithNothingInCommonIsUnreachable(t *testing.T) {
	p := ucttest.NewPair(t, inProcess(Transport{Directory: socketDirectory(t)}))
	for _, dir := range []string{"", socketDirectory(t)} {
		other := ucttest.StartPeer(t, inContainer(t, acrossProcesses(t, Transport{Directory: dir})), 0)
		err := p.Interface.Reachable(other.Address())
		require.ErrorIs(t, err, ucs.ErrUnreachable)
		require.ErrorContains(t, err, "no shm Directory in common")
	}
}

var allocateBeyondDevShm = ucttest.Remote(func(n *ucttest.Node, size int) ucttest.None {
	require.NoError(n.T, unix.Mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=1m"))
	domain, err := Transport{}.Open("")
	require.NoError(n.T, err)
	iface, err := domain.OpenInterface(n.Worker, uct.InterfaceConfig{})
	require.NoError(n.T, err)
	region, err := domain.Allocate(size, uct.RemoteAll)
	require.NoError(n.T, err)
	clear(region.Bytes())
	require.NoError(n.T, iface.Close())
	require.NoError(n.T, domain.Close())
	return ucttest.None{}
})

func TestSmallDevShmDoesNotMatter(t *testing.T) {
	allocateBeyondDevShm(ucttest.StartPeer(t, inContainer(t, acrossProcesses(t, Transport{})), 0), 64<<20)
}

func TestImpossibleAllocationIsAnError(t *testing.T) {
	p := ucttest.NewPair(t, inProcess(Transport{}))
	_, err := p.Domain.Allocate(1<<46, uct.RemoteAll)
	require.ErrorIs(t, err, unix.ENOMEM)
	_, err = p.Domain.Allocate(math.MaxInt, 0)
	require.ErrorContains(t, err, "9223372036854775807 bytes")
}

var namedResources = ucttest.Remote(func(n *ucttest.Node, _ ucttest.None) (found []string) {
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(n.T, err)
	for line := range bytes.Lines(maps) {
		if f := bytes.Fields(line); f[1][3] == 's' && !bytes.HasPrefix(f[5], []byte("/memfd:")) {
			found = append(found, string(line))
		}
	}
	return found
})

// The suite restarts a killed peer a hundred times. This shows why nothing can
// remain: all shared memory is nameless, and the one name is swept up.
func TestKilledPeersLeaveNothing(t *testing.T) {
	testenv.CheckLeaks(t)
	dir := socketDirectory(t)
	s := acrossProcesses(t, Transport{Directory: dir})
	require.NoError(t, os.WriteFile(filepath.Join(dir, local.SocketFile(socketPrefix+"not-a")), nil, 0o600))
	t.Run("lives", func(t *testing.T) {
		p := ucttest.NewPair(t, s)
		roundTrip(t, p, p.Expose(ucttest.Allocated, 100, uct.RemoteAll))
		require.Empty(t, namedResources(p.Peer, ucttest.None{}))
		for range 5 {
			p.Peer.Kill()
			p.Peer = ucttest.StartPeer(t, s, 0)
			p.Works(p.Connect(p.Peer))
		}
	})
	left, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Len(t, left, 1, "only the file that is no socket")
}

func TestBadSettingsAreExplained(t *testing.T) {
	testenv.CheckLeaks(t)
	_, err := Transport{}.Open("eth0")
	require.ErrorIs(t, err, ucs.ErrInvalid)
	worker, err := uct.NewWorker()
	require.NoError(t, err)
	for dir, want := range map[string]error{
		filepath.Join(socketDirectory(t), "missing"): unix.ENOENT,
		"/" + string(bytes.Repeat([]byte("d"), 100)): unix.ENAMETOOLONG,
	} {
		domain, err := Transport{Directory: dir}.Open("")
		require.NoError(t, err)
		_, err = domain.OpenInterface(worker, uct.InterfaceConfig{})
		require.ErrorIs(t, err, want)
		require.ErrorContains(t, err, dir)
		require.NoError(t, domain.Close())
	}
	require.NoError(t, worker.Close())
}

func TestOtherUsersNeedAnyUserOnBothSides(t *testing.T) {
	testenv.NeedRoot(t)
	asAnother := func(transport Transport) ucttest.Subject {
		s := acrossProcesses(t, transport)
		s.Process.Prepare = func(cmd *exec.Cmd) { cmd.SysProcAttr.Credential = &syscall.Credential{Uid: 54321, Gid: 54321} }
		return s
	}
	open := ucttest.NewPair(t, asAnother(Transport{AnyUser: true}))
	w := open.Expose(ucttest.Allocated, 100, uct.RemoteAll)
	roundTrip(t, open, w)
	w.Check()
	require.ErrorContains(t, ucttest.NewPair(t, inProcess(Transport{})).Interface.Reachable(open.Peer.Address()), "AnyUser")

	closed := ucttest.StartPeer(t, asAnother(Transport{}), 0)
	require.ErrorContains(t, open.Interface.Reachable(closed.Address()), "AnyUser")

	// The listener decides for itself, whatever its address is made to say.
	forged := ucttest.OpenEnvelope(closed.Address())
	forged.Fields[1] = address{name: name(forged.Fields[1]), anyUser: true}.interfaceBytes(forged.Domain())
	if ep, err := open.Interface.Connect(forged.Seal(), uct.EndpointConfig{}); err == nil {
		open.Until("the refusal", func() bool { return ep.Err() != nil })
		require.False(t, driverOf(ep).ready)
	} else {
		require.ErrorIs(t, err, ucs.ErrUnreachable)
	}
}

// forbid makes a system call fail with EPERM for the rest of the calling test, as
// a container's policy would. The thread ends with the test.
func forbid(t *testing.T, call uint32) {
	runtime.LockOSThread()
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	require.NoError(t, unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&program))); errno != 0 {
		testenv.Missing(t, "seccomp filters: %v", errno)
	}
}

func TestForbiddenCrossMemoryFallsBackToTheRing(t *testing.T) {
	for name, call := range map[string]uint32{"read": unix.SYS_PROCESS_VM_READV, "write": unix.SYS_PROCESS_VM_WRITEV} {
		t.Run(name, func(t *testing.T) {
			forbid(t, call)
			p := ucttest.NewPair(t, acrossProcesses(t, Transport{}))
			ep := driverOf(p.Endpoint)
			p.Until("the welcome", func() bool { return ep.ready })
			if name == "read" {
				require.Zero(t, ep.peer.cross.pid, "it is found on connecting")
			}
			w := p.Expose(ucttest.GoSlice, 1<<20, uct.RemoteAll)
			roundTrip(t, p, w)
			w.Check()
			require.Zero(t, ep.peer.cross.pid)
		})
	}
}
