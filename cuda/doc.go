// Package cuda gives ucp and ucx the memory of NVIDIA GPUs, without cgo.
//
// [Allocate] returns new memory, and [Adopt] wraps memory that another library has allocated.
// Pass either [Buffer] to ucp.RegisterGPU, or to the method of that name in ucx or nixl.
//
// The package loads the driver's libcuda.so.1 when it is first used. Where there is no driver
// or no GPU, its functions return an error that says so and matches errors.ErrUnsupported. A
// program that imports it needs the C library's dynamic loader, unless it is built with the
// tag nocuda, which leaves GPUs out.
//
// Copies run in each GPU's primary context, which the CUDA runtime and PyTorch use too, on
// streams of their own. They do not wait for the program's kernels: synchronize with those
// before a transfer reads what they write.
package cuda
