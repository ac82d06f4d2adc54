//go:build race

package ucp

import "sync/atomic"

// The race detector does not see bytes cross a link. As package syscall does for sockets,
// these tell it that what came before any write comes before any later read.

var linkOrder atomic.Uint64

func raceRelease() { linkOrder.Add(1) }
func raceAcquire() { linkOrder.Load() }
