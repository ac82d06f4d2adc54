package devx

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// verbsDriver is for kernels and firmware that refuse DEVX. It carries out the
// commands of this package with ordinary verbs, so that the kernel makes the
// same queues in the same memory and nothing above needs a second path.
type verbsDriver struct {
	*kernel
	limits abi.ExQueryDeviceResp
	relay  *eventRelay

	tableMu sync.Mutex
	handles map[numbered]uint32 // the kernel's
	umems   map[uint32][]byte
	umemID  uint32
}

// numbered is an object as commands name it.
type numbered struct {
	kind   uverbs.Kind
	number uint32
}

func newVerbsDriver(k *kernel) (Driver, error) {
	d := &verbsDriver{kernel: k, handles: map[numbered]uint32{}, umems: map[uint32][]byte{}}
	var err error
	if d.limits, err = k.ctx.QueryDevice(uverbs.DriverData{}); err == nil {
		d.relay, err = newEventRelay(k.ctx.Context)
	}
	if err != nil {
		return nil, errors.Join(err, k.Close())
	}
	return d, nil
}

func (d *verbsDriver) Close() error { return errors.Join(d.relay.close(), d.kernel.Close()) }

func needsDEVX(what string) error { return fmt.Errorf("%s needs DEVX: %w", what, unix.EOPNOTSUPP) }

// Command answers QUERY_HCA_CAP with as much as verbs reveal.
func (d *verbsDriver) Command(in, out []byte) error {
	if mlx5ifc.MboxIn(in).Opcode().Get() != mlx5ifc.OpQueryHCACap {
		return needsDEVX("this command")
	}
	switch caps := mlx5ifc.QueryHCACapOut(out).Capability(); mlx5ifc.MboxIn(in).OpMod().Get() >> 1 {
	case mlx5ifc.CapGeneral:
		return d.generalCaps(caps)
	case mlx5ifc.CapAtomic:
		// The kernel reports atomics only if their replies are in host order.
		a := mlx5ifc.AtomicCaps(caps)
		a.AtomicOperations().Set(mlx5ifc.AtomicOpsCmpSwap | mlx5ifc.AtomicOpsFetchAdd)
		a.AtomicSizeQP().Set(8)
		a.AtomicReq8BEndiannessMode().Set(1)
	case mlx5ifc.CapDevMem:
		mlx5ifc.DeviceMemCap(caps).Memic().Set(true)
		mlx5ifc.DeviceMemCap(caps).MaxMemicSize().Set(uint32(d.limits.MaxDMSize))
	}
	return nil
}

func (d *verbsDriver) generalCaps(g mlx5ifc.CmdHCACap) error {
	port, err := d.Port(1)
	if err != nil {
		return err
	}
	info, limits := &d.ctx.Info, &d.limits.Base
	setLog := func(f mlx5ifc.Field, n uint32) { f.Set(log2(int(n))) }
	setLog(g.LogMaxQP(), limits.MaxQP)
	setLog(g.LogMaxQPSz(), info.MaxSendWQEBB)
	setLog(g.LogMaxRMP(), limits.MaxSRQ)
	setLog(g.LogMaxSRQSz(), info.MaxSRQRecvWR)
	setLog(g.LogMaxCQSz(), limits.MaxCQE+1)
	setLog(g.LogMaxMsg(), port.MaxMessage)
	setLog(g.LogMaxRaReqQP(), limits.MaxQPRdAtom)
	setLog(g.LogMaxRaResQP(), limits.MaxQPInitRdAtom)
	setLog(g.LogBFRegSize(), info.BFRegSize)
	g.BF().Set(info.BFRegSize > 0)
	g.MaxWQESzSQ().Set(uint32(info.MaxSQDescSz))
	g.MaxWQESzRQ().Set(uint32(info.MaxRQDescSz))
	g.NumPorts().Set(uint32(info.NumPorts))
	g.CQEVersion().Set(uint32(info.CQEVersion))
	g.RC().Set(true)
	g.UD().Set(true)
	g.SctrDataCQE().Set(true) // the kernel ignores the request if the device cannot
	g.OooSLMask().Set(true)   // verbs do not tell whether the device may reorder
	g.Atomic().Set(limits.AtomicCap != 0)
	g.DeviceMemory().Set(d.limits.MaxDMSize > 0)
	return nil
}

// addNumbered records an object that commands may name until it is destroyed.
func (d *verbsDriver) addNumbered(n numbered, o *kernelObject) Handle {
	o.destroy = func() error {
		// Locked throughout, since the number is free for reuse at once.
		d.tableMu.Lock()
		defer d.tableMu.Unlock()
		if err := d.ctx.Destroy(n.kind, o.handle); err != nil {
			return err
		}
		delete(d.handles, n)
		d.relay.forget(o.token)
		return nil
	}
	d.tableMu.Lock()
	d.handles[n] = o.handle
	d.tableMu.Unlock()
	return d.add(o)
}

func (d *verbsDriver) lookUp(kind uverbs.Kind, number mlx5ifc.Field) uint32 {
	d.tableMu.Lock()
	defer d.tableMu.Unlock()
	if handle, ok := d.handles[numbered{kind, number.Get()}]; ok {
		return handle
	}
	return noKernelHandle
}

func (d *verbsDriver) AllocPD() (Handle, uint32, error) {
	handle, pdn, err := d.ctx.AllocPD()
	if err != nil {
		return NoHandle, 0, err
	}
	return d.addNumbered(numbered{uverbs.PD, pdn}, &kernelObject{handle: handle}), pdn, nil
}

// RegisterUMEM only takes note: the kernel locks the pages when it makes a queue
// in them.
func (d *verbsDriver) RegisterUMEM(pages []byte) (Handle, uint32, error) {
	d.tableMu.Lock()
	d.umemID++
	id := d.umemID
	d.umems[id] = pages
	d.tableMu.Unlock()
	return d.add(&kernelObject{destroy: func() error {
		d.tableMu.Lock()
		defer d.tableMu.Unlock()
		delete(d.umems, id)
		return nil
	}}), id, nil
}

func (d *verbsDriver) memory(id mlx5ifc.Field, offset mlx5ifc.Field64) []byte {
	d.tableMu.Lock()
	defer d.tableMu.Unlock()
	return d.umems[id.Get()][offset.Get():]
}

// EQN lets the vector stand for its event queue, which the kernel looks up.
func (d *verbsDriver) EQN(vector int) (uint32, error) { return d.vector(vector), nil }

func (d *verbsDriver) OpenEvents() (*os.File, error) { return d.relay.open() }

func (d *verbsDriver) Subscribe(channel *os.File, h Handle, event EventType, cookie uint64) error {
	d.relay.subscribe(d.object(h).token, subscription{event, channel, cookie})
	return nil
}
