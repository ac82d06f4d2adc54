//go:build !linux

package wait

func yieldThread() {}

func napThread() {}

func breathe() bool { return false }
