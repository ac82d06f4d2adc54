//go:build linux && gpu

package gpu

import (
	"errors"
	"os"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/cuda"
	"github.com/gouct/gouct/internal/device"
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
		name          string
		buffer        *cuda.Buffer
		offset, pages int
	}{
		{"one byte", must(cuda.Allocate(0, 1)), 0, 1},
		{"most of another library's", must(cuda.Adopt(plain+5, size-5)), 5, size / page},
		{"two bytes in two pages", must(cuda.Adopt(plain+uintptr(3*page-1), 2)), page - 1, 2},
		{"a part of ours", must(cuda.Adopt(whole.Pointer()+uintptr(page+77), page)), 77, 2},
		{"all of ours", whole, 0, size / page},
	} {
		t.Run(c.name, func(t *testing.T) { checkDMABuf(t, must(c.buffer.Take()), c.offset, c.pages*page) })
	}
	(&rig{T: t}).awaitUsed(before, usedMemory)
}

// checkDMABuf closes the region.
func checkDMABuf(t *testing.T, region *device.Region, wantOffset, wantSize int) {
	defer func() { assert.NoError(t, region.Close()) }()
	fd, offset, err := region.DMABuf()
	if !driverExportsDMABufs() {
		require.ErrorIs(t, err, errors.ErrUnsupported)
		t.Skip(err)
	}
	require.NoError(t, err)
	var fs unix.Statfs_t
	var file unix.Stat_t
	require.NoError(t, errors.Join(unix.Fstatfs(fd, &fs), unix.Fstat(fd, &file)))
	assert.EqualValues(t, unix.DMA_BUF_MAGIC, fs.Type)
	assert.Equal(t, []int{wantOffset, wantSize}, []int{int(offset), int(file.Size)})
	require.NoError(t, region.Close())
	require.ErrorIs(t, unix.Fstat(fd, &file), unix.EBADF)
}

// The model takes no dma-bufs unless Linux's driver runs it.
func TestWhatTheCardRefusesIsStaged(t *testing.T) {
	r := newRig(t, ownerProgram(t), "rc_mlx5")
	r.exchange(gpu, host, 1<<20, []block{{0, 0, 1 << 20}})
	t.Log(r.conn.Path())
	require.ErrorIs(t, r.conn.Path().Fallback, errors.ErrUnsupported)
}
