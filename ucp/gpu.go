package ucp

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"github.com/gouct/gouct/internal/device"
	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/ucp/internal/fabric"
	"github.com/gouct/gouct/ucs"
)

// GPU memory moves in one of four ways. The first two join GPUs of one host.
//
//   - Mapped: the peer maps the memory, and its GPU copies. CUDA shares only whole
//     allocations, only for reading and writing both, and cannot take them back. So this is
//     for memory that is an allocation of its own, has both rights, and is freed by Close.
//   - Relayed: the owner's GPU copies between the memory and a buffer of the peer's GPU,
//     after the owner has checked each access. See gpu_relay.go.
//   - Direct: RDMA cards reach the memory by its dma-buf, as they reach the host's.
//   - Staged: each side copies between its GPU and pinned host memory, and the bytes cross
//     the connection as any others do. See gpu_batch.go and gpu_serve.go.

// A GPUBuffer is memory on a GPU: a *cuda.Buffer.
type GPUBuffer = device.Buffer

// gpuMemory is the part of a Memory that is on a GPU.
type gpuMemory struct {
	*device.Region
	exported *os.File // if peers may map it
}

// RegisterGPU makes a Memory of a buffer on a GPU, which it takes over: closing the Memory
// closes the buffer. The Memory has no Bytes, so a Span names it by Memory and MemoryOffset.
// It cannot have RemoteAtomic.
func RegisterGPU(buf GPUBuffer, access Access) (*Memory, error) {
	if buf == nil || access&RemoteAtomic != 0 {
		return nil, fmt.Errorf("%w: RegisterGPU needs a buffer, and GPU memory cannot have RemoteAtomic, which RemoteAll includes", ucs.ErrInvalid)
	}
	if err := checkMemory(1, access); err != nil {
		return nil, err
	}
	region, err := buf.Take()
	if err != nil {
		return nil, err
	}
	m := &Memory{access: access, gpu: &gpuMemory{Region: region}, registered: fabric.NewDeviceMemory(region.Names(), region.DMABuf, access)}
	if access == RemoteRead|RemoteWrite && region.Export != nil {
		m.export()
	}
	m.enter()
	return m, nil
}

// export lets peers map GPU memory. The word that tells them of Close is then all that its
// block holds. Without descriptors to spare, the memory is relayed instead.
func (m *Memory) export() {
	block, err := mem.AllocateShared(mappedSize(0), false)
	if err != nil {
		return
	}
	m.block = block
	m.gpu.exported, err = m.gpu.Export()
	if err != nil {
		m.block = nil
		_ = block.Close() // nothing is in it
		return
	}
	atomic.StoreUint64(openWord(block, 0), 1)
}

func (m *Memory) onGPU() bool { return m != nil && m.gpu != nil }

// closeGPU ends Close, once the copies that are under way have ended.
func (m *Memory) closeGPU(first bool) error {
	err := m.gpu.Close()
	if first && m.block != nil {
		err = errors.Join(err, m.gpu.exported.Close(), m.block.Close())
	}
	return err
}

// gpuFile is the number under which the GPU's file is passed, beside the block's, for an Open.
func gpuFile(id uint64) uint64 { return id | 1<<63 }

// lendGPU follows lend for memory that is on a GPU. If it fails, the peer finds no file.
func (s *session) lendGPU(m *Memory, id uint64) {
	if m.onGPU() {
		_ = s.shared.SendFile(gpuFile(id), int(m.gpu.exported.Fd()))
	}
}

// mapPeerGPU is mapPeer for GPU memory.
func (s *session) mapPeerGPU(id, key uint64, size int) *mapping {
	m := s.mapPeer(id, key, 0, 0)
	s.in.Lock()
	defer s.in.Unlock()
	if s.err != nil || s.shared == nil {
		return m
	}
	file, err := s.shared.TakeFile(gpuFile(id))
	if err != nil {
		return m
	}
	if m == nil || s.remotes.mappings[key] != m || !m.gpu.CompareAndSwap(nil, device.NewShared(file, size)) {
		_ = file.Close() // it was not used
	}
	return m
}

// on returns the peer's GPU memory as a GPU of this process has mapped it, or nil.
func (m *mapping) on(d device.Device, size int) *device.Region {
	if m == nil || m.gpu.Load() == nil {
		return nil
	}
	if region := m.gpu.Load().On(d); region != nil && region.Len == size {
		return region
	}
	return nil
}
