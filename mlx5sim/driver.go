package mlx5sim

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
)

// process is the host of an adapter in this process.
type process struct {
	processMemory
	eq         *eq // that every CQ names
	keyVariant uint8
	channels   []*channel
	faults     []pageFault

	subscriptions map[*object][]subscription
}

func (*process) trapsDoorbells() bool { return false }

// driver plays the kernel's part for one context.
type driver struct {
	adapter  *Adapter
	host     *process
	uid      uint16
	closed   bool
	last     devx.Handle
	handles  map[devx.Handle]*handle
	uarPages map[uint32][]byte
}

// handle is the kernel's record of something that it must free.
type handle struct {
	object    *object
	createdBy uint32
	memory    []byte // kept alive while the device may use it
	cleanup   func() error
}

// Open returns a new context on the adapter, for [devx.Open]. It does for the
// firmware what Linux does for a card's.
func (a *Adapter) Open() (devx.Driver, error) {
	a.fabric.lock()
	defer a.fabric.unlock()
	host, inProcess := a.host.(*process)
	if !inProcess {
		return nil, errors.New("mlx5sim: a PCI function is run by its machine's drivers")
	}
	if a.unplugged {
		return nil, errUnplugged
	}
	d := &driver{adapter: a, host: host, handles: map[devx.Handle]*handle{}, uarPages: map[uint32][]byte{}}
	context, err := d.run(newCommand(mlx5ifc.OpCreateUctx, headerSize), nil)
	if err != nil {
		return nil, err
	}
	if d.host.eq == nil {
		d.host.eq, d.host.subscriptions = &eq{}, map[*object][]subscription{}
		a.eqs.add(&command{uid: sharedUID, out: make([]byte, headerSize)}, d.host.eq)
	}
	d.uid = uint16(context.num)
	a.fabric.open()
	return d, nil
}

func newCommand(op uint32, size int) []byte {
	in := make(mlx5ifc.MboxIn, size)
	in.Opcode().Set(op)
	return in
}

// run gives a command of the driver's own to the firmware.
func (d *driver) run(in, out []byte) (made *object, err error) {
	if out == nil {
		out = make([]byte, headerSize)
	}
	mlx5ifc.MboxIn(in).UID().Set(uint32(d.uid))
	c := d.adapter.execute(in, out)
	if !c.ok() {
		return nil, c.refusal
	}
	return c.made, nil
}

// StartCounters implements [devx.AgedDriver].
func (d *driver) StartCounters() (cq uint32, wq uint16) {
	return d.adapter.cfg.CQCounter, d.adapter.cfg.WQCounter
}

var errUnplugged = fmt.Errorf("mlx5sim: the adapter is unplugged: %w", syscall.EIO)

// call runs the body of a method that needs the adapter.
func (d *driver) call(body func() error) error {
	return d.locked(func() error {
		if d.adapter.unplugged {
			return errUnplugged
		}
		return body()
	})
}

// locked runs the body of a method under the fabric's lock.
func (d *driver) locked(body func() error) error {
	f := d.adapter.fabric
	f.lock()
	defer f.unlock()
	if d.closed {
		return fmt.Errorf("mlx5sim: the context is closed: %w", syscall.EBADF)
	}
	f.nudge()
	return body()
}

// step is call for a method that issues no command but can be made to fail.
func (d *driver) step(name string, body func() error) error {
	return d.call(func() error {
		if r := d.adapter.injectedFailure(name, false); r != nil {
			return r
		}
		return body()
	})
}

func invalid(format string, args ...any) error {
	return fmt.Errorf("mlx5sim: %s: %w", fmt.Sprintf(format, args...), syscall.EINVAL)
}

// What the kernel lets through, as far as the model has it: the commands that
// name no object, and for each that makes one, those that then apply to it.
var (
	generalCommands = []uint32{
		mlx5ifc.OpQueryHCACap, mlx5ifc.OpQueryAdapter, mlx5ifc.OpQueryISSI, mlx5ifc.OpNop, mlx5ifc.OpQueryLAG,
		mlx5ifc.OpQueryHCAVportContext, mlx5ifc.OpQueryNICVportContext, mlx5ifc.OpQueryVportState,
	}
	objectCommands = map[uint32]struct {
		destroy, query uint32
		modify         []uint32
	}{
		mlx5ifc.OpAllocPD:       {destroy: mlx5ifc.OpDeallocPD},
		mlx5ifc.OpAllocXRCD:     {destroy: mlx5ifc.OpDeallocXRCD},
		mlx5ifc.OpAllocQCounter: {destroy: mlx5ifc.OpDeallocQCounter, query: mlx5ifc.OpQueryQCounter},
		mlx5ifc.OpCreateMkey:    {destroy: mlx5ifc.OpDestroyMkey},
		mlx5ifc.OpCreateCQ:      {destroy: mlx5ifc.OpDestroyCQ, query: mlx5ifc.OpQueryCQ},
		mlx5ifc.OpCreateRMP:     {mlx5ifc.OpDestroyRMP, mlx5ifc.OpQueryRMP, []uint32{mlx5ifc.OpModifyRMP}},
		mlx5ifc.OpCreateXRQ:     {mlx5ifc.OpDestroyXRQ, mlx5ifc.OpQueryXRQ, []uint32{mlx5ifc.OpArmRQ, mlx5ifc.OpSetXRQDCParamsEntry}},
		mlx5ifc.OpCreateDCT:     {destroy: mlx5ifc.OpDestroyDCT, query: mlx5ifc.OpQueryDCT},
		mlx5ifc.OpCreateQP: {
			mlx5ifc.OpDestroyQP, mlx5ifc.OpQueryQP,
			append(slices.Collect(maps.Keys(transitions)), mlx5ifc.Op2ErrQP, mlx5ifc.Op2RSTQP),
		},
	}
)

// forward runs a copy of a caller's command, if allowed accepts it.
func (d *driver) forward(in, out []byte, allowed func(op uint32, in mlx5ifc.MboxIn) bool) (*object, error) {
	if len(in) < headerSize || len(out) < headerSize {
		return nil, invalid("a command and its answer have at least %d bytes", headerSize)
	}
	in = slices.Clone(in)
	if op := mlx5ifc.MboxIn(in).Opcode().Get(); !allowed(op, in) {
		return nil, invalid("the kernel does not take %s by this method or on this handle", commandName(op))
	}
	return d.run(in, out)
}

func (d *driver) Command(in, out []byte) error {
	return d.call(func() error {
		_, err := d.forward(in, out, func(op uint32, _ mlx5ifc.MboxIn) bool { return slices.Contains(generalCommands, op) })
		return err
	})
}

func (d *driver) Create(in, out []byte) (h devx.Handle, err error) {
	err = d.call(func() error {
		made, err := d.forward(in, out, func(op uint32, in mlx5ifc.MboxIn) bool {
			_, creates := objectCommands[op]
			return creates && confineToUMEMs(op, in)
		})
		if err == nil {
			op := mlx5ifc.MboxIn(in).Opcode().Get()
			h = d.keep(made, op, objectCommands[op].destroy)
		}
		return err
	})
	return h, err
}

// confineToUMEMs marks a command's memory as UMEMs, so that a caller can name no
// other, and reports whether the command is long enough for that.
func confineToUMEMs(op uint32, in []byte) bool {
	if len(in) < handlers[op].in {
		return false
	}
	markWQ := func(wq mlx5ifc.WQ) { setFlags(true, wq.WQUMEMValid(), wq.DBRUMEMValid()) }
	switch op {
	case mlx5ifc.OpCreateCQ:
		setFlags(true, mlx5ifc.CreateCQIn(in).CQUMEMValid(), mlx5ifc.CreateCQIn(in).CQContext().DBRUMEMValid())
	case mlx5ifc.OpCreateQP:
		setFlags(true, mlx5ifc.CreateQPIn(in).WQUMEMValid(), mlx5ifc.CreateQPIn(in).QPC().DBRUMEMValid())
	case mlx5ifc.OpCreateRMP:
		markWQ(mlx5ifc.CreateRMPIn(in).Ctx().WQ())
	case mlx5ifc.OpCreateXRQ:
		markWQ(mlx5ifc.CreateXRQIn(in).XRQContext().WQ())
	case mlx5ifc.OpCreateMkey:
		k := mkey{mode: keyMode(mlx5ifc.CreateMkeyIn(in).MemoryKeyMkeyEntry())}
		setFlags(!k.indirect(), mlx5ifc.CreateMkeyIn(in).MkeyUMEMValid())
	}
	return true
}

// keep makes a handle for an object.
func (d *driver) keep(o *object, createdBy, destroyedBy uint32) devx.Handle {
	d.last++
	d.handles[d.last] = &handle{object: o, createdBy: createdBy, cleanup: func() error {
		if createdBy == mlx5ifc.OpCreateDCT {
			if err := d.runOn(o, mlx5ifc.OpDrainDCT); err != nil {
				return err
			}
		}
		return d.runOn(o, destroyedBy)
	}}
	return d.last
}

// runOn gives the firmware a command that only names an object.
func (d *driver) runOn(o *object, op uint32) error {
	in := newCommand(op, headerSize)
	mlx5ifc.MboxIn(in).Number().Set(o.num)
	_, err := d.run(in, nil)
	return err
}

// then adds to what destroying the handle does.
func (h *handle) then(next func() error) {
	first := h.cleanup
	h.cleanup = func() error {
		if err := first(); err != nil {
			return err
		}
		return next()
	}
}

func (d *driver) lookup(h devx.Handle) (*handle, error) {
	if kept := d.handles[h]; kept != nil {
		return kept, nil
	}
	return nil, fmt.Errorf("mlx5sim: no handle %d: %w", h, syscall.ENOENT)
}

// apply runs a command on the object of a handle.
func (d *driver) apply(h devx.Handle, in, out []byte, allowed func(op, createdBy uint32) bool) error {
	return d.call(func() error {
		kept, err := d.lookup(h)
		if err != nil {
			return err
		}
		_, err = d.forward(in, out, func(op uint32, in mlx5ifc.MboxIn) bool {
			return allowed(op, kept.createdBy) && (op == mlx5ifc.OpQueryQCounter || in.Number().Get() == kept.object.num)
		})
		return err
	})
}

func (d *driver) Modify(h devx.Handle, in, out []byte) error {
	return d.apply(h, in, out, func(op, createdBy uint32) bool { return slices.Contains(objectCommands[createdBy].modify, op) })
}

func (d *driver) Query(h devx.Handle, in, out []byte) error {
	return d.apply(h, in, out, func(op, createdBy uint32) bool { return op != 0 && op == objectCommands[createdBy].query })
}

func (d *driver) Destroy(h devx.Handle) error {
	return d.locked(func() error { return d.destroy(h) })
}

func (d *driver) destroy(h devx.Handle) error {
	kept, err := d.lookup(h)
	if err != nil {
		return err
	}
	if kept.createdBy == mlx5ifc.OpCreateQP {
		d.checkDoorbell(d.adapter.qps.get(kept.object.num))
	}
	if err := kept.cleanup(); err != nil {
		return err
	}
	delete(d.host.subscriptions, kept.object)
	delete(d.handles, h)
	d.host.reapChannels()
	return nil
}

// Close destroys what remains, newest first, since an object depends only on
// older ones.
func (d *driver) Close() error {
	f := d.adapter.fabric
	f.lock()
	if d.closed {
		f.unlock()
		return nil
	}
	defer f.closeAndUnlock()
	d.closed = true
	var errs []error
	for _, h := range slices.SortedFunc(maps.Keys(d.handles), func(a, b devx.Handle) int { return cmp.Compare(b, a) }) {
		errs = append(errs, d.destroy(h))
	}
	d.host.closeChannels(d)
	in := newCommand(mlx5ifc.OpDestroyUctx, headerSize)
	mlx5ifc.MboxIn(in).Number().Set(uint32(d.uid))
	d.uid = kernelUID
	_, err := d.run(in, nil)
	return errors.Join(append(errs, err)...)
}
