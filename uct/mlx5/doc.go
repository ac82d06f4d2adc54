// Package mlx5 is the direct data path of NVIDIA ConnectX adapters: it builds
// work queue entries in the mapped send queues, rings the doorbells and polls
// the completion queues, with no system call and no cgo.
//
// [Transport] is rc_mlx5, [DC] is dc_mlx5 and [UD] is ud_mlx5.
// Each runs on a card through the kernel, or on package
// mlx5sim's software model through [Hardware.Sim]; the code is the same. It has
// been checked against the model and Linux's mlx5 driver, but has not run on a
// physical card.
package mlx5
