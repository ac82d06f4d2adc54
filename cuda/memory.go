package cuda

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"syscall"
	"unsafe"

	"github.com/gouct/gouct/internal/device"
)

// Memory comes from the driver's virtual memory calls rather than from cuMemAlloc. An
// allocation of theirs shares its pages with no other, and lives until the last process has
// unmapped it. So a peer that maps it sees nothing else, and survives its owner's exit.

func (g *gpu) location() location { return location{kind: locationDevice, id: int32(g.Index)} }

// pages returns how to allocate size bytes, and the size in whole pages.
func (g *gpu) pages(size int) (*allocationProperties, uintptr, error) {
	if !g.has(attributeVirtualMemory) {
		return nil, 0, fmt.Errorf("%w: GPU %d has no virtual memory management", errors.ErrUnsupported, g.Index)
	}
	properties := &allocationProperties{kind: allocationPinned, location: g.location(), rdmaCapable: g.has(attributeVirtualRDMA)}
	if g.has(attributeFileDescriptor) {
		properties.handleTypes = handleFileDescriptor
	}
	page, err := cuMemGetAllocationGranularity.get(uintptr(unsafe.Pointer(properties)), granularityMinimum)
	if err != nil {
		return nil, 0, err
	}
	return properties, (uintptr(size) + page - 1) / page * page, nil
}

func (g *gpu) Allocate(size int) (region *device.Region, err error) {
	if size > g.Memory {
		return nil, fmt.Errorf("%w: the GPU has %d bytes in all", syscall.ENOMEM, g.Memory)
	}
	err = g.onStream(func(s *stream) error {
		properties, whole, err := g.pages(size)
		if err != nil {
			return err
		}
		allocation, err := cuMemCreate.get(whole, uintptr(unsafe.Pointer(properties)), 0)
		if err != nil {
			return err
		}
		region, err = g.mapAllocation(allocation, size, whole)
		if err != nil {
			return err
		}
		if properties.handleTypes != 0 {
			region.Export = func() (*os.File, error) { return g.export(allocation) }
		}
		return cuMemsetD8Async.call(uintptr(region.Address), 0, whole, s.handle)
	})
	if err != nil {
		return nil, errors.Join(err, region.Close())
	}
	return region, nil
}

func (g *gpu) export(allocation uintptr) (*os.File, error) {
	return g.newFile(cuMemExportToShareableHandle, allocation, handleFileDescriptor, 0)
}

func (g *gpu) ExportDMABuf(address uint64, size int) (*os.File, error) {
	if cuMemGetHandleForAddressRange.address == 0 || !g.has(attributeDMABuf) {
		return nil, fmt.Errorf("cuda: %w: the driver exports no dma-bufs of GPU %d", errors.ErrUnsupported, g.Index)
	}
	file, err := g.newFile(cuMemGetHandleForAddressRange, uintptr(address), uintptr(size), rangeHandleDMABuf, 0)
	if err != nil {
		return nil, fmt.Errorf("cuda: export %d bytes of GPU %d as a dma-buf: %w", size, g.Index, err)
	}
	return file, nil
}

// newFile calls a function that gives a descriptor for some of the GPU's memory.
func (g *gpu) newFile(f *function, args ...uintptr) (file *os.File, err error) {
	err = g.inContext(func() error {
		syscall.ForkLock.RLock() // a child that inherited the file would keep the memory
		defer syscall.ForkLock.RUnlock()
		fd, err := f.get(args...)
		if err == nil {
			syscall.CloseOnExec(int(fd))
			file = os.NewFile(fd, "GPU memory")
		}
		return err
	})
	return file, err
}

func (g *gpu) Import(file *os.File, size int) (region *device.Region, err error) {
	err = g.inContext(func() error {
		_, whole, err := g.pages(size)
		if err != nil {
			return err
		}
		allocation, err := cuMemImportFromShareableHandle.get(file.Fd(), handleFileDescriptor)
		runtime.KeepAlive(file)
		if err != nil {
			return err
		}
		region, err = g.mapAllocation(allocation, size, whole)
		return err
	})
	return region, err
}

// mapAllocation takes over an allocation, and gives it an address. It needs the context.
func (g *gpu) mapAllocation(allocation uintptr, size int, whole uintptr) (*device.Region, error) {
	address, err := cuMemAddressReserve.get(whole, 0, 0, 0)
	if err != nil {
		return nil, errors.Join(err, cuMemRelease.call(allocation))
	}
	release := func() error { return errors.Join(cuMemAddressFree.call(address, whole), cuMemRelease.call(allocation)) }
	if err := cuMemMap.call(address, whole, 0, allocation, 0); err != nil {
		return nil, errors.Join(err, release())
	}
	unmap := func() error { return errors.Join(cuMemUnmap.call(address, whole), release()) }
	access := accessDescription{location: g.location(), flags: accessReadWrite}
	if err := cuMemSetAccess.call(address, whole, uintptr(unsafe.Pointer(&access)), 1); err != nil {
		return nil, errors.Join(err, unmap())
	}
	return &device.Region{Device: g, Address: uint64(address), Len: size, Free: func() error { return g.inContext(unmap) }}, nil
}

// maxIdleStages bounds the pinned memory that is kept, because pinning it takes milliseconds.
const maxIdleStages = 16

func (g *gpu) Stage() (stage []byte, err error) {
	g.mu.Lock()
	if last := len(g.stages) - 1; last >= 0 {
		stage, g.stages = g.stages[last], g.stages[:last]
	}
	g.mu.Unlock()
	if stage != nil {
		return stage, nil
	}
	err = g.inContext(func() (err error) {
		stage, err = allocatePinned[byte](device.StageSize)
		return err
	})
	return stage, err
}

func (g *gpu) Unstage(stage []byte) {
	g.mu.Lock()
	keep := len(g.stages) < maxIdleStages
	if keep {
		g.stages = append(g.stages, stage)
	}
	g.mu.Unlock()
	if !keep {
		// It fails only with the context, which the next copy reports.
		_ = g.inContext(func() error { return cuMemFreeHost.call(uintptr(unsafe.Pointer(&stage[0]))) })
	}
}
