package mlx5hw

// x86 keeps stores to ordinary memory in order, and loads too, and Go's
// compiler moves neither across the atomic load of a CQE's owner.

func toDeviceBarrier() {}

func fromDeviceBarrier() {}
