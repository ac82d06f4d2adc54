//go:build !linux

package unpaced

func congestion(uintptr) string     { return "" }
func setCongestion(uintptr, string) {}
