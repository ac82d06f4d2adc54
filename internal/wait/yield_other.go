//go:build !linux

package wait

func yieldThread() {}

func napThread() {}
