// Package transports lists every transport with its default settings, for the
// commands. Each transport adds itself from a file of its own.
package transports

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/gouct/gouct/uct"
)

var all []uct.Transport

// All returns the transports, by name.
func All() []uct.Transport {
	return slices.SortedFunc(slices.Values(all), func(a, b uct.Transport) int { return cmp.Compare(a.Name(), b.Name()) })
}

// ucxNames are UCX's names for transports that have another here.
var ucxNames = map[string]string{
	"posix": "shm", "sysv": "shm", "cma": "shm", "mm": "shm", "sm": "shm",
	"rc_x": "rc_mlx5", "rc_v": "rc_verbs", "ud_x": "ud_mlx5", "ud_v": "ud_verbs",
}

// Find returns the transport with the given name, ours or UCX's, in any case.
func Find(name string) (uct.Transport, error) {
	wanted := strings.ToLower(name)
	wanted = cmp.Or(ucxNames[wanted], wanted)
	var names []string
	for _, t := range All() {
		if t.Name() == wanted {
			return t, nil
		}
		names = append(names, t.Name())
	}
	return nil, fmt.Errorf("there is no transport %q: choose from %s", name, strings.Join(names, ", "))
}

// OnlyByName reports whether opening the transport changes the machine, so that
// a command must not do it unasked: ud_xdp attaches a program to an interface.
func OnlyByName(t uct.Transport) bool { return t.Name() == "ud_xdp" }

// Models returns the names of a transport's software models.
func Models(t uct.Transport) (names []string) {
	devices, _ := t.Devices() // Open reports a failure
	for _, d := range devices {
		if d.Model {
			names = append(names, d.Name)
		}
	}
	return names
}
