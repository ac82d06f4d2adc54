package mem

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"strings"
	"testing"
	"testing/fstest"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

var allocators = map[string]func(int) (*Block, error){
	"private":   Allocate,
	"shared":    func(size int) (*Block, error) { return AllocateShared(size, true) },
	"read-only": func(size int) (*Block, error) { return AllocateShared(size, false) },
}

func mustAllocate(t *testing.T, allocate func(int) (*Block, error), size int) *Block {
	b, err := allocate(size)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, b.Close()) })
	return b
}

func readText(t *testing.T, name string) string {
	b, err := os.ReadFile(name)
	require.NoError(t, err)
	return strings.ReplaceAll(string(b), "\t", " ")
}

func TestAClosedBlockFaultsWhateverIsMappedNext(t *testing.T) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	for name, allocate := range allocators {
		for _, size := range []int{1, 5000, 2*hugePage + 1} {
			closed := mustAllocate(t, allocate, size)
			stale := closed.Bytes()
			require.True(t, bytes.Equal(make([]byte, size), stale))
			require.NoError(t, closed.Close())
			mustAllocate(t, allocate, size)
			other, err := Map(size)
			require.NoError(t, err)
			require.Panics(t, func() { stale[0] = 1 }, name)
			require.Panics(t, func() { stale[size-1] = 1 }, name)
			require.NoError(t, Unmap(other))
		}
	}
}

func TestClosedBlocksLeaveNoMappingAndNoPageTable(t *testing.T) {
	usage := func() (int, int64) {
		return strings.Count(readText(t, "/proc/self/maps"), "\n"), field(readText(t, "/proc/self/status"), "VmPTE:")
	}
	mapped, tables := usage()
	for range 5000 {
		b, err := Allocate(1)
		require.NoError(t, err)
		require.NoError(t, b.Close())
		_, err = addresses.take(0, hugePage) // so that each block needs a page table of its own
		require.NoError(t, err)
	}
	mappedAfter, tablesAfter := usage()
	require.Less(t, mappedAfter, mapped+50)
	require.Less(t, tablesAfter, tables+1000, "KiB")
}

func TestAnExhaustedWindowStartsAgainAroundOpenBlocks(t *testing.T) {
	open := mustAllocate(t, Allocate, hugePage).Bytes()
	open[0] = 7
	start, end := addresses.start, addresses.end
	defer func() { addresses.start, addresses.end = start, end }()
	addresses.start, addresses.end = Addr(open), Addr(open)+8*hugePage
	for range 20 {
		b := mustAllocate(t, Allocate, hugePage)
		require.Greater(t, Addr(b.Bytes()), addresses.start)
		require.Less(t, Addr(b.Bytes()), addresses.end)
		require.NoError(t, b.Close())
	}
	require.EqualValues(t, 7, open[0])
	_, err := Allocate(9 * hugePage)
	require.ErrorIs(t, err, unix.ENOMEM)
	addresses.next = addresses.end
}

func TestTheWindowAvoidsTheHeapWithoutProc(t *testing.T) {
	used, err := landmarks()
	require.NoError(t, err)
	start, end := middleOfWidestGap(used)
	require.Greater(t, end-start, uint64(1<<34))
	heap := Addr([]byte(readText(t, "/proc/self/maps")))
	require.True(t, heap < start-1<<32 || heap > end+1<<32)
}

func TestAllocateTakesEveryPageNow(t *testing.T) {
	for name, allocate := range allocators {
		b := mustAllocate(t, allocate, 2*hugePage+os.Getpagesize()).Bytes()
		require.Zero(t, Addr(b)%hugePage)
		resident := make([]byte, len(b)/os.Getpagesize())
		_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(Addr(b)), uintptr(len(b)), uintptr(unsafe.Pointer(&resident[0])))
		require.Zero(t, errno)
		require.Equal(t, -1, bytes.IndexByte(resident, 0), name)
	}
}

func TestImpossibleSizesAreErrors(t *testing.T) {
	before := Live()
	for name, allocate := range allocators {
		for _, size := range []int{-1, 0, 1 << 50, 1<<63 - 1} {
			_, err := allocate(size)
			require.Error(t, err, name)
		}
		_, err := allocate(1 << 50)
		require.ErrorIs(t, err, unix.ENOMEM)
		require.ErrorContains(t, err, "can spare")
	}
	require.Equal(t, before, Live())
	require.Zero(t, room.claimed)
}

func TestPeersMapOnlyWhatTheSealsAllow(t *testing.T) {
	for _, peersWrite := range []bool{false, true} {
		b, err := AllocateShared(100, peersWrite)
		require.NoError(t, err)
		require.Error(t, unix.Ftruncate(b.FD(), 0))
		_, err = MapPeer(b.FD(), 101, false)
		require.ErrorIs(t, err, ErrUnsealed)
		writer, err := MapPeer(b.FD(), 100, true)
		require.Equal(t, peersWrite, err == nil)
		reader, err := MapPeer(b.FD(), 100, false)
		require.NoError(t, err)
		copy(b.Bytes(), "abc")
		require.Equal(t, "abc", string(reader.Bytes()[:3]))
		require.NoError(t, errors.Join(b.Close(), reader.Close(), writer.Close()))
	}
	fd, err := unix.MemfdCreate("unsealed", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	require.NoError(t, err)
	require.NoError(t, unix.Ftruncate(fd, 100))
	_, err = MapPeer(fd, 100, false)
	require.ErrorIs(t, err, ErrUnsealed)
	require.NoError(t, unix.Close(fd))
}

func TestASegmentOutlivesItsCreator(t *testing.T) {
	b, err := NewSegment("test", 2*hugePage, true)
	require.NoError(t, err)
	peer, err := MapPeer(b.FD(), 2*hugePage, true)
	require.NoError(t, err)
	b.CloseFD()
	copy(b.Bytes(), "abc")
	require.NoError(t, b.Close())
	require.Equal(t, "abc", string(peer.Bytes()[:3]))
	require.NoError(t, peer.Close())
}

func TestTheScarcestSupplyIsFound(t *testing.T) {
	const mounts = "1 0 0:1 /pod /cg/mem\\040ory rw - cgroup cgroup rw,cpu,memory\n2 0 0:2 / /cg/cpu rw - cgroup cgroup rw,cpuset\n3 0 0:3 / /cg2 rw shared:9 - cgroup2 none rw\n"
	for membership, want := range map[string]supply{
		"0::/\n":                           {"the machine", 4 << 30, 1 << 30},
		"0::/a/b\n":                        {"the cgroup /cg2/a", 900, 900 - 800 + 50 + 20 - 5},
		"0::/high\n":                       {"the cgroup /cg2/high", 70, 70},
		"4:cpu,memory:/pod/app\n0::/a/b\n": {"the cgroup /cg/mem ory", 500, 500 - 400 + 30},
	} {
		files := fstest.MapFS{}
		for name, text := range map[string]string{
			"proc/self/cgroup":                     membership,
			"proc/self/mountinfo":                  mounts,
			"proc/meminfo":                         "MemTotal:  4194304 kB\nMemFree:  5 kB\nMemAvailable:  1048576 kB\n",
			"cg2/a/memory.max":                     "900\n",
			"cg2/a/memory.current":                 "800\n",
			"cg2/a/memory.stat":                    "shmem 600\ninactive_file 50\nactive_file 20\nfile_dirty 5\n",
			"cg2/a/b/memory.max":                   "max\n",
			"cg2/high/memory.max":                  "max\n",
			"cg2/high/memory.high":                 "70\n",
			"cg/mem ory/memory.limit_in_bytes":     "500\n",
			"cg/mem ory/memory.usage_in_bytes":     "400\n",
			"cg/mem ory/memory.stat":               "inactive_file 1\ntotal_inactive_file 30\n",
			"cg/mem ory/app/memory.limit_in_bytes": "9223372036854771712\n",
		} {
			files[name] = &fstest.MapFile{Data: []byte(text)}
		}
		lastMembership.Store(nil)
		got, err := scarcest(files, 1)
		require.NoError(t, err)
		require.Equal(t, want, got)
	}
	lastMembership.Store(nil)
}

func BenchmarkAllocateAndClose(b *testing.B) {
	for name, allocate := range allocators {
		for _, size := range []int{4 << 10, 256 << 20} {
			b.Run(fmt.Sprint(name, "/", size), func(b *testing.B) {
				for b.Loop() {
					block, err := allocate(size)
					require.NoError(b, err)
					require.NoError(b, block.Close())
				}
			})
		}
	}
}
