// Package ring is the link between two processes of one host: a ring of shared memory
// in each direction, and a unix socket beside them.
//
// Bytes go through the rings alone. The socket wakes a side that has gone to sleep,
// passes descriptors, and tells each side when the other's process has ended.
package ring

import (
	"fmt"

	"github.com/gouct/gouct/ucs"
)

// The reasons why a peer cannot share memory with this process.
var (
	ErrOtherHost      = fmt.Errorf("%w: it runs on another host", ucs.ErrUnreachable)
	ErrOtherNamespace = fmt.Errorf("%w: it is in another network namespace, and the two share no shm Directory", ucs.ErrUnreachable)
	ErrOtherUser      = fmt.Errorf("%w: it runs as another user, and shm's AnyUser is not set", ucs.ErrUnreachable)
)

// Config says which peers may share memory with this process.
type Config struct {
	// Directory, if set, holds sockets that reach peers in other network namespaces.
	Directory string
	// AnyUser lets in the processes of other users that have set it too.
	AnyUser bool
	// NoReuse gives each connection a new link.
	NoReuse bool
}
