//go:build !linux

package fabric

func lockableMemory() uint64 { return 0 }
