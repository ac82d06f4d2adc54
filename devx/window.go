package devx

import (
	"errors"
	"fmt"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// AnyQP in place of a QP's number lets every QP of the protection domain use a window.
const AnyQP = max24

// Window is a memory window: a key that maps nothing, until a UMR request on a send queue
// binds it to a part of another key's memory. Another such request frees it again.
type Window struct{ object }

// Key returns the window's key before its first bind. A bind may change the low byte.
func (w *Window) Key() uint32 { return w.number << 8 }

// CheckWindows says why the device has no memory windows, if it has none. The error matches
// errors.ErrUnsupported.
func (d *Device) CheckWindows() error {
	if d.caps.Windows && d.Fallback() == nil {
		return nil
	}
	return fmt.Errorf("memory windows need DEVX, and firmware that has them: %w", errors.ErrUnsupported)
}

// AllocWindow makes a window that is free.
func (pd *PD) AllocWindow() (*Window, error) {
	if err := pd.dev.CheckWindows(); err != nil {
		return nil, err
	}
	w := new(Window)
	return orNil(w, pd.dev.build(&w.object, "memory window", []*object{&pd.object}, func() error {
		const listEntries = 4 // a list fills whole blocks
		in := mlx5ifc.CreateMkeyIn(newCommand(mlx5ifc.OpCreateMkey, mlx5ifc.CreateMkeyInSize))
		c := in.MemoryKeyMkeyEntry()
		c.AccessMode10().Set(mlx5ifc.KeyModeKlms)
		c.TranslationsOctwordSize().Set(listEntries)
		c.Free().Set(true)
		c.UMREn().Set(true)
		c.Lr().Set(true)
		c.PD().Set(pd.number)
		c.QPN().Set(AnyQP)
		return w.create(in)
	}))
}
