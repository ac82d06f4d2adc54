// Package devx creates queues and other objects on an NVIDIA ConnectX-5 or later card,
// without cgo. It uses DEVX, the Linux interface through which a program sends commands
// directly to the card's firmware. It is for people who write their own data path, as
// package uct/mlx5 does.
//
// The package hands over each object's queues, doorbell records and registers as byte
// slices, and does not post or poll anything itself. A [Device] runs on a [Driver], which
// is either the kernel or the software model in package mlx5sim. The names are those of
// the hardware, and docs/glossary.md explains the common ones.
//
// A request that is malformed or exceeds the device's [Caps] gives [ucs.ErrInvalid]. One
// that the kernel or the firmware refuses gives an [*Error].
//
// A Device is safe for concurrent use, but each object is for one goroutine at a time. A
// constructor that fails leaves nothing behind. Close an object before those that it was
// created from, or let [Device.Close] close them all. An object's slices are unmapped or
// reused when it is closed, so do not touch them afterwards.
package devx
