//go:build !linux

package liveness

import "time"

func stateOf(int) state { return state{} }

// Prepare does nothing here.
func Prepare(int, time.Duration) {}

// LimitHandshake does nothing here.
func LimitHandshake(int, time.Duration) {}
