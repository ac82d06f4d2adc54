package devx

import (
	"errors"
	"fmt"
	"math"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// ECE is a word of enhanced connection establishment: a version in its top four bits, and a
// bit for each option of the vendor's, such as selective repeat on RoCE. The two ends of a
// connection should have the same. Zero leaves the choice to the firmware.
type ECE uint32

// AllECE asks for every option that the device has.
const AllECE ECE = math.MaxUint32

// SetECE chooses the options of the reliable QPs and DC targets that are made from now on. The device
// grants those that it has, and [QPStatus.ECE] tells which.
func (d *Device) SetECE(options ECE) error {
	if options != 0 && !d.caps.ECE {
		return fmt.Errorf("devx: %w: the device lacks enhanced connection establishment, or was opened without DEVX", errors.ErrUnsupported)
	}
	d.ece.Store(uint32(options))
	return nil
}

// announceECE tells the firmware, as a QP is created, that it will be given options.
func (qp *QP) announceECE(in mlx5ifc.CreateQPIn) {
	const firstVersion = 1 << 28
	if qp.service != mlx5ifc.QPTypeUD {
		qp.ece = qp.dev.ece.Load()
	}
	if qp.ece != 0 {
		in.ECE().Set(firstVersion)
	}
}
