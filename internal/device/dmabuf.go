package device

import (
	"os"

	"github.com/gouct/gouct/internal/mem"
)

// DMABuf returns a dma-buf that holds the region, and where the region starts in it. The
// descriptor lasts until Close. It is made on first use, and all cards share it.
//
// A dma-buf has whole pages, which may hold the region's neighbours too. So it must never
// leave the process, and a key must be made for the region's bytes alone.
func (r *Region) DMABuf() (fd int, offset uint64, err error) {
	if !r.Enter() {
		return -1, 0, ErrClosed
	}
	defer r.Leave()
	page := uint64(os.Getpagesize())
	offset = r.Address % page
	r.exporting.Lock()
	defer r.exporting.Unlock()
	if r.dmaBuf == nil {
		pages := (offset + uint64(r.Len) + page - 1) / page
		file, err := r.Device.ExportDMABuf(r.Address-offset, int(pages*page))
		if err != nil {
			return -1, 0, err
		}
		r.dmaBuf = file
	}
	return int(r.dmaBuf.Fd()), offset, nil
}

// Names returns a slice with the region's addresses, by which code that takes slices can name
// its bytes to a card. Touching it crashes the program. Its addresses are no other memory's,
// since a device's driver reserves them in the process.
func (r *Region) Names() []byte { return mem.At(r.Address, r.Len) }
