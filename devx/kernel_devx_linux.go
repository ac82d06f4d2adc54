package devx

import (
	"errors"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5ib"
	"github.com/gouct/gouct/internal/mlx5/mlx5ifc"
	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

// devxDriver passes commands through the kernel to the firmware.
type devxDriver struct {
	*kernel

	countersMu  sync.Mutex
	counterSets map[uint32]uint32 // by port
}

// Numbers from mlx5_user_ioctl_cmds.h. Attributes count from private, in the
// order in which the calls below pass them.
const (
	private = mlx5ib.Private

	objectDEVX      = private
	methodGeneral   = private
	methodQueryEQN  = private + 2
	methodSubscribe = private + 3

	objectFirmware = private + 1
	methodCreate   = private // of every private type
	methodModify   = private + 2
	methodQuery    = private + 3

	objectUMEM   = private + 2
	objectEvents = private + 5
)

func (d *devxDriver) Command(in, out []byte) error {
	return d.ctx.Call(objectDEVX, methodGeneral, uverbs.In(private, in), uverbs.Out(private+1, out))
}

func (d *devxDriver) call(method uint16, object uverbs.Attr, in, out []byte) error {
	return d.ctx.Call(objectFirmware, method, object, uverbs.In(private+1, in), uverbs.Out(private+2, out))
}

func (d *devxDriver) addPrivate(object uint16, handle uint32) Handle {
	return d.add(&kernelObject{handle: handle, destroy: func() error { return d.ctx.DestroyPrivate(object, handle) }})
}

func (d *devxDriver) Create(in, out []byte) (Handle, error) {
	if mlx5ifc.MboxIn(in).Opcode().Get() == mlx5ifc.OpCreateDCT {
		c := mlx5ifc.CreateDCTIn(in).DCTContextEntry()
		c.CounterSetID().Set(d.counterSet(c.Port().Get()))
	}
	var handle uint32
	if err := d.call(methodCreate, uverbs.New(private, &handle), in, out); err != nil {
		return NoHandle, err
	}
	return d.addPrivate(objectFirmware, handle), nil
}

func (d *devxDriver) Modify(h Handle, in, out []byte) error {
	if mlx5ifc.MboxIn(in).Opcode().Get() == mlx5ifc.OpRST2InitQP {
		c := mlx5ifc.Init2RTRQPIn(in).QPC()
		c.CounterSetID().Set(d.counterSet(c.PrimaryAddressPath().VhcaPortNum().Get()))
	}
	return d.call(methodModify, uverbs.Handle(private, d.handle(h)), in, out)
}

func (d *devxDriver) Query(h Handle, in, out []byte) error {
	return d.call(methodQuery, uverbs.Handle(private, d.handle(h)), in, out)
}

func (d *devxDriver) RegisterUMEM(pages []byte) (Handle, uint32, error) {
	var handle, id uint32
	attrs := []uverbs.Attr{
		uverbs.New(private, &handle), uverbs.Uint64(private+1, mem.Addr(pages)), uverbs.Uint64(private+2, uint64(len(pages))),
		uverbs.Uint32(private+3, uint32(LocalWrite)), uverbs.Out(private+4, abi.Bytes(&id)),
	}
	// A queue must start on one of its UMEM's pages, and only a UMEM of one
	// large page holds several queues. Others keep the best page size.
	if len(pages) == os.Getpagesize() && len(pages) > mlx5mem.QueueAlign {
		attrs = append(attrs, uverbs.Uint64(private+5, mlx5mem.QueueAlign))
	}
	if err := d.ctx.Call(objectUMEM, methodCreate, attrs...); err != nil {
		return NoHandle, 0, uverbs.ExplainPin(err, mem.Addr(pages), uint64(len(pages)))
	}
	return d.addPrivate(objectUMEM, handle), id, nil
}

func (d *devxDriver) EQN(vector int) (eqn uint32, err error) {
	err = d.ctx.Call(objectDEVX, methodQueryEQN, uverbs.Uint32(private, d.vector(vector)), uverbs.Out(private+1, abi.Bytes(&eqn)))
	return eqn, err
}

func (k *kernel) vector(n int) uint32 { return uint32(n % max(k.ctx.CompVectors, 1)) }

func (d *devxDriver) OpenEvents() (*os.File, error) {
	const cookieOnly = 1
	var fd uint32
	if err := d.ctx.Call(objectEvents, methodCreate, uverbs.New(private, &fd), uverbs.Uint32(private+1, cookieOnly)); err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(int(fd), true); err != nil {
		return nil, errors.Join(err, unix.Close(int(fd)))
	}
	return os.NewFile(uintptr(fd), "DEVX events"), nil
}

func (d *devxDriver) Subscribe(channel *os.File, h Handle, event EventType, cookie uint64) error {
	return uverbs.WithFD(channel, func(fd int) error {
		attrs := []uverbs.Attr{uverbs.Handle(private, uint32(fd)), uverbs.In(private+2, abi.Bytes(&event)), uverbs.Uint64(private+4, cookie)}
		if h != NoHandle {
			attrs = append(attrs, uverbs.Handle(private+1, d.handle(h)))
		}
		return d.ctx.Call(objectDEVX, methodSubscribe, attrs...)
	})
}

// counterSet returns the set behind a port's hw_counters in sysfs, so that
// retries and errors of our QPs show there. Failing that it returns 0: no set.
func (d *devxDriver) counterSet(port uint32) uint32 {
	d.countersMu.Lock()
	defer d.countersMu.Unlock()
	set, known := d.counterSets[port]
	if !known {
		set, _ = d.findCounterSet(uint8(port)) // traffic matters more than its statistics
		d.counterSets[port] = set
	}
	return set
}

// findCounterSet reads the set from a QP that the kernel made, since nothing
// else reveals it.
func (d *devxDriver) findCounterSet(port uint8) (set uint32, err error) {
	page := os.Getpagesize()
	pages, err := mem.Map(3 * page)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, mem.Unmap(pages)) }()
	var made []Handle
	defer func() {
		for _, h := range slices.Backward(made) {
			err = errors.Join(err, d.Destroy(h))
		}
	}()

	pd, _, err := d.AllocPD()
	if err != nil {
		return 0, err
	}
	made = append(made, pd)
	uar, uarID, _, err := d.AllocUAR(NonCached)
	if err != nil {
		return 0, err
	}
	made = append(made, uar)
	cq, _, err := d.ctx.CreateCQ(&abi.CreateCQ{CompChannel: -1}, mlx5ib.Queue{Buf: pages[page:], Record: pages, Entries: 2, Stride: 64}, uarID)
	if err != nil {
		return 0, err
	}
	made = append(made, d.addVerbs(uverbs.CQ, cq.CQHandle))
	qp, err := d.ctx.CreateQP(&abi.CreateQP{PDHandle: d.handle(pd), SendCQHandle: cq.CQHandle, RecvCQHandle: cq.CQHandle, QPType: verbsRC},
		mlx5ib.QP{Queue: mlx5ib.Queue{Buf: pages[2*page:], Record: pages[mlx5mem.RecordSize:]}, SendBlocks: 1, UARID: uarID})
	if err != nil {
		return 0, err
	}
	h := d.addVerbs(uverbs.QP, qp.QPHandle)
	made = append(made, h)
	if err := d.ctx.ModifyQP(&abi.ModifyQP{QPHandle: qp.QPHandle, AttrMask: abi.MaskState | abi.MaskConnectedInit, QPState: verbsInit, PortNum: port}); err != nil {
		return 0, err
	}
	in, out := newCommand(mlx5ifc.OpQueryQP, mlx5ifc.MboxInSize), make(mlx5ifc.QueryQPOut, mlx5ifc.QueryQPOutSize)
	mlx5ifc.MboxIn(in).Number().Set(qp.QPN)
	err = d.Query(h, in, out)
	return out.QPC().CounterSetID().Get(), err
}
