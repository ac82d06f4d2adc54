//go:build !linux

package ucp

import "github.com/gouct/gouct/uct"

// DefaultTransports returns the transports of a Config that names none, best first.
func DefaultTransports() []uct.Transport { return nil }

func (*Config) preferDC() {}
