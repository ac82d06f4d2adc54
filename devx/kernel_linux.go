package devx

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5ib"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// List returns the machine's mlx5 devices by name.
func List() ([]DeviceInfo, error) {
	all, err := uverbs.List()
	var devices []DeviceInfo
	for _, d := range all {
		if d.Driver == mlx5ib.DriverName {
			devices = append(devices, DeviceInfo{d.Name, d.Err})
		}
	}
	return devices, err
}

// OpenKernel opens one of the devices that [List] names.
func OpenKernel(name string, mode Mode) (*Device, error) {
	dev, err := uverbs.Find(name)
	if err != nil {
		return nil, err
	}
	if dev.Driver != mlx5ib.DriverName {
		return nil, fmt.Errorf("devx: %s has the driver %s, not mlx5: %w", name, dev.Driver, errors.ErrUnsupported)
	}
	return opener(func(devx bool) (Driver, error) {
		ctx, err := mlx5ib.Open(dev, devx)
		switch {
		case err != nil:
			return nil, err
		case devx:
			return &devxDriver{kernel: newKernel(ctx), counterSets: map[uint32]uint32{}}, nil
		}
		return newVerbsDriver(newKernel(ctx))
	}).inMode(mode)
}

// kernel is the part of a [Driver] that is the same with DEVX and without.
type kernel struct {
	ctx *mlx5ib.Context

	mu      sync.Mutex
	objects map[Handle]*kernelObject
	last    Handle
}

type kernelObject struct {
	handle  uint32 // the kernel's
	destroy func() error
	mapping []byte // which keeps the context alive until it is unmapped

	// For the verbs driver.
	token    uint64 // names the object in events; 0 is the device
	datagram bool
}

func newKernel(ctx *mlx5ib.Context) *kernel {
	return &kernel{ctx: ctx, objects: map[Handle]*kernelObject{}}
}

func (k *kernel) add(o *kernelObject) Handle {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.last++
	k.objects[k.last] = o
	return k.last
}

// addVerbs records an object of one of the core's types.
func (k *kernel) addVerbs(kind uverbs.Kind, handle uint32) Handle {
	return k.add(&kernelObject{handle: handle, destroy: func() error { return k.ctx.Destroy(kind, handle) }})
}

// noKernelHandle is one that the kernel refuses.
const noKernelHandle = ^uint32(0)

func (k *kernel) object(h Handle) *kernelObject {
	k.mu.Lock()
	defer k.mu.Unlock()
	if o := k.objects[h]; o != nil {
		return o
	}
	return &kernelObject{handle: noKernelHandle, destroy: func() error { return unix.ENOENT }}
}

func (k *kernel) handle(h Handle) uint32 { return k.object(h).handle }

func (k *kernel) Destroy(h Handle) error {
	o := k.object(h)
	// EIO means that the device was unplugged or reset, which destroyed it all.
	if err := o.destroy(); err != nil && (!errors.Is(err, unix.EIO) || !k.disassociated()) {
		return err
	}
	k.mu.Lock()
	delete(k.objects, h)
	k.mu.Unlock()
	return o.unmap()
}

// disassociated tells the kernel's EIO from a firmware status that maps to it.
func (k *kernel) disassociated() bool {
	_, err := k.ctx.QueryDevice(uverbs.DriverData{})
	return errors.Is(err, unix.EIO)
}

func (o *kernelObject) unmap() error {
	if o.mapping == nil {
		return nil
	}
	return os.NewSyscallError("munmap", unix.Munmap(o.mapping))
}

func (k *kernel) Close() error {
	k.mu.Lock()
	defer k.mu.Unlock()
	var err error
	for _, o := range k.objects {
		err = errors.Join(err, o.unmap())
	}
	clear(k.objects)
	return errors.Join(err, k.ctx.Close())
}

func (k *kernel) AllocPD() (Handle, uint32, error) {
	handle, pdn, err := k.ctx.AllocPD()
	if err != nil {
		return NoHandle, 0, err
	}
	return k.addVerbs(uverbs.PD, handle), pdn, nil
}

func (k *kernel) AllocUAR(kind UARKind) (Handle, uint32, []byte, error) {
	u, err := k.ctx.AllocUAR(kind == BlueFlame)
	if err != nil {
		return NoHandle, 0, nil, err
	}
	return k.add(&kernelObject{mapping: u.Page, destroy: func() error { return k.ctx.DestroyUAR(u) }}), u.ID, u.Page, nil
}

func (k *kernel) RegisterMemory(pd Handle, b []byte, addr uint64, access Access) (Handle, uint32, error) {
	if b == nil {
		return k.addKey(k.ctx.RegImplicitMR(k.handle(pd), uint32(access)))
	}
	return k.addKey(k.ctx.RegMR(k.handle(pd), mem.Addr(b), uint64(len(b)), addr, uint32(access)))
}

func (k *kernel) RegisterDMABuf(pd Handle, fd int, offset, size, addr uint64, access Access) (Handle, uint32, error) {
	return k.addKey(k.ctx.RegDMABuf(k.handle(pd), fd, offset, size, addr, uint32(access)))
}

func (k *kernel) Prefetch(pd Handle, key uint32, addr uint64, n int, write bool) error {
	return k.ctx.Prefetch(k.handle(pd), key, addr, uint64(n), write)
}

func (k *kernel) addKey(mr abi.RegMRResp, err error) (Handle, uint32, error) {
	if err != nil {
		return NoHandle, 0, err
	}
	return k.addVerbs(uverbs.MR, mr.MRHandle), mr.LKey, nil
}

// The core's numbers for device memory.
const (
	objectMR, methodRegisterDM            = 7, 0
	objectDM, methodAllocDM, methodFreeDM = 14, 0, 1
)

func (k *kernel) AllocDeviceMemory(pd Handle, size int) (Handle, uint32, []byte, error) {
	const logAlignment, zeroBased = 6, 1 << 5
	var (
		dm, mr, key, rkey uint32
		start             uint64
		pageIndex         uint16
	)
	if err := k.ctx.Call(objectDM, methodAllocDM, uverbs.New(0, &dm), uverbs.Uint64(1, uint64(size)), uverbs.Uint32(2, logAlignment),
		uverbs.Out(mlx5ib.Private, abi.Bytes(&start)), uverbs.Out(mlx5ib.Private+1, abi.Bytes(&pageIndex))); err != nil {
		return NoHandle, 0, nil, err
	}
	free := func() error { return k.ctx.Call(objectDM, methodFreeDM, uverbs.Handle(0, dm)) }
	if err := k.ctx.Call(objectMR, methodRegisterDM, uverbs.New(0, &mr), uverbs.Uint64(1, 0), uverbs.Uint64(2, uint64(size)),
		uverbs.Handle(3, k.handle(pd)), uverbs.Uint32(4, uint32(LocalWrite)|zeroBased), uverbs.Handle(5, dm),
		uverbs.Out(6, abi.Bytes(&key)), uverbs.Out(7, abi.Bytes(&rkey))); err != nil {
		return NoHandle, 0, nil, errors.Join(err, free())
	}
	o := &kernelObject{destroy: func() error {
		if err := k.ctx.Destroy(uverbs.MR, mr); err != nil {
			return err
		}
		return free()
	}}
	var err error
	o.mapping, err = k.mapDeviceMemory(pageIndex, size)
	if err != nil {
		return NoHandle, 0, nil, errors.Join(err, o.destroy())
	}
	end := int(start) + size
	return k.add(o), key, o.mapping[start:end:end], nil
}

func (k *kernel) mapDeviceMemory(pageIndex uint16, size int) ([]byte, error) {
	const command = 8 // sits between the two bytes of the index
	page := os.Getpagesize()
	offset := uint64(pageIndex>>8)<<16 | command<<8 | uint64(pageIndex&0xff)
	return k.ctx.Mmap(offset*uint64(page), (size+page-1)/page*page, unix.PROT_READ|unix.PROT_WRITE)
}

func (k *kernel) Port(num int) (PortAttr, error) { return k.ctx.QueryPort(uint8(num)) }

func (k *kernel) ResolveMAC(pd Handle, route Route) ([6]byte, error) {
	ah, mac, err := k.ctx.CreateAH(k.handle(pd), &route)
	if err != nil {
		return mac, err
	}
	return mac, k.ctx.Destroy(uverbs.AH, ah)
}
