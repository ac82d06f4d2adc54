package ibv

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/mlx5/mlx5ib"
	"github.com/gouct/gouct/internal/mlx5/mlx5mem"
	"github.com/gouct/gouct/internal/rdma/iova"
	"github.com/gouct/gouct/internal/rdma/uverbs"
	"github.com/gouct/gouct/internal/rdma/uverbs/abi"
)

func init() { providers[mlx5ib.DriverName] = openMLX5 }

// mlx5Device is the provider for ConnectX cards. This side allocates the queues,
// the kernel tells the device of them, and posting and polling then bypass the
// kernel.
type mlx5Device struct {
	kernel *mlx5ib.Context
	memory mlx5mem.Pool
	owners mlx5Owners
	armUAR *mlx5ib.UAR

	mu        sync.Mutex
	doorbells []*mlx5Doorbell
}

func openMLX5(d uverbs.Device) (*uverbs.Context, contextDriver, error) {
	kernel, err := mlx5ib.Open(d, false)
	if err != nil {
		return nil, nil, err
	}
	m := &mlx5Device{kernel: kernel}
	if kernel.Info.CQEVersion == 0 {
		err = fmt.Errorf("%w: its completions carry no user index; a ConnectX-4 or later is needed", errors.ErrUnsupported)
	} else if m.armUAR, err = kernel.AllocUAR(false); err != nil {
		err = fmt.Errorf("allocate a doorbell page: %w", err)
	}
	if err != nil {
		return nil, nil, errors.Join(fmt.Errorf("%s: %w", d.Name, err), kernel.Close())
	}
	return kernel.Context, m, nil
}

// release leaves the pages' kernel objects to the closing of the context.
func (m *mlx5Device) release() error {
	err := unix.Munmap(m.armUAR.Page)
	for _, d := range m.doorbells {
		err = cmp.Or(unix.Munmap(d.uar.Page), err)
	}
	return os.NewSyscallError("munmap", err)
}

func (*mlx5Device) boundsWindows() bool { return true }

func (*mlx5Device) windowAddr(addr, size uint64) uint64 { return iova.Random(addr, size) }

// mlx5Doorbell is a send register. Queue pairs share them, since a device has
// few, and take turns, since two BlueFlame writes must not interleave.
type mlx5Doorbell struct {
	sync.Mutex
	register *mlx5hw.Register
	uar      *mlx5ib.UAR
	users    atomic.Int32
}

const mlx5MaxDoorbells = 8

// doorbell returns an unused register, a new one, or else the least used.
func (m *mlx5Device) doorbell() (*mlx5Doorbell, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	var best *mlx5Doorbell
	if len(m.doorbells) > 0 {
		best = slices.MinFunc(m.doorbells, func(a, b *mlx5Doorbell) int { return int(a.users.Load() - b.users.Load()) })
	}
	if best == nil || best.users.Load() > 0 && len(m.doorbells) < mlx5MaxDoorbells {
		blueFlame := int(m.kernel.Info.BFRegSize) / 2 // 0 where write-combining does not work
		if uar, err := m.kernel.AllocUAR(blueFlame > 0); err == nil {
			best = &mlx5Doorbell{uar: uar, register: mlx5hw.NewRegister(uar.Page[mlx5hw.RegisterOffset:], blueFlame)}
			m.doorbells = append(m.doorbells, best)
		} else if best == nil {
			return nil, fmt.Errorf("allocate a doorbell page: %w", err)
		}
	}
	best.users.Add(1)
	return best, nil
}

// mlx5Owner is what a completion's user index leads to: a queue pair and the
// shared queue that it may have, or an XRC shared queue alone.
type mlx5Owner struct {
	qp  *mlx5QP
	srq *mlx5SRQ
}

// mlx5Owners hands out user indices. Looking one up takes no lock.
type mlx5Owners struct {
	table atomic.Pointer[[]atomic.Pointer[mlx5Owner]]

	mu   sync.Mutex
	free []uint32
	used uint32
}

func (t *mlx5Owners) add(o *mlx5Owner) (index uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if last := len(t.free) - 1; last >= 0 {
		index, t.free = t.free[last], t.free[:last]
	} else {
		index = t.used
		t.used++
	}
	if table := t.table.Load(); table == nil || int(index) == len(*table) {
		grown := make([]atomic.Pointer[mlx5Owner], max(2*index, 64))
		for i := range index {
			grown[i].Store((*table)[i].Load())
		}
		t.table.Store(&grown)
	}
	(*t.table.Load())[index].Store(o)
	return index
}

func (t *mlx5Owners) remove(index uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	(*t.table.Load())[index].Store(nil)
	t.free = append(t.free, index)
}

func (t *mlx5Owners) find(index uint32) *mlx5Owner {
	if table := t.table.Load(); table != nil && int(index) < len(*table) {
		return (*table)[index].Load()
	}
	return nil
}

type mlx5PD struct {
	*mlx5Device
	handle uint32
}

func (m *mlx5Device) allocPD() (uint32, pdDriver, error) {
	handle, _, err := m.kernel.AllocPD()
	return handle, mlx5PD{m, handle}, err
}

// mlx5Rates translates enum ib_rate. A rate that the device lacks is left to the
// port.
var mlx5Rates = map[uint8]uint8{2: 7, 3: 8, 4: 9, 5: 10, 6: 11, 7: 12, 8: 13, 9: 14, 10: 15, 12: 1, 15: 2, 16: 3, 17: 4, 20: 5, 21: 6}

func (pd mlx5PD) createAH(route *Route) (handle uint32, av addressVector, err error) {
	gidType, err := pd.kernel.GIDType(route)
	if err != nil {
		return 0, av, err
	}
	handle, mac, err := pd.kernel.CreateAH(pd.handle, route)
	to := mlx5hw.DestinationOf(*route, gidType, mac)
	to.Rate = mlx5Rates[route.StaticRate]
	encoded := to.Encode()
	return handle, addressVector(abi.Bytes(&encoded)), err
}
