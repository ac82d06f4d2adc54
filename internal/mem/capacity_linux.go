package mem

import "sync"

// Capacity returns the memory of the machine, or the limit of the process's cgroup if that
// is scarcer, as they were at the first call.
var Capacity = sync.OnceValue(func() uint64 {
	least, _ := scarcest(root, 0) // what could not be read is no limit
	return uint64(least.size)
})
