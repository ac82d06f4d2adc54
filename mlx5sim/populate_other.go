//go:build !linux

package mlx5sim

func populate(uint64, uint64, bool) bool { return false }
func canPopulate() bool                  { return false }
