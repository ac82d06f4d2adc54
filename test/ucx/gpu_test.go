//go:build guest

package ucx_test

import (
	"bytes"
	"encoding/hex"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/internal/standin"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/ucx"
	"github.com/gouct/gouct/ucx/nixl"
)

// A tenant is a Memory in the middle of some pages of a device's, as a tensor is.
type tenant struct {
	*ucx.Memory
	pages  []byte
	device standin.Device
}

const tenantAt, tenantSize = 4096 + 77, 20_005

func newTenant(t *testing.T, register func(ucx.GPUBuffer, ucx.Access) (*ucx.Memory, error), size int, seed uint64) *tenant {
	m := new(tenant)
	whole, err := m.device.NewBuffer(2*tenantAt + size)
	require.NoError(t, err)
	m.pages = whole.Contents()
	copy(m.pages, pattern(len(m.pages), seed))
	m.Memory, err = register(m.device.Adopt(whole.Pointer()+tenantAt, size), ucx.RemoteRead|ucx.RemoteWrite)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, errors.Join(m.Close(), whole.Close())) })
	return m
}

// expect requires that write puts data at an offset, and changes nothing else in the pages.
func (m *tenant) expect(t *testing.T, offset int, data []byte, write func()) {
	t.Helper()
	want := bytes.Clone(m.pages)
	copy(want[tenantAt+offset:], data)
	write()
	requireSame(t, want, m.pages)
}

// exchangeDeviceMemory has each side put and get with such memory on ours. It is staged unless
// direct is set.
func (s *pair) exchangeDeviceMemory(t *testing.T, remote *ucx.Remote, direct bool) {
	m := newTenant(t, s.worker.RegisterGPU, tenantSize, 1)
	s.do("open", m.Address(), hex.EncodeToString(m.Key()))
	for _, size := range []int{1, 50, tenantSize - 1} {
		seed, at := uint64(size)+9, tenantSize-size
		m.expect(t, at, pattern(size, seed), func() { s.do("put", at, size, seed) })
		s.do("get", at, size, seed)

		move := func(d ucx.Direction, offset int) {
			span := ucx.Span{Memory: m.Memory, MemoryOffset: int64(offset), Len: size, Offset: 1}
			transfer, err := s.conn.StartTransfer(ucx.TransferConfig{Direction: d, Spans: []ucx.Span{span}, Remote: remote})
			require.NoError(t, err)
			require.NoError(t, transfer.Wait(s.ctx))
		}
		move(ucx.Put, at)
		s.do("check", 1, size, seed)
		m.expect(t, 0, pattern(size, seed), func() { move(ucx.Get, 0) })
	}
	require.Equal(t, direct, m.device.Stagings.Load() == 0)
}

// deviceMemoryKeys checks that a card opens a Memory's bytes alone, and not the rest of their pages.
func (r rcSetup) deviceMemoryKeys(t *testing.T) {
	t.Run("keys to device memory", func(t *testing.T) {
		a, b := newPair(t, &peer{tb: t}, r.config()), newPair(t, &peer{tb: t}, r.config())
		local := newTenant(t, a.worker.RegisterGPU, 1, 2)
		for name, offset := range map[string]int64{"before": 0, "after": tenantSize + 1, "closed": 1} {
			joinByListener(a, b) // since a refusal ends the connection
			m := newTenant(t, b.worker.RegisterGPU, tenantSize, 1)
			remote, err := a.conn.Open(m.Address()-1, tenantSize+2, m.Key())
			require.NoError(t, err)
			put := func(offset int64) error {
				transfer, err := a.conn.StartTransfer(ucx.TransferConfig{Direction: ucx.Put, Remote: remote, Spans: []ucx.Span{{Memory: local.Memory, Len: 1, Offset: offset}}})
				require.NoError(t, err)
				return transfer.Wait(a.ctx)
			}
			m.expect(t, tenantSize-1, local.pages[tenantAt:][:1], func() {
				require.NoError(t, put(tenantSize))
				if name == "closed" {
					require.NoError(t, m.Close())
				}
				require.ErrorIs(t, put(offset), ucs.ErrRemoteAccess, name)
			})
			require.EqualValues(t, 2, a.conn.Counters().RDMAWritten, "it is the card that must refuse")
		}
	})
}

// deviceMemoryOfAgents has one NIXL agent of ours read another's.
func (r rcSetup) deviceMemoryOfAgents(t *testing.T) {
	t.Run("agents with device memory", func(t *testing.T) {
		const size = 1<<20 + 5 // which is two pieces
		start := func(name string, seed uint64) (*nixl.Agent, *tenant) {
			config := r.config()
			config.Interfaces = []string{"lo"}
			agent, err := nixl.NewAgent(name, nixl.Config{UCX: config})
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, agent.Close()) })
			return agent, newTenant(t, agent.RegisterGPU, size, seed)
		}
		reader, local := start("reader", 1)
		owner, far := start("owner", 2)
		metadata, err := owner.Metadata()
		require.NoError(t, err)
		peer, err := reader.AddPeer(metadata)
		require.NoError(t, err)
		local.expect(t, 0, far.pages[tenantAt:][:size], func() {
			spans := []nixl.Span{{Memory: local.Memory, Len: size, Address: far.Address()}}
			read, err := peer.StartTransfer(patience(t), nixl.TransferConfig{Direction: nixl.Read, Spans: spans})
			require.NoError(t, err)
			require.NoError(t, read.Wait(patience(t)))
		})
		require.Zero(t, local.device.Stagings.Load()+far.device.Stagings.Load())
	})
}
