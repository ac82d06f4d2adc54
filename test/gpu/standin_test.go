//go:build linux && !gpu

package gpu

import (
	"testing"

	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/test/internal/standin"
)

// longest crosses every limit on the size of a piece but the relay's.
const longest = 2*device.StageSize + 12345

var standIn standin.Device

func allocate(size int) (gpuBuffer, error)               { return standIn.NewBuffer(size) }
func adopt(pointer uintptr, size int) (gpuBuffer, error) { return standIn.Adopt(pointer, size), nil }
func usedMemory() int                                    { return int(standIn.Used.Load()) }

func fillGPU(t *testing.T) {
	standIn.Full.Store(true)
	t.Cleanup(func() { standIn.Full.Store(false) })
}
