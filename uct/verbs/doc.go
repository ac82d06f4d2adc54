// Package verbs has the transports that run on package ibv, and so on every
// device that it drives, Soft-RoCE included. On a ConnectX, package mlx5 is
// faster and has more atomics.
package verbs
