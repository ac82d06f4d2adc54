//go:build !race

package mlx5sim

// dmaCopy is copy, for memory that software shares with the device.
func dmaCopy(dst, src []byte) int { return copy(dst, src) }
