package cuda

import (
	"fmt"
	"structs"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ucs"
)

// This file has what the package uses of the driver's API, as cuda.h declares it.

// A function is one of the driver's, under the name of the version that cuda.h selects.
type function struct {
	name     string
	address  uintptr
	optional bool // an older driver lacks it, and its address is then zero
}

var functions []*function

func declare(name string) *function {
	f := &function{name: name}
	functions = append(functions, f)
	return f
}

func declareOptional(name string) *function {
	f := declare(name)
	f.optional = true
	return f
}

var (
	cuInit             = declare("cuInit")
	cuGetErrorString   = declare("cuGetErrorString")
	cuDriverGetVersion = declare("cuDriverGetVersion")

	cuDeviceGetCount     = declare("cuDeviceGetCount")
	cuDeviceGet          = declare("cuDeviceGet")
	cuDeviceGetName      = declare("cuDeviceGetName")
	cuDeviceGetPCIBusID  = declare("cuDeviceGetPCIBusId")
	cuDeviceGetAttribute = declare("cuDeviceGetAttribute")
	cuDeviceTotalMem     = declare("cuDeviceTotalMem_v2")

	cuDevicePrimaryCtxRetain    = declare("cuDevicePrimaryCtxRetain")
	cuCtxPushCurrent            = declare("cuCtxPushCurrent_v2")
	cuCtxPopCurrent             = declare("cuCtxPopCurrent_v2")
	cuCtxGetStreamPriorityRange = declare("cuCtxGetStreamPriorityRange")

	cuMemGetAllocationGranularity  = declare("cuMemGetAllocationGranularity")
	cuMemCreate                    = declare("cuMemCreate")
	cuMemRelease                   = declare("cuMemRelease")
	cuMemAddressReserve            = declare("cuMemAddressReserve")
	cuMemAddressFree               = declare("cuMemAddressFree")
	cuMemMap                       = declare("cuMemMap")
	cuMemUnmap                     = declare("cuMemUnmap")
	cuMemSetAccess                 = declare("cuMemSetAccess")
	cuMemExportToShareableHandle   = declare("cuMemExportToShareableHandle")
	cuMemImportFromShareableHandle = declare("cuMemImportFromShareableHandle")
	cuMemGetHandleForAddressRange  = declareOptional("cuMemGetHandleForAddressRange")
	cuMemHostAlloc                 = declare("cuMemHostAlloc")
	cuMemFreeHost                  = declare("cuMemFreeHost")
	cuPointerGetAttribute          = declare("cuPointerGetAttribute")

	cuStreamCreateWithPriority = declare("cuStreamCreateWithPriority")
	cuStreamSynchronize        = declare("cuStreamSynchronize")
	cuMemcpyAsync              = declare("cuMemcpyAsync")
	cuMemsetD8Async            = declare("cuMemsetD8Async")
	cuModuleLoadData           = declare("cuModuleLoadData")
	cuModuleGetFunction        = declare("cuModuleGetFunction")
	cuLaunchKernel             = declare("cuLaunchKernel")
)

// A result is a CUresult.
type result uint32

const (
	success             result = 0
	errorOutOfMemory    result = 2
	errorNotInitialized result = 3
)

// Values of CUdevice_attribute.
const (
	attributeVirtualMemory  = 102
	attributeFileDescriptor = 103
	attributeVirtualRDMA    = 110
	attributeDMABuf         = 124
)

// Values of CUpointer_attribute.
const (
	pointerContext     = 1
	pointerMemoryType  = 2
	pointerIsManaged   = 8
	pointerOrdinal     = 9
	pointerRangeStart  = 11
	pointerRangeSize   = 12
	pointerAccessFlags = 16
	pointerMappingSize = 18
	pointerMappingBase = 19
)

// Values of the other enumerations and flags.
const (
	memoryTypeDevice     = 2
	allocationPinned     = 1
	handleFileDescriptor = 1
	rangeHandleDMABuf    = 1
	locationDevice       = 1
	accessReadWrite      = 3
	granularityMinimum   = 0
	hostPortable         = 1
	hostDeviceMap        = 2
	streamNonBlocking    = 1
)

// A location is a CUmemLocation.
type location struct {
	_        structs.HostLayout
	kind, id int32
}

// allocationProperties are a CUmemAllocationProp.
type allocationProperties struct {
	_                 structs.HostLayout
	kind, handleTypes int32
	location          location
	_                 uintptr // for Windows
	_                 uint8   // compression
	rdmaCapable       bool
	_                 [6]byte
}

// An accessDescription is a CUmemAccessDesc.
type accessDescription struct {
	_        structs.HostLayout
	location location
	flags    int32
}

// call calls the function. A pointer must be converted to uintptr in the call itself, which
// moves what it points to off the stack.
//
//go:uintptrescapes
func (f *function) call(args ...uintptr) error {
	r := invoke(f.address, args)
	if r == success {
		return nil
	}
	kind := ucs.ErrDevice
	if r == errorOutOfMemory {
		kind = syscall.ENOMEM
	}
	return fmt.Errorf("%w: %s: %v", kind, f.name, r)
}

func (r result) String() string {
	var text *byte
	if r.describe(uintptr(unsafe.Pointer(&text))) != success {
		return fmt.Sprintf("CUDA error %d", uint32(r))
	}
	return fmt.Sprintf("%s (CUDA error %d)", unix.BytePtrToString(text), uint32(r))
}

//go:uintptrescapes
func (r result) describe(text uintptr) result {
	return invoke(cuGetErrorString.address, []uintptr{uintptr(r), text})
}

// get calls a function whose first parameter is where it stores a number or a handle. Those
// of fewer than 8 bytes come out right too, since the machine is little-endian.
//
//go:uintptrescapes
func (f *function) get(args ...uintptr) (uintptr, error) {
	var value uintptr
	err := f.getInto(uintptr(unsafe.Pointer(&value)), args)
	return value, err
}

//go:uintptrescapes
func (f *function) getInto(value uintptr, args []uintptr) error {
	return f.call(append([]uintptr{value}, args...)...)
}

// allocatePinned returns n values in host memory that every GPU can reach. It needs a context.
func allocatePinned[T any](n int) ([]T, error) {
	var first *T
	err := cuMemHostAlloc.call(uintptr(unsafe.Pointer(&first)), uintptr(n)*unsafe.Sizeof(*first), hostPortable|hostDeviceMap)
	if err != nil {
		return nil, err
	}
	return unsafe.Slice(first, n), nil
}
