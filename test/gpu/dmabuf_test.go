//go:build linux && gpu

package gpu

import (
	"errors"
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/cuda"
)

func driverExportsDMABufs() bool {
	const dmaBufSupported = 124
	var supported int32
	withDriver(func() { driver("cuDeviceGetAttribute", uintptr(unsafe.Pointer(&supported)), dmaBufSupported, 0) })
	return supported != 0
}

// Linux is the judge of what has been exported. No card reads it here.
func TestDMABufsHoldTheBuffersPages(t *testing.T) {
	const size = 64 << 20
	page := os.Getpagesize()
	var plain uintptr
	withDriver(func() { driver("cuMemAlloc_v2", uintptr(unsafe.Pointer(&plain)), size) })
	defer withDriver(func() { driver("cuMemFree_v2", plain) })
	before := usedMemory()
	whole := must(cuda.Allocate(0, size))
	for _, c := range []struct {
		buffer        *cuda.Buffer
		offset, pages int
	}{
		{must(cuda.Allocate(0, 1)), 0, 1},
		{must(cuda.Adopt(plain+5, size-5)), 5, size / page},
		{must(cuda.Adopt(plain+uintptr(3*page-1), 2)), page - 1, 2},
		{must(cuda.Adopt(whole.Pointer()+uintptr(page+77), page)), 77, 2},
		{whole, 0, size / page},
	} {
		region := must(c.buffer.Take())
		fd, offset, err := region.DMABuf()
		if !driverExportsDMABufs() {
			t.Log(err)
			require.ErrorIs(t, err, errors.ErrUnsupported)
			require.NoError(t, region.Close())
			continue
		}
		require.NoError(t, err)
		var fs unix.Statfs_t
		var file unix.Stat_t
		require.NoError(t, errors.Join(unix.Fstatfs(fd, &fs), unix.Fstat(fd, &file)))
		require.EqualValues(t, unix.DMA_BUF_MAGIC, fs.Type)
		require.Equal(t, []int{c.offset, c.pages * page}, []int{int(offset), int(file.Size)})
		t.Logf("exported %d bytes", file.Size)
		require.NoError(t, region.Close())
		require.ErrorIs(t, unix.Fstat(fd, &file), unix.EBADF)
	}
	(&rig{T: t}).awaitUsed(before, usedMemory)
}

// The model takes no dma-bufs unless Linux's driver runs it.
func TestWhatTheCardRefusesIsStaged(t *testing.T) {
	r := newRig(t, ownerProgram(t), "rc_mlx5")
	r.exchange(gpu, host, 1<<20, []block{{0, 0, 1 << 20}})
	t.Log(r.conn.Path())
	require.ErrorIs(t, r.conn.Path().Fallback, errors.ErrUnsupported)
}
