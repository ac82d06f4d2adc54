package cuda

import (
	"errors"
	"fmt"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucs"
)

// A Device describes a GPU.
type Device struct {
	// Index is the GPU's number in this process, which CUDA_VISIBLE_DEVICES affects.
	Index int
	Name  string
	// Bus is its PCI address.
	Bus string
	// Memory is its size in bytes.
	Memory int
	// Driver is the version of CUDA that its driver supports, such as "13.0".
	Driver string
}

// Devices lists the GPUs. If there are none, its error says why.
func Devices() ([]Device, error) {
	all, err := gpus()
	if err != nil {
		return nil, err
	}
	devices := make([]Device, len(all))
	for i, g := range all {
		devices[i] = g.Device
	}
	return devices, nil
}

// A gpu is a device.Device. It lasts as long as the process.
type gpu struct {
	Device
	handle uintptr

	mu      sync.Mutex
	context uintptr // the primary one, once it has been needed
	kernel  uintptr
	stages  [][]byte // that are not lent

	streams chan *stream // that are not in use
}

var gpus = sync.OnceValues(func() ([]*gpu, error) {
	all, err := findGPUs()
	if err != nil {
		return nil, fmt.Errorf("cuda: %w: there is no usable GPU: %w", errors.ErrUnsupported, err)
	}
	return all, nil
})

func findGPUs() ([]*gpu, error) {
	if err := loadLibrary("libcuda.so.1"); err != nil {
		return nil, err
	}
	if err := cuInit.call(0); err != nil {
		return nil, err
	}
	count, countErr := cuDeviceGetCount.get()
	version, versionErr := cuDriverGetVersion.get()
	if err := errors.Join(countErr, versionErr); err != nil {
		return nil, err
	}
	if count == 0 {
		return nil, errors.New("the driver has found none")
	}
	all := make([]*gpu, count)
	for i := range all {
		g := &gpu{Device: Device{Index: i, Driver: fmt.Sprintf("%d.%d", version/1000, version%1000/10)}, streams: newStreams()}
		if err := g.describe(); err != nil {
			return nil, err
		}
		all[i] = g
	}
	return all, nil
}

func (g *gpu) describe() (err error) {
	g.handle, err = cuDeviceGet.get(uintptr(g.Index))
	if err != nil {
		return err
	}
	var name, bus [256]byte
	size, err := cuDeviceTotalMem.get(g.handle)
	err = errors.Join(err,
		cuDeviceGetName.call(uintptr(unsafe.Pointer(&name)), uintptr(len(name)), g.handle),
		cuDeviceGetPCIBusID.call(uintptr(unsafe.Pointer(&bus)), uintptr(len(bus)), g.handle))
	g.Name, g.Bus, g.Memory = unix.ByteSliceToString(name[:]), unix.ByteSliceToString(bus[:]), int(size)
	return err
}

func findGPU(index int) (*gpu, error) {
	all, err := gpus()
	if err != nil {
		return nil, err
	}
	if index < 0 || index >= len(all) {
		return nil, fmt.Errorf("cuda: %w: there is no GPU %d: this process has %d", ucs.ErrInvalid, index, len(all))
	}
	return all[index], nil
}

func (g *gpu) Ordinal() int { return g.Index }

func (g *gpu) has(attribute uintptr) bool {
	value, err := cuDeviceGetAttribute.get(attribute, g.handle)
	return err == nil && value != 0
}

// primaryContext starts the context on first use, since that takes time and GPU memory.
func (g *gpu) primaryContext() (_ uintptr, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.context == 0 {
		g.context, err = cuDevicePrimaryCtxRetain.get(g.handle)
	}
	return g.context, err
}

// inContext runs calls with the GPU's context current. That is a property of the thread, so
// the goroutine must stay on it, and whatever context another library has there is put back.
func (g *gpu) inContext(calls func() error) error {
	context, err := g.primaryContext()
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := cuCtxPushCurrent.call(context); err != nil {
		return err
	}
	return errors.Join(calls(), cuCtxPopCurrent.call(0))
}
