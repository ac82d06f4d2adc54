//go:build !nocuda

package cuda

import (
	"fmt"
	"runtime"

	"github.com/ebitengine/purego"
)

// loadLibrary finds each of the functions in the driver's library.
func loadLibrary(name string) error {
	// The loader keeps the reason for a failure in the thread, and purego asks for it in a second call.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	library, err := purego.Dlopen(name, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return fmt.Errorf("NVIDIA's driver is not installed: %w", err)
	}
	for _, f := range functions {
		f.address, err = purego.Dlsym(library, f.name)
		if err != nil && !f.optional {
			return fmt.Errorf("NVIDIA's driver is too old: %w", err)
		}
	}
	return nil
}

// invoke calls a C function that returns a CUresult.
func invoke(address uintptr, args []uintptr) result {
	r, _, _ := purego.SyscallN(address, args...)
	return result(r)
}
