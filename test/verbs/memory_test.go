//go:build guest

package verbs

import (
	"bytes"
	"errors"
	"regexp"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/gouct/gouct/ibv"
	"github.com/gouct/gouct/test/guest"
	"github.com/gouct/gouct/test/internal/standin"
	"github.com/gouct/gouct/ucp"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
)

// cardMemoryTests are of the kinds of memory that only a card takes.
var cardMemoryTests = []func(*testing.T){
	testOnDemandRegionsFollowTheirPages,
	testAnImplicitRegionIsReachedOnlyThroughWindows,
	testTransportsPageOnDemand,
	testTransportsTakeADMABuf,
	testConnsShareMoreThanTheyCanLock,
	testAWindowGivesAPeerOneSlice,
	testConnsMoveADMABuf,
	testCardsReachDeviceMemoryByItsDMABuf,
}

func mapMemory(t *testing.T, fd, size, protection, flags int) []byte {
	b := must(unix.Mmap(fd, 0, size, protection, flags))(t)
	t.Cleanup(func() { assert.NoError(t, unix.Munmap(b)) })
	return b
}

func freshPages(t *testing.T, size int) []byte {
	return mapMemory(t, -1, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
}

// pageFaults returns how many pages the kernel has supplied to the device's faults.
func pageFaults(t *testing.T) (pages int) {
	for _, match := range regexp.MustCompile(`page_faults (\d+)`).FindAllStringSubmatch(guest.Shell(t, "rdma statistic show mr"), -1) {
		pages += must(strconv.Atoi(match[1]))(t)
	}
	return pages
}

func testOnDemandRegionsFollowTheirPages(t *testing.T) {
	const size = 10_000
	a, b := pair(t, ibv.QPConfig{}, ibv.PortOptions{})
	memory, src, back := freshPages(t, 1<<20), a.register(pattern(size, 1)), a.alloc(size)
	mr := must(b.pd.Register(memory[1:], allAccess|ibv.OnDemand))(t)
	require.NoError(t, mr.Prefetch(memory[1:][:size], true))
	a.do(ibv.SendWR{Op: ibv.OpWrite, SGL: src.sgl(), Remote: mr.Remote(0)})
	assert.Equal(t, src.b, memory[1:][:size])
	assert.Zero(t, pageFaults(t))
	a.do(ibv.SendWR{Op: ibv.OpWrite, SGL: src.sgl(), Remote: mr.Remote(500_000)})
	assert.Equal(t, src.b, memory[500_001:][:size])
	assert.NotZero(t, pageFaults(t))

	// A locked region would keep the old pages.
	require.NoError(t, unix.Madvise(memory, unix.MADV_DONTNEED))
	copy(memory[1:], pattern(size, 2))
	a.do(ibv.SendWR{Op: ibv.OpRead, SGL: back.sgl(), Remote: mr.Remote(0)})
	assert.Equal(t, pattern(size, 2), back.b)

	assert.ErrorIs(t, mr.Prefetch(memory, false), ucs.ErrInvalid)
	assert.ErrorIs(t, src.Prefetch(src.b, false), ucs.ErrInvalid)
	before := mr.Remote(0)
	before.Addr--
	assert.Equal(t, ibv.StatusRemoteAccess, a.try(ibv.SendWR{Op: ibv.OpWrite, Inline: []byte{1}, Remote: before}).Status)
	assert.Zero(t, memory[0])
}

func testAnImplicitRegionIsReachedOnlyThroughWindows(t *testing.T) {
	a, b := pair(t, ibv.QPConfig{Windows: true}, ibv.PortOptions{})
	_, err := b.pd.RegisterImplicit(ibv.RemoteRead)
	require.ErrorIs(t, err, ucs.ErrInvalid)
	ours, theirs := must(a.pd.RegisterImplicit(0))(t), must(b.pd.RegisterImplicit(ibv.LocalWrite|ibv.WindowBind))(t)
	src, dst := pattern(9000, 1), make([]byte, 9000)
	require.NoError(t, ours.Prefetch(src[:100], false))
	given := b.bind(must(b.qp.AllocMW(theirs))(t), dst, ibv.RemoteWrite)
	a.do(ibv.SendWR{Op: ibv.OpWrite, SGL: []ibv.SGE{ours.SGE(src)}, Remote: given})
	assert.Equal(t, ibv.StatusRemoteAccess, a.try(ibv.SendWR{Op: ibv.OpWrite, Inline: []byte("intruder"), Remote: theirs.Remote(theirs.SGE(dst).Addr)}).Status)
	assert.Equal(t, src, dst)
}

// A link is an endpoint, and the domains at its two ends.
type link struct {
	*uct.Endpoint
	t         *testing.T
	near, far *uct.Domain
}

func eachCardTransport(t *testing.T, test func(link)) {
	for _, transport := range []uct.Transport{rcVerbs, mlx5.Transport{}} {
		t.Run(transport.Name(), func(t *testing.T) {
			a, b := hosts(t, transport, devices)
			ep := must(a.NewEndpoint(uct.EndpointConfig{}))(t)
			require.NoError(t, ep.Connect(must(b.Connect(ep.Address(), uct.EndpointConfig{}))(t).Address()))
			test(link{ep, t, a.Domain(), b.Domain()})
		})
	}
}

// putAndGet puts the first half of local at offset 0 of remote, and gets it into the second.
func (l link) putAndGet(local, remote *uct.Region) {
	t, half := l.t, len(local.Bytes())/2
	key := must(l.near.UnpackKey(must(remote.PackKey())(t)))(t)
	var put, got ucs.Completion
	require.NoError(t, errors.Join(l.PutZcopy(local.Bytes()[:half], local, key, 0, nil), l.Flush(uct.FlushRemote, &put)))
	require.NoError(t, l.Await(deadline(t), &put))
	require.NoError(t, l.GetZcopy(local.Bytes()[half:], local, key, 0, &got))
	require.NoError(t, l.Await(deadline(t), &got))
}

func testTransportsPageOnDemand(t *testing.T) {
	eachCardTransport(t, func(l link) {
		const size = 30_000
		t, near, far := l.t, append(pattern(size, 1), make([]byte, size)...), make([]byte, size)
		local, remote := must(l.near.Register(near, uct.Implicit))(t), must(l.far.Register(far, uct.RemoteAll|uct.OnDemand))(t)
		require.NoError(t, errors.Join(local.Prefetch(near[:100]), remote.Prefetch(far[:100])))
		l.putAndGet(local, remote)
		assert.Equal(t, pattern(size, 1), far)
		assert.Equal(t, far, near[size:])
	})
}

// newDMABuf returns a dma-buf from udmabuf, and its memory by way of the file behind it.
func newDMABuf(t *testing.T, size int) (fd int, memory []byte) {
	file := must(unix.MemfdCreate("dma-buf", unix.MFD_ALLOW_SEALING|unix.MFD_CLOEXEC))(t)
	defer func() { assert.NoError(t, unix.Close(file)) }()
	require.NoError(t, unix.Ftruncate(file, int64(size)))
	must(unix.FcntlInt(uintptr(file), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK))(t)
	return must(standin.UDMABuf(file, 0, uint64(size)))(t), mapMemory(t, file, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
}

// The regions' own addresses cannot be touched, as those of a GPU's memory cannot.
func testTransportsTakeADMABuf(t *testing.T) {
	eachCardTransport(t, func(l link) {
		const size, nearAt, farAt = 10_000, 4104, 40_000
		t := l.t
		fd, memory := newDMABuf(t, 1<<16)
		names := mapMemory(t, -1, 1<<16, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		local := must(l.near.RegisterDMABuf(names[:2*size], fd, nearAt, 0))(t)
		remote := must(l.far.RegisterDMABuf(names[:size], fd, farAt, uct.RemoteAll))(t)
		_, err := l.far.RegisterDMABuf(names, fd, 4096, uct.RemoteAll)
		assert.ErrorContains(t, err, "does not have those bytes")
		require.NoError(t, unix.Close(fd))

		want, data := make([]byte, len(memory)), pattern(size, 1)
		copy(memory[nearAt:], data)
		l.putAndGet(local, remote)
		for _, at := range []int{nearAt, nearAt + size, farAt} {
			copy(want[at:], data)
		}
		assert.True(t, bytes.Equal(want, memory))
	})
}

// openThrough has the server of a new connection share m, and returns the client's Remote.
func openThrough(t *testing.T, config ucp.Config, m *ucp.Memory) (remote *ucp.Remote, client, server *ucp.Conn) {
	ctx := deadline(t)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	l := must(config.Listen("127.0.0.1:0"))(t)
	defer func() { assert.NoError(t, l.Close()) }()
	client = must((&ucp.Dialer{Config: config}).Dial(ctx, l.Addr().String()))(t)
	server = must(l.AcceptConn(ctx))(t)
	t.Cleanup(func() { assert.NoError(t, errors.Join(client.Close(), server.Close())) })
	return must(client.Open(ctx, must(m.Descriptor())(t)))(t), client, server
}

func onCard() ucp.Config {
	return ucp.Config{Transports: []uct.Transport{mlx5.Transport{}}, Devices: map[string]string{"rc_mlx5": devices[0]}, Workers: 1}
}

func testConnsShareMoreThanTheyCanLock(t *testing.T) {
	guest.AsUser(t, 8<<20, func(t *testing.T) {
		const at = 50 << 20
		devices[0] = "mlx5_0"
		m := must(ucp.Register(freshPages(t, 64<<20), ucp.RemoteAll))(t)
		remote, _, server := openThrough(t, onCard(), m)
		data, back := pattern(1<<20, 1), make([]byte, 1<<20)
		require.NoError(t, errors.Join(remote.Put(deadline(t), data, at), remote.Get(deadline(t), back, at)))
		assert.True(t, bytes.Equal(data, m.Bytes()[at:][:len(data)]) && bytes.Equal(data, back))
		assert.NoError(t, server.Path().Fallback)
		assert.Zero(t, server.Counters().ServedPuts.Bytes+server.Counters().ServedGets.Bytes)
	})
}

func testAWindowGivesAPeerOneSlice(t *testing.T) {
	eachCardTransport(t, func(l link) {
		if !l.far.HasWindows() {
			require.Equal(l.t, "rc_verbs", l.far.Transport())
			return
		}
		for _, access := range []uct.Access{0, uct.Implicit} {
			const size = 30_000
			t, near, far := l.t, append(pattern(size, 1), make([]byte, size)...), make([]byte, size+10)
			parent := must(l.far.Register(far, access))(t)
			window := must(parent.Window(far[3:][:size], uct.RemoteRead|uct.RemoteWrite))(t)
			l.putAndGet(must(l.near.Register(near, 0))(t), window)
			require.NoError(t, errors.Join(window.Close(), parent.Close()))
			assert.Equal(t, slices.Concat(make([]byte, 3), pattern(size, 1), make([]byte, 7)), far)
			assert.Equal(t, pattern(size, 1), near[size:])
		}
	})
}

func testConnsMoveADMABuf(t *testing.T) {
	const size, nearAt, farAt = 100_000, 4100, 200_001
	for _, config := range []ucp.Config{onCard(), {}} {
		fd, memory := newDMABuf(t, 1<<19)
		local, shared := must(ucp.RegisterDMABuf(fd, nearAt, size, 0))(t), must(ucp.RegisterDMABuf(fd, farAt, size, ucp.RemoteAll))(t)
		_, err := ucp.RegisterDMABuf(fd, 1, len(memory), 0)
		assert.ErrorIs(t, err, ucs.ErrInvalid)
		require.NoError(t, unix.Close(fd))
		remote, client, server := openThrough(t, config, shared)
		near, far := memory[nearAt:][:size], memory[farAt:][:size]

		copy(near, pattern(size, 1))
		require.NoError(t, errors.Join(remote.Put(deadline(t), local.Bytes(), 0), client.Flush(deadline(t))))
		assert.True(t, bytes.Equal(pattern(size, 1), far), "on %v", server.Path())
		copy(far, pattern(size, 2))
		require.NoError(t, remote.Get(deadline(t), local.Bytes(), 0))
		assert.True(t, bytes.Equal(pattern(size, 2), near))
		assert.Equal(t, config.Transports == nil, server.Counters().ServedGets.Bytes > 0, "on %v", server.Path())
		require.NoError(t, local.Close())
	}
}
