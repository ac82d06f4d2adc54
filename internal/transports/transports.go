// Package transports lists every transport with its default settings, for the
// commands. Each transport adds itself from a file of its own.
package transports

import (
	"cmp"
	"slices"

	"github.com/gouct/gouct/uct"
)

var all []uct.Transport

// All returns the transports, by name.
func All() []uct.Transport {
	return slices.SortedFunc(slices.Values(all), func(a, b uct.Transport) int { return cmp.Compare(a.Name(), b.Name()) })
}
