//go:build linux && gpu

package gpu

import (
	"errors"
	"io"
	"runtime"
	"sync"
	"syscall"
	"testing"
	"unsafe"

	"github.com/ebitengine/purego"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/cuda"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
)

const longest = 4<<30 + 12345

func allocate(size int) (gpuBuffer, error)               { return cuda.Allocate(0, size) }
func adopt(pointer uintptr, size int) (gpuBuffer, error) { return cuda.Adopt(pointer, size) }

var libcuda = sync.OnceValue(func() uintptr { return must(purego.Dlopen("libcuda.so.1", purego.RTLD_NOW)) })

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func symbol(name string) uintptr { return must(purego.Dlsym(libcuda(), name)) }

// driver calls the driver without package cuda's help.
//
//go:uintptrescapes
func driver(name string, args ...uintptr) {
	if result, _, _ := purego.SyscallN(symbol(name), args...); uint32(result) != 0 {
		panic(name + " failed")
	}
}

// withDriver runs calls in GPU 0's primary context.
func withDriver(calls func()) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var context uintptr
	driver("cuInit", 0)
	driver("cuDevicePrimaryCtxRetain", uintptr(unsafe.Pointer(&context)), 0)
	driver("cuCtxPushCurrent_v2", context)
	defer driver("cuCtxPopCurrent_v2", 0)
	calls()
}

// usedMemory is that of all processes.
func usedMemory() int {
	var free, total int
	withDriver(func() { driver("cuMemGetInfo_v2", uintptr(unsafe.Pointer(&free)), uintptr(unsafe.Pointer(&total))) })
	return total - free
}

func fillGPU(t *testing.T) {
	for size := 1 << 40; size >= 16<<20; {
		b, err := cuda.Allocate(0, size)
		if err != nil {
			require.ErrorIs(t, err, syscall.ENOMEM)
			size /= 2
			continue
		}
		t.Cleanup(func() { require.NoError(t, b.Close()) })
	}
}

func TestBuffer(t *testing.T) {
	t.Log(must(cuda.Devices()))
	b := must(cuda.Allocate(0, 1000))
	got := stretch{Len: 1001}.pattern()
	n, err := b.ReadAt(got, 0)
	require.ErrorIs(t, err, io.EOF)
	require.Equal(t, make([]byte, 1000), got[:n])
	_, err = b.WriteAt(got, 0)
	require.ErrorIs(t, err, ucs.ErrInvalid)
	_, err = b.ReadAt(got, -1)
	require.ErrorIs(t, err, ucs.ErrInvalid)
	_, err = cuda.Allocate(99, 1)
	require.ErrorIs(t, err, ucs.ErrInvalid)
	_, err = cuda.Allocate(0, 0)
	require.ErrorIs(t, err, ucs.ErrInvalid)

	_, err = ucp.RegisterGPU(b, ucp.RemoteAll)
	require.ErrorIs(t, err, ucs.ErrInvalid)
	m := must(ucp.RegisterGPU(b, readWrite))
	require.Nil(t, m.Bytes())
	_, err = ucp.RegisterGPU(b, readWrite)
	require.ErrorIs(t, err, ucs.ErrBusy)
	require.ErrorIs(t, b.Close(), ucs.ErrBusy)
	require.NoError(t, m.Close())
	_, err = b.ReadAt(got, 0)
	require.ErrorIs(t, err, ucs.ErrClosed)
	require.NoError(t, b.Close())
}

func TestAdoptRefusesWhatAKernelCouldNotReach(t *testing.T) {
	const size, page = 1000, 2 << 20
	var plain, pinned, managed, foreign, reserved, allocation, context uintptr
	withDriver(func() {
		driver("cuMemAlloc_v2", uintptr(unsafe.Pointer(&plain)), size)
		driver("cuMemHostAlloc", uintptr(unsafe.Pointer(&pinned)), size, 0)
		driver("cuMemAllocManaged", uintptr(unsafe.Pointer(&managed)), size, 1)
		// Three pages of addresses, with a hole in the middle and the last one read-only.
		driver("cuMemAddressReserve", uintptr(unsafe.Pointer(&reserved)), 3*page, 0, 0, 0)
		for i, flags := range map[uintptr]int32{0: 3, 2: 1} {
			properties, access := [8]int32{1, 0, 1}, [3]int32{1, 0, flags}
			driver("cuMemCreate", uintptr(unsafe.Pointer(&allocation)), page, uintptr(unsafe.Pointer(&properties)), 0)
			driver("cuMemMap", reserved+i*page, page, 0, allocation, 0)
			driver("cuMemSetAccess", reserved+i*page, page, uintptr(unsafe.Pointer(&access)), 1)
		}
		driver("cuCtxCreate_v2", uintptr(unsafe.Pointer(&context)), 0, 0)
		driver("cuMemAlloc_v2", uintptr(unsafe.Pointer(&foreign)), size)
		driver("cuCtxPopCurrent_v2", 0)
	})
	defer driver("cuCtxDestroy_v2", context)
	for name, c := range map[string]struct {
		pointer uintptr
		size    int
		want    error
	}{
		"all of an allocation": {plain, size, nil},
		"its end":              {plain + 7, size - 7, nil},
		"one byte more":        {plain + 7, size - 6, ucs.ErrInvalid},
		"no bytes":             {plain, 0, ucs.ErrInvalid},
		"nil":                  {0, 1, ucs.ErrInvalid},
		"Go's memory":          {uintptr(unsafe.Pointer(t)), 1, ucs.ErrInvalid},
		"pinned memory":        {pinned, size, ucs.ErrInvalid},
		"managed memory":       {managed, size, ucs.ErrInvalid},
		"another context's":    {foreign, size, ucs.ErrInvalid},
		"a mapping":            {reserved, page, nil},
		"into a hole":          {reserved, page + 1, ucs.ErrInvalid},
		"a read-only mapping":  {reserved + 2*page, page, ucs.ErrInvalid},
	} {
		_, err := cuda.Adopt(c.pointer, c.size)
		t.Log(name, "gives", err)
		if !errors.Is(err, c.want) {
			t.Errorf("%s gives %v, not %v", name, err, c.want)
		}
	}
}
