package mlx5hw

import "golang.org/x/sys/cpu"

var hasWideStores = cpu.X86.HasAVX

// x86 keeps stores to ordinary memory in order, and loads too, and Go's
// compiler moves neither across the atomic load of a CQE's owner.

func toDeviceBarrier() {}

func fromDeviceBarrier() {}
