package mlx5hw

import "golang.org/x/sys/cpu"

// Post uses AVX and MOVBE, which came with AVX2.
var canPost = cpu.X86.HasAVX2

// x86 keeps stores to ordinary memory in order, and loads too, and Go's
// compiler moves neither across the atomic load of a CQE's owner.

func toDeviceBarrier() {}

func fromDeviceBarrier() {}
