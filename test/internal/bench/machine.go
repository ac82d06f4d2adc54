package bench

import (
	"fmt"
	"os"
	"regexp"
	"runtime"
)

// Machine says what the figures were measured on.
func Machine() string {
	// What cannot be read is reported as unknown.
	cpus, _ := os.ReadFile("/proc/cpuinfo")
	kernel, _ := os.ReadFile("/proc/sys/kernel/osrelease")
	return fmt.Sprintf("%s with %d CPUs, Linux %s, %s", Find(`model name\s*: (.*)`, cpus), runtime.NumCPU(),
		Find(`([\d.]+)`, kernel), runtime.Version())
}

// Find returns what the pattern's group matches in text, or "(unknown)".
func Find(pattern string, text []byte) string {
	if match := regexp.MustCompile(pattern).FindSubmatch(text); match != nil {
		return string(match[1])
	}
	return "(unknown)"
}
