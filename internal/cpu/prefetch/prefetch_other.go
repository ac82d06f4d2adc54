//go:build !amd64 && !arm64

package prefetch

// ToRead does nothing here.
func ToRead([]byte, uint64) {}

// ToWrite does nothing here.
func ToWrite([]byte) {}
