//go:build guest

package verbs

import (
	"bytes"
	"cmp"
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/test/internal/standin"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/verbs"
)

// A tenant is a Memory in the middle of some pages, as a tensor is.
type tenant struct {
	*ucp.Memory
	pages  []byte
	device standin.Device
}

const tenantAt, tenantSize = 4096 + 77, 100_000

// The places where a tenant can be.
const (
	onHost     = "host"
	exported   = "exported"
	unexported = "unexported"
)

func newTenant(t *testing.T, place string, seed byte) *tenant {
	const access = ucp.RemoteRead | ucp.RemoteWrite
	m := new(tenant)
	m.device.NoDMABufs.Store(place == unexported)
	whole := must(m.device.NewBuffer(2*tenantAt + tenantSize))(t)
	m.pages = whole.Contents()
	copy(m.pages, pattern(len(m.pages), seed))
	if place == onHost {
		m.Memory = must(ucp.Register(m.pages[tenantAt:][:tenantSize], access))(t)
	} else {
		m.Memory = must(ucp.RegisterGPU(m.device.Adopt(whole.Pointer()+tenantAt, tenantSize), access))(t)
	}
	t.Cleanup(func() { assert.NoError(t, errors.Join(m.Close(), whole.Close())) })
	return m
}

// exchangeWith gets and puts blocks of all alignments, and compares all of both sides' pages.
func (m *tenant) exchangeWith(t *testing.T, far *tenant, remote *ucp.Remote) {
	var spans []ucp.Span
	at := 0
	const few = 8 // the rest are enough to be posted as a list
	sizes := [few + 20]int{1, 2, 7, 31, 64, 200, 4097, 70_000}
	for i, n := range sizes { // mirrored, so that both ends are reached
		n = cmp.Or(n, 1+37*(i-few))
		spans = append(spans, ucp.Span{Memory: m.Memory, MemoryOffset: int64(at), Offset: int64(tenantSize - at - n), Len: n})
		at += n + 3
	}
	spans = append(spans, ucp.Span{Memory: m.Memory, MemoryOffset: tenantSize - 5, Len: 5})

	want := bytes.Clone(m.pages)
	for _, s := range spans {
		copy(want[tenantAt+s.MemoryOffset:][:s.Len], far.pages[tenantAt+s.Offset:])
	}
	require.NoError(t, errors.Join(remote.GetAll(deadline(t), spans[:few]), remote.GetAll(deadline(t), spans[few:])))
	require.True(t, bytes.Equal(want, m.pages), "after the gets")

	copy(m.pages, pattern(len(m.pages), 3))
	want = bytes.Clone(far.pages)
	for _, s := range spans {
		copy(want[tenantAt+s.Offset:][:s.Len], m.pages[tenantAt+s.MemoryOffset:])
	}
	require.NoError(t, errors.Join(remote.PutAll(deadline(t), spans[:few]), remote.PutAll(deadline(t), spans[few:])))
	require.True(t, bytes.Equal(want, far.pages), "after the puts")

	require.NoError(t, far.Close())
	copy(m.pages, pattern(len(m.pages), 4))
	require.ErrorIs(t, remote.PutAll(deadline(t), spans), ucs.ErrRemoteAccess)
	require.True(t, bytes.Equal(want, far.pages), "after Close")
}

// checkDeviceMemory requires that a side is staged exactly if the card does not reach it.
func checkDeviceMemory(t *testing.T, config ucp.Config, cardTakesDMABufs bool, nearPlace, farPlace string) {
	t.Run(nearPlace+" and "+farPlace, func(t *testing.T) {
		near, far := newTenant(t, nearPlace, 1), newTenant(t, farPlace, 2)
		remote, client, server := openThrough(t, config, far.Memory)
		near.exchangeWith(t, far, remote)
		staged := func(place string) bool { return place == unexported || place == exported && !cardTakesDMABufs }
		assert.Equal(t, staged(farPlace), far.device.Stagings.Load() > 0, "on %v", server.Path())
		assert.Equal(t, staged(farPlace), server.Counters().ServedGets.Bytes > 0)
		assert.Equal(t, staged(farPlace), server.Path().Fallback != nil)
		assert.Equal(t, staged(nearPlace) || staged(farPlace), client.Path().Fallback != nil)
		if !staged(farPlace) { // or the near side must stage too
			assert.Equal(t, staged(nearPlace), near.device.Stagings.Load() > 0, "on %v", client.Path())
		}
	})
}

func onVerbs() ucp.Config {
	return ucp.Config{Transports: []uct.Transport{verbs.Transport{}}, Devices: map[string]string{"rc_verbs": devices[0]}, Workers: 1}
}

func testCardsReachDeviceMemoryByItsDMABuf(t *testing.T) {
	for _, places := range [][2]string{{exported, exported}, {onHost, exported}, {exported, onHost}, {unexported, exported}, {exported, unexported}} {
		checkDeviceMemory(t, onCard(), true, places[0], places[1])
	}
	checkDeviceMemory(t, onVerbs(), true, exported, exported)
}

func testDeviceMemoryThatTheCardRefusesIsStaged(t *testing.T) {
	checkDeviceMemory(t, onVerbs(), false, exported, onHost)
	checkDeviceMemory(t, onVerbs(), false, exported, exported)
}
