//go:build !linux

package liveness

import "time"

func unansweredFor(int) time.Duration { return 0 }

// Prepare does nothing here.
func Prepare(int, time.Duration) {}

// LimitHandshake does nothing here.
func LimitHandshake(int, time.Duration) {}
