// Package devx drives the firmware of an mlx5 device (ConnectX-5 and later)
// through the DEVX interface, without cgo.
//
// It makes the objects that a data path needs and hands over their queues,
// doorbell records and registers as byte slices; it posts and polls nothing
// itself. A [Device] runs on a [Driver]: the kernel, or package mlx5sim.
//
// A request that is malformed or beyond the device's [Caps] gives ucs.ErrInvalid,
// and one that the kernel or the firmware refuses an [*Error].
//
// A Device is safe for concurrent use, and each object is for one goroutine at
// a time. A constructor that fails leaves nothing behind. Close objects before
// those that they were made from, or let [Device.Close] do so. An object's
// slices are unmapped or reused when it closes, and must not be touched again.
package devx
