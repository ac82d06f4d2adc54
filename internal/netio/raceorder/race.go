//go:build race

package raceorder

import (
	"os"
	"syscall"
)

// Enabled says that the race detector is on.
const Enabled = true

// Package syscall keeps its order to itself, so joining that takes a real write or read.
var null, _ = syscall.Open(os.DevNull, syscall.O_RDWR|syscall.O_CLOEXEC, 0)

// Release goes before a write.
func Release() { _, _ = syscall.Write(null, nil) }

// Acquire goes after a read.
func Acquire() { _, _ = syscall.Read(null, nil) }
