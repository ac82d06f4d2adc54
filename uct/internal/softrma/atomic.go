package softrma

import (
	"encoding/binary"

	"github.com/gouct/gouct/internal/cpu/atomics"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/uct"
)

// Apply runs a valid atomic operation with the CPU on the aligned word at the
// start of b. It stores the old value in result, in host order, unless that is
// nil.
func Apply(a uct.Atomic, b, result []byte) {
	if a.Size == 8 {
		if old := atomics.Apply64(atomics.Op(a.Op), mem.Uint64(b), a.Value, a.Compare); result != nil {
			binary.NativeEndian.PutUint64(result, old)
		}
	} else if old := atomics.Apply32(atomics.Op(a.Op), mem.Uint32(b), uint32(a.Value), uint32(a.Compare)); result != nil {
		binary.NativeEndian.PutUint32(result, old)
	}
}
