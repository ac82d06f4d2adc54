package devx

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
)

// object is the life cycle that everything made from a Device shares.
type object struct {
	dev    *Device
	kind   string
	handle Handle
	number uint32
	closed bool

	// What the object holds until the device has let go of it.
	memory mlx5mem.Queue
	pinner runtime.Pinner
	file   *os.File
}

// build makes o by running steps, and undoes them if they fail. It refuses
// parents that are closed or of another device.
func (d *Device) build(o *object, kind string, parents []*object, steps func() error) error {
	return d.do(func() error {
		for _, p := range parents {
			if err := p.checkOn(d); err != nil {
				return err
			}
		}
		o.dev, o.kind = d, kind
		err := steps()
		// Registered last, after all that it depends on, and even on failure,
		// so that Device.Close retries a failed roll-back.
		d.mu.Lock()
		d.created++
		d.objects[o] = d.created
		d.mu.Unlock()
		if err == nil {
			return nil
		}
		if undo := o.destroy(); undo != nil {
			return errors.Join(err, undo)
		}
		return err
	})
}

func (o *object) checkOn(d *Device) error {
	switch {
	case o.dev != d:
		return invalid("the %s belongs to another device", o.kind)
	case o.closed:
		return fmt.Errorf("%w of a %s", errClosed, o.kind)
	}
	return nil
}

// do runs f unless the object or its device is closed.
func (o *object) do(f func() error) error {
	return o.dev.do(func() error {
		if err := o.checkOn(o.dev); err != nil {
			return err
		}
		return f()
	})
}

// Close destroys the object and frees its memory. If the device refuses, as it
// does while another object depends on this one, both stay valid. Closing
// again, or after the device, does nothing.
func (o *object) Close() error {
	o.dev.inUse.RLock()
	defer o.dev.inUse.RUnlock()
	if o.closed || o.dev.closed {
		return nil
	}
	return o.destroy()
}

func (o *object) destroy() error {
	if o.handle != NoHandle {
		if err := o.dev.driver.Destroy(o.handle); err != nil {
			return stepError("destroy "+o.kind, err)
		}
	}
	o.closed = true
	o.dev.mu.Lock()
	delete(o.dev.objects, o)
	o.dev.mu.Unlock()
	o.pinner.Unpin()
	var err error
	if o.file != nil {
		err = o.file.Close()
	}
	return errors.Join(err, o.dev.memory.Free(o.memory))
}

// allocQueue returns zeroed memory for a queue and for its doorbell record.
func (o *object) allocQueue(size int) (m *mlx5mem.Queue, err error) {
	o.memory, err = o.dev.memory.Alloc(size)
	return &o.memory, err
}

func (o *object) create(in []byte) error {
	out := make(mlx5ifc.MboxOut, mlx5ifc.MboxOutSize)
	h, err := o.dev.driver.Create(in, out)
	if err != nil {
		return commandError(in, out, err)
	}
	o.handle, o.number = h, out.Number().Get()
	return nil
}

func (o *object) modify(in []byte) error {
	mlx5ifc.MboxIn(in).Number().Set(o.number)
	out := make([]byte, mlx5ifc.MboxOutSize)
	return commandError(in, out, o.dev.driver.Modify(o.handle, in, out))
}

func (o *object) query(opcode uint32, outSize int) ([]byte, error) {
	in, out := newCommand(opcode, mlx5ifc.MboxInSize), make([]byte, outSize)
	mlx5ifc.MboxIn(in).Number().Set(o.number)
	return out, commandError(in, out, o.dev.driver.Query(o.handle, in, out))
}
