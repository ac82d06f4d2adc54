package tcp

import "time"

// These are the constants that were chosen by measuring. docs/performance.md has what
// each gains.
const (
	// holdTime is how soon after a write a frame is part of a burst, and how long
	// a burst may grow. It is also how long a worker polls before its
	// sockets leave the event sets. It is several times what a system call costs, so that
	// either takes only a small share of the time.
	holdTime = 20 * time.Microsecond
	// directBytes is the payload from which a copy costs more than a system call.
	directBytes = 48 << 10
)
