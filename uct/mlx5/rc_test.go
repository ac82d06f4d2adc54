package mlx5_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/devx"
	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/rc"
)

func TestACanceledGetNeverWritesLater(t *testing.T) {
	for _, size := range []int{8, 1 << 16} { // inside the CQE, and by the device
		r := newRig(t)
		a, b, ep := r.pair(mlx5sim.Config{}, mlx5.Transport{})
		source, key := b.expose(size, a)
		copy(source, random(1, size))
		region := a.allocate(size)

		a.adapter.SetFaults(mlx5sim.Faults{HoldResponses: true})
		var comp ucs.Completion
		require.NoError(t, ep.GetZcopy(region.Bytes(), region, key, 0, &comp))
		r.settle()
		require.EqualValues(t, 1, a.adapter.Stats().Reads, "the get is under way")
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		require.ErrorIs(t, ep.Await(ctx, &comp), context.DeadlineExceeded)
		cancel()
		require.Zero(t, comp.Pending())
		require.ErrorIs(t, comp.Err(), ucs.ErrCanceled)

		pattern := random(2, size)
		copy(region.Bytes(), pattern)
		a.adapter.SetFaults(mlx5sim.Faults{})
		r.settle()
		require.Equal(t, pattern, region.Bytes())
	}
}

func TestOnlyARemoteFlushMakesPutsVisible(t *testing.T) {
	r := newRig(t)
	a, b, ep := r.pair(mlx5sim.Config{}, mlx5.Transport{})
	b.adapter.SetFaults(mlx5sim.Faults{HoldWrites: true})
	target, key := b.expose(4096, a)
	source := a.allocate(len(target))
	for round := range uint64(3) {
		before, want := bytes.Clone(target), random(round, len(target))
		copy(source.Bytes(), want)
		var put ucs.Completion
		require.NoError(t, ep.PutShort(want[:8], key, 0))
		require.NoError(t, ep.PutZcopy(source.Bytes()[8:], source, key, 8, &put))
		require.NoError(t, r.await(&put))
		r.flush(ep, uct.FlushLocal)
		clear(source.Bytes()) // reusable, as promised
		require.Equal(t, before, target, "the model must still hold the data, or this test shows nothing")

		// The target looks the moment that it is told, by any other means.
		seen := false
		require.NoError(t, a.iface.Flush(uct.FlushRemote, &ucs.Completion{Done: func(err error) {
			require.NoError(t, err)
			require.Equal(t, want, target)
			seen = true
		}}))
		r.until(func() bool { return seen })
	}
}

func TestAFenceHoldsAPutBehindAGet(t *testing.T) {
	for _, fence := range []bool{false, true} {
		r := newRig(t)
		a, b, ep := r.pair(mlx5sim.Config{}, mlx5.Transport{})
		target, key := b.expose(3, a)
		copy(target, "old")
		a.adapter.SetFaults(mlx5sim.Faults{HoldResponses: true})
		got := make([]byte, 3)
		require.NoError(t, ep.GetBcopy(got, key, 0, nil))
		if fence {
			require.NoError(t, ep.Fence())
		}
		require.NoError(t, ep.PutShort([]byte("new"), key, 0))
		r.settle()
		a.adapter.SetFaults(mlx5sim.Faults{})
		r.flush(ep, uct.FlushRemote)
		require.Equal(t, map[bool]string{false: "new", true: "old"}[fence], string(got))
		require.Equal(t, "new", string(target))
	}
}

func TestFetchedValuesAreInHostOrder(t *testing.T) {
	for _, model := range []mlx5sim.Config{{}, {BigEndianAtomics: true}, {PlainCQEReplies: true}} {
		r := newRig(t)
		a, b, ep := r.pair(model, mlx5.Transport{})
		target, key := b.expose(16, a)
		le := binary.LittleEndian
		le.PutUint64(target, 0x01020304_05ffffff)
		le.PutUint32(target[8:], 0x0102ffff)

		var comp ucs.Completion
		var old64 [3]uint64
		var old32 [3]uint32
		require.NoError(t, ep.AtomicFetch64(uct.AtomicAdd, 1, key, 0, &old64[0], &comp))
		require.NoError(t, ep.CompareSwap64(0x01020304_06000000, 0x11223344_55667788, key, 0, &old64[1], &comp))
		require.NoError(t, ep.AtomicFetch64(uct.AtomicXor, 0xff, key, 0, &old64[2], &comp))
		require.NoError(t, ep.AtomicFetch32(uct.AtomicAdd, 1, key, 8, &old32[0], &comp))
		require.NoError(t, ep.CompareSwap32(0x01030000, 0x11223344, key, 8, &old32[1], &comp))
		require.NoError(t, ep.AtomicFetch32(uct.AtomicAnd, 0xffff00ff, key, 8, &old32[2], &comp))
		require.NoError(t, r.await(&comp))
		require.Equal(t, [3]uint64{0x01020304_05ffffff, 0x01020304_06000000, 0x11223344_55667788}, old64)
		require.Equal(t, [3]uint32{0x0102ffff, 0x01030000, 0x11223344}, old32)
		require.EqualValues(t, 0x11223344_55667777, le.Uint64(target))
		require.EqualValues(t, 0x11220044, le.Uint64(target[8:]))

		require.ErrorIs(t, ep.AtomicPost64(uct.AtomicAdd, 1, key, 4), ucs.ErrInvalid)
		require.ErrorIs(t, ep.AtomicFetch32(uct.AtomicAdd, 1, key, 2, &old32[0], &comp), ucs.ErrInvalid)
		r.settle()
		require.EqualValues(t, 6, a.adapter.Stats().Atomics)
	}
}

func TestCountersWrap(t *testing.T) {
	for age, posts := range map[uint32]int{0: 200_000, 0x7f << 24: 3000, 0xff << 24: 3000} {
		t.Run(fmt.Sprintf("CQ index %#x", uint64(age)+1<<24), func(t *testing.T) {
			r := newRig(t)
			model := mlx5sim.Config{CQCounter: 1<<24 - 5, WQCounter: math.MaxUint16 - 2}
			aged := [2]mlx5.Aged{{Age: age}, {Age: age}}
			a, b := r.hostOf(model, &aged[0], &aged[0].Hardware), r.hostOf(model, &aged[1], &aged[1].Hardware)

			// This one closes with completions on both sides of the wrap.
			doomed, doomedPeer := a.connect(b)
			var ended ucs.Completion
			for i := range 10 {
				require.NoError(t, doomed.AmZcopy(0, []byte{byte(i)}, nil, &ended))
			}
			r.fabric.Settle()
			require.NoError(t, doomed.Close())
			require.NoError(t, doomedPeer.Close())
			require.Zero(t, ended.Pending())
			require.NoError(t, ended.Err(), "they had all completed")
			r.settle()
			require.Equal(t, []byte{0, 1, 2, 3, 4, 5, 6, 7, 8, 9}, bytes.Join(b.inbox, nil))

			b.inbox = nil
			a.adapter.SetFaults(mlx5sim.Faults{Delay: 3})
			ep, _ := a.connect(b)
			postMixedSizes(r, a, b, ep, posts)
		})
	}
}

// postMixedSizes posts entries of one to four blocks, and checks that each
// completes once and in order, and that no flush ends before what it covers.
func postMixedSizes(r *rig, a, b *host, ep *uct.Endpoint, posts int) {
	rng, data := rand.New(rand.NewPCG(1, 2)), a.allocate(512)
	copy(data.Bytes(), random(3, 512))
	var want [][]byte
	tracked, ended := 0, 0
	next := func(arrivals int) *ucs.Completion {
		turn := tracked
		tracked++
		return &ucs.Completion{Done: func(err error) {
			if err != nil || turn != ended || int(b.adapter.Stats().Receives) < arrivals {
				r.Fatalf("completion %d came in turn %d, or early, with %v", turn, ended, err)
			}
			ended++
		}}
	}
	base := int(b.adapter.Stats().Receives)
	for i := range posts {
		payload := data.Bytes()[rng.IntN(256):][:rng.IntN(225)]
		header := binary.LittleEndian.AppendUint64(nil, uint64(i))
		want = append(want, append(header, payload...))
		if i%7 == 0 {
			comp := next(base + len(want))
			r.post(func() error { return ep.AmZcopy(0, header, []uct.IOV{{Buf: payload, Region: data}}, comp) })
		} else {
			r.post(func() error { return ep.AmShort(0, uint64(i), payload) })
		}
		if i%1001 == 0 || i == posts-1 {
			require.NoError(r, ep.Flush(uct.FlushLocal, next(base+len(want))))
		}
	}
	r.settle()
	require.Equal(r, tracked, ended)
	require.Len(r, b.inbox, posts)
	for i := range want {
		if !bytes.Equal(want[i], b.inbox[i]) {
			r.Fatalf("message %d is %x, not %x", i, b.inbox[i], want[i])
		}
	}
}

// capacity returns how many one-block posts the endpoints take in all, while the
// device stands still.
func capacity(r *rig, h *host, key *uct.RemoteKey, endpoints []*uct.Endpoint) (n int) {
	for _, ep := range endpoints {
		for ep.PutShort([]byte{1}, key, 0) == nil {
			n++
		}
	}
	var comp ucs.Completion
	require.NoError(r, h.iface.Flush(uct.FlushLocal, &comp))
	require.NoError(r, r.await(&comp))
	return n
}

func TestManyEndpointsShareASmallCQ(t *testing.T) {
	const count = 1000
	r := newRig(t)
	transport := mlx5.Transport{RC: rc.Config{SendCQ: 64, SendQueue: 64}}
	a, b := r.host(mlx5sim.Config{}, transport), r.host(mlx5sim.Config{}, transport)
	b.adapter.SetFaults(mlx5sim.Faults{FlushReceives: true})
	_, key := b.expose(8, a)
	ours, theirs := make([]*uct.Endpoint, count), make([]*uct.Endpoint, count)
	for i := range count {
		ours[i], theirs[i] = a.connect(b)
	}
	full := capacity(r, a, key, ours[:2])
	require.InDelta(t, 64, full, 3)

	// Endpoints that send once and fall quiet must not stall the rest.
	everyone := func(round uint64) {
		b.inbox = nil
		for i, ep := range ours {
			r.post(func() error { return ep.AmShort(0, round<<32|uint64(i), nil) })
		}
		r.settle()
		seen := map[uint64]bool{}
		for _, message := range b.inbox {
			seen[binary.LittleEndian.Uint64(message)-round<<32] = true
		}
		require.Len(t, b.inbox, count)
		for i := range uint64(count) {
			require.True(t, seen[i], "endpoint %d", i)
		}
	}
	everyone(1)

	// Half are closed with sends outstanding, beside a survivor's, and their
	// numbers are reused at once.
	for i := 0; i < count; i += 2 {
		var doomed, survivor ucs.Completion
		r.post(func() error { return ours[i+1].AmZcopy(1, nil, nil, &survivor) })
		r.post(func() error { return ours[i].AmZcopy(1, nil, nil, &doomed) })
		number := queuePairNumber(ours[i])
		require.NoError(t, ours[i].Close())
		require.NoError(t, theirs[i].Close())
		require.Zero(t, doomed.Pending())
		require.ErrorIs(t, doomed.Err(), ucs.ErrCanceled)
		ours[i], theirs[i] = a.connect(b)
		require.Equal(t, number, queuePairNumber(ours[i]))
		require.NoError(t, r.await(&survivor))
	}
	everyone(2)
	for _, ep := range ours {
		require.NoError(t, ep.Err())
	}
	capacity(r, a, key, nil)
	require.Equal(t, full, capacity(r, a, key, ours[:2]), "all credits are back")

	// So are all receive buffers: they fill with no "receiver not ready".
	refusals := b.adapter.Stats().RNRs
	for i := range 255 {
		for ours[i].AmShort(0, 0, nil) != nil {
			r.fabric.Step()
			a.worker.Progress()
		}
	}
	r.fabric.Step()
	require.Equal(t, refusals, b.adapter.Stats().RNRs)
}

func queuePairNumber(ep *uct.Endpoint) uint32 {
	return binary.LittleEndian.Uint32((*driver.EndpointHost)(ep).Driver().Address()[1:])
}

func TestCreditsReturnWithMessagesOrInGrants(t *testing.T) {
	const window, messages = 8, 100
	r := newRig(t)
	transport := mlx5.Transport{RC: rc.Config{Window: window}}
	a, b := r.host(mlx5sim.Config{}, transport), r.host(mlx5sim.Config{}, transport)
	there, back := a.connect(b)
	for i := range uint64(messages) {
		require.NoError(t, there.AmShort(0, i, nil))
		r.settle()
		require.NoError(t, back.AmShort(0, i, nil))
		r.settle()
	}
	require.EqualValues(t, messages, b.adapter.Stats().Sends, "replies carry the credits")

	for range window {
		require.NoError(t, there.AmShort(0, 0, nil))
	}
	for range window - 1 { // the last reply's credit is still on its way
		require.NoError(t, back.AmShort(0, 0, nil))
	}
	r.fabric.Settle()
	require.ErrorIs(t, there.AmShort(0, 0, nil), ucs.ErrNoResource)
	require.ErrorIs(t, back.AmShort(0, 0, nil), ucs.ErrNoResource)

	// Two full windows, with requests queued on both, must not deadlock.
	for _, ep := range []*uct.Endpoint{there, back} {
		require.NoError(t, ep.Enqueue(&uct.Request{Run: func() uct.Outcome {
			if ep.AmShort(0, 0, nil) != nil {
				return uct.Blocked
			}
			return uct.Finished
		}}))
	}
	r.settle()
	require.Len(t, a.inbox, messages+window)
	require.Len(t, b.inbox, messages+window+1)
	require.EqualValues(t, messages+window+1, b.adapter.Stats().Sends, "one pure grant")
}

func TestGetsStopAtTheReadLimit(t *testing.T) {
	r := newRig(t)
	a, b, ep := r.pair(mlx5sim.Config{}, mlx5.Transport{RC: rc.Config{ReadBytes: 2000}})
	source, key := b.expose(3000, a)
	copy(source, random(1, 3000))
	region := a.allocate(3000)
	get := func(at int) error { return ep.GetZcopy(region.Bytes()[at:at+1000], region, key, uint64(at), nil) }
	require.NoError(t, get(0))
	require.NoError(t, get(1000))
	require.ErrorIs(t, get(2000), ucs.ErrNoResource)
	r.post(func() error { return get(2000) })
	r.flush(ep, uct.FlushLocal)
	require.Equal(t, source, region.Bytes())
}

func TestLongShortsGoThroughDeviceMemory(t *testing.T) {
	r := newRig(t)
	a, b, ep := r.pair(mlx5sim.Config{}, mlx5.Transport{})
	target, key := b.expose(2048, a)
	first, second, put := random(1, 1001), random(2, 2036), random(3, 2047)
	require.NoError(t, ep.AmShort(0, 1, first))
	require.NoError(t, ep.AmShort(0, 2, second)) // finds it in use
	r.flush(ep, uct.FlushLocal)
	require.NoError(t, ep.PutShort(put, key, 1))
	r.flush(ep, uct.FlushRemote)
	require.Equal(t, [][]byte{append([]byte{1, 7: 0}, first...), append([]byte{2, 7: 0}, second...)}, b.inbox)
	require.Equal(t, put, target[1:])
	require.EqualValues(t, 2, a.adapter.Stats().FromDeviceMemory)
}

func TestFailuresAreNamedAndEndEverything(t *testing.T) {
	for name, c := range map[string]struct {
		cause func(b *host, region *uct.Region)
		want  error
		words string
	}{
		"a dead link": {
			func(b *host, _ *uct.Region) { b.adapter.SetFaults(mlx5sim.Faults{Unreachable: true}) },
			ucs.ErrPeerFailed, "did not answer any retry",
		},
		"no receive posted": {
			func(b *host, _ *uct.Region) { b.adapter.SetFaults(mlx5sim.Faults{RNR: true}) },
			ucs.ErrPeerFailed, "had no receive posted",
		},
		"a revoked key": {
			func(_ *host, region *uct.Region) { require.NoError(t, region.Close()) },
			ucs.ErrRemoteAccess, "refused the key, range or permission",
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			path := devx.PathOptions{AckTimeout: time.Millisecond, RNRRetries: 2}
			a, b, ep := r.pair(mlx5sim.Config{}, mlx5.Transport{Hardware: mlx5.Hardware{Path: path}})
			region := b.allocate(8)
			key := a.keyOf(region)
			c.cause(b, region)

			var comp ucs.Completion
			result := uint64(42)
			require.NoError(t, ep.AmShort(0, 0, nil))
			require.NoError(t, ep.AtomicFetch64(uct.AtomicAdd, 1, key, 0, &result, &comp))
			require.NoError(t, ep.Flush(uct.FlushRemote, &comp))
			err := r.await(&comp)
			require.ErrorIs(t, err, c.want)
			require.ErrorContains(t, err, c.words)
			var completion *mlx5.CompletionError
			require.ErrorAs(t, err, &completion)
			require.Regexp(t, `^(SEND|FADD) qp 0x`, completion.WQE)
			require.EqualValues(t, 42, result)
			require.Equal(t, err, ep.AmShort(0, 0, nil))
		})
	}
}

func TestPortsOfUnequalMTUUseTheSmaller(t *testing.T) {
	r := newRig(t)
	large, small := r.host(mlx5sim.Config{MTU: 4096}, mlx5.Transport{}), r.host(mlx5sim.Config{MTU: 1024}, mlx5.Transport{})
	there, back := large.connect(small)
	for ep, hosts := range map[*uct.Endpoint][2]*host{there: {large, small}, back: {small, large}} {
		for _, size := range []int{1, 1025, 1 << 20} {
			target, key := hosts[1].expose(size, hosts[0])
			source, sink := hosts[0].allocate(size), hosts[0].allocate(size)
			copy(source.Bytes(), random(uint64(size), size))
			require.NoError(t, ep.PutZcopy(source.Bytes(), source, key, 0, nil))
			require.NoError(t, ep.GetZcopy(sink.Bytes(), sink, key, 0, nil))
			r.flush(ep, uct.FlushRemote)
			require.True(t, bytes.Equal(source.Bytes(), target) && bytes.Equal(target, sink.Bytes()), "%d bytes", size)
		}
	}
}

func TestAFailedSetUpLeavesNothing(t *testing.T) {
	r := newRig(t)
	adapter, err := r.fabric.NewAdapter(mlx5sim.Config{})
	require.NoError(t, err)
	worker, err := uct.NewWorker()
	require.NoError(t, err)
	defer func() { require.NoError(t, worker.Close()) }()
	setUp := func() error {
		domain, err := mlx5.Transport{Hardware: mlx5.Hardware{Sim: adapter.Open}}.Open("SIM ")
		if err != nil {
			return err
		}
		defer func() { require.NoError(t, domain.Close()) }()
		iface, err := domain.OpenInterface(worker, uct.InterfaceConfig{})
		if err != nil {
			return err
		}
		defer func() { _ = iface.Close() }() // the failure may strike here too
		ep, err := iface.NewEndpoint(uct.EndpointConfig{})
		if err != nil {
			return err
		}
		return ep.Connect(ep.Address())
	}
	failures := 0
	for step := 0; ; step++ {
		happened := adapter.Fail(mlx5sim.Failure{After: step, Syndrome: 0xbad})
		if err := setUp(); err != nil {
			require.ErrorIs(t, err, syscall.EREMOTEIO)
			failures++
		}
		require.Zero(t, adapter.Objects(), "step %d", step)
		if !happened() {
			break
		}
	}
	require.Greater(t, failures, 15)
}

func newModel(t *testing.T) mlx5.Hardware {
	adapter, err := newRig(t).fabric.NewAdapter(mlx5sim.Config{})
	require.NoError(t, err)
	return mlx5.Hardware{Sim: adapter.Open}
}

func TestModelTakesTheNamesThatACardDoes(t *testing.T) {
	model := newModel(t)
	for _, name := range []string{"sim", " SIM ", "sim:1", "sim:1/devx"} {
		domain, err := mlx5.Transport{Hardware: model}.Open(name)
		require.NoError(t, err, name)
		require.Equal(t, mlx5.SimDevice, domain.Device().Name)
		require.NoError(t, domain.Close())
	}
	_, err := mlx5.Transport{Hardware: model}.Open("sim:2")
	require.ErrorContains(t, err, "sim:2")
}

func TestBadSettingsAndNamesAreRefused(t *testing.T) {
	model := newModel(t)
	for want, open := range map[string]func() (*uct.Domain, error){
		"CQESize is 32":           func() (*uct.Domain, error) { return mlx5.Transport{Hardware: mlx5.Hardware{CQESize: 32}}.Open("") },
		"SendQueue is 3":          func() (*uct.Domain, error) { return mlx5.Transport{RC: rc.Config{SendQueue: 3}}.Open("") },
		"needs Hardware.Sim":      func() (*uct.Domain, error) { return mlx5.Transport{}.Open("sim") },
		"has no kernel":           func() (*uct.Domain, error) { return mlx5.Transport{Hardware: model}.Open("sim/verbs") },
		"is not a device name":    func() (*uct.Domain, error) { return mlx5.Transport{}.Open("mlx5_0:one") },
		`no mlx5 device "absent"`: func() (*uct.Domain, error) { return mlx5.Transport{}.Open("absent:1") },
	} {
		_, err := open()
		require.ErrorIs(t, err, ucs.ErrInvalid)
		require.ErrorContains(t, err, want)
	}
}

// overrunning reports a CQ's first completion event as its overrun.
type overrunning struct{ devx.Driver }

func (d overrunning) Subscribe(channel *os.File, h devx.Handle, event devx.EventType, cookie uint64) error {
	switch event {
	case devx.EventCompletion:
		return nil
	case devx.EventCQError:
		event = devx.EventCompletion
	}
	return d.Driver.Subscribe(channel, h, event, cookie)
}

func TestAFailedCQFailsTheEndpointsAndLetsTheWorkerSleep(t *testing.T) {
	r := newRig(t)
	var transport mlx5.Transport
	a := r.hostOf(mlx5sim.Config{}, openFunc(func() (*uct.Domain, error) {
		sim := transport.Sim
		transport.Sim = func() (devx.Driver, error) {
			driver, err := sim()
			return overrunning{driver}, err
		}
		return transport.Open(mlx5.SimDevice)
	}), &transport.Hardware)
	ep, _ := a.connect(r.host(mlx5sim.Config{}, mlx5.Transport{}))
	require.True(t, a.worker.Arm())
	require.NoError(t, ep.Probe())
	r.settle()
	require.False(t, a.worker.Arm())
	r.settle()
	require.ErrorIs(t, ep.Err(), ucs.ErrDevice)
	require.True(t, a.worker.Arm())
}

type openFunc func() (*uct.Domain, error)

func (openFunc) Name() string                       { return "" }
func (openFunc) Capabilities() uct.Capabilities     { return uct.Capabilities{} }
func (openFunc) Devices() ([]uct.Device, error)     { return nil, nil }
func (f openFunc) Open(string) (*uct.Domain, error) { return f() }
