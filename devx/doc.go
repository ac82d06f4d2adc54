// Package devx drives the firmware of an mlx5 device (ConnectX-5 and later)
// through the DEVX interface, without cgo.
package devx
