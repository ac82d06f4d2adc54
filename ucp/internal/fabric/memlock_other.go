//go:build !linux

package fabric

func lockableMemory() uint64 { return 0 }

func memoryCapacity() uint64 { return 0 }
