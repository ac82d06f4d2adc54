// Package enum names the codes of kernels and devices, which may send one that
// is newer than this program.
package enum

import "fmt"

// Name returns names[v], or the kind and the number if there is no such name.
func Name[T ~uint8 | ~uint32](v T, kind string, names ...string) string {
	if int(v) < len(names) && names[v] != "" {
		return names[v]
	}
	return fmt.Sprintf("%s %d", kind, uint32(v))
}
