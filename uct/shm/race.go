//go:build linux && race

package shm

import "sync/atomic"

// The race detector ignores mapped memory. Within one process, this word shows
// it that sending a message comes before receiving it.
var raceEdge atomic.Uint32

func raceSent()     { raceEdge.Add(1) }
func raceReceived() { raceEdge.Load() }
