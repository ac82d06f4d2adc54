package cuda

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/ucs"
)

// Adopt wraps size bytes of GPU memory that another library has allocated, such as a
// PyTorch tensor. They can be any part of a single allocation. That library must not free
// them until the Buffer, or the Memory that has taken it over, is closed. Closing does
// not free them.
func Adopt(pointer uintptr, size int) (*Buffer, error) {
	if _, err := gpus(); err != nil {
		return nil, err
	}
	g, err := owner(pointer, size)
	if err != nil {
		return nil, fmt.Errorf("cuda: %w: adopt %d bytes at %#x: %w", ucs.ErrInvalid, size, pointer, err)
	}
	return &Buffer{gpu: g, region: &device.Region{Device: g, Address: uint64(pointer), Len: size}}, nil
}

// attribute returns zero if the pointer does not have the attribute.
func attribute(pointer, which uintptr) uintptr {
	value, err := cuPointerGetAttribute.get(which, pointer)
	if err != nil {
		return 0
	}
	return value
}

// owner returns the GPU that a range is on. It checks all of it, because a kernel that
// touches a wrong address ruins the context for the whole process.
func owner(pointer uintptr, size int) (*gpu, error) {
	start, length := attribute(pointer, pointerRangeStart), attribute(pointer, pointerRangeSize)
	switch {
	case size <= 0:
		return nil, errors.New("the size must be above zero")
	case attribute(pointer, pointerIsManaged) != 0:
		return nil, errors.New("that is managed memory, which the CPU can touch: register it as a slice")
	case attribute(pointer, pointerMemoryType) != memoryTypeDevice:
		return nil, errors.New("that is not the address of GPU memory in this process")
	case uintptr(size) > start+length-pointer:
		return nil, fmt.Errorf("its allocation ends after %d bytes", start+length-pointer)
	}
	g, err := findGPU(int(attribute(pointer, pointerOrdinal)))
	if err != nil {
		return nil, err
	}
	return g, g.inContext(func() error { return g.checkReach(pointer, pointer+uintptr(size)) })
}

// checkReach looks at each mapping in a range. A range that was reserved with the virtual
// memory calls may have many, and holes between them. It needs the context.
func (g *gpu) checkReach(start, end uintptr) error {
	if context := attribute(start, pointerContext); context != 0 && context != g.context {
		return errors.New("it belongs to another context than the GPU's primary one")
	}
	for at := start; at < end; {
		next := attribute(at, pointerMappingBase) + attribute(at, pointerMappingSize)
		if next <= at || attribute(at, pointerAccessFlags) != accessReadWrite {
			return fmt.Errorf("from byte %d on, it is not mapped for GPU %d to read and write", at-start, g.Index)
		}
		at = next
	}
	return nil
}
