//go:build amd64 || arm64

// Package prefetch asks the processor for cache lines that another core has, before they
// are needed. It never faults.
package prefetch

// ToRead starts loading every stride'th byte of b.
//
//go:noescape
func ToRead(b []byte, stride uint64)

// ToWrite starts taking the cache lines of b from other cores.
//
//go:noescape
func ToWrite(b []byte)
