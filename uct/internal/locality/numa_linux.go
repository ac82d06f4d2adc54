package locality

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// IsNear reports whether this process may run on a CPU of the NUMA node.
func IsNear(node int) bool {
	var allowed unix.CPUSet
	if unix.SchedGetaffinity(os.Getpid(), &allowed) != nil {
		return true // so that no node is preferred
	}
	entries, _ := os.ReadDir(fmt.Sprintf("/sys/devices/system/node/node%d", node)) // an absent node has no CPUs
	for _, e := range entries {
		if cpu, err := strconv.Atoi(strings.TrimPrefix(e.Name(), "cpu")); err == nil && allowed.IsSet(cpu) {
			return true
		}
	}
	return false
}
