package softrma

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/rand/v2"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/internal/driver"
)

const testMessage = 64

// A pipe is a Channel with room for a few messages.
type pipe struct {
	slots      [3][testMessage]byte
	sizes      [3]int
	head, tail int
}

func (p *pipe) send(size int, pack uct.Packer) (int, error) {
	if p.tail-p.head == len(p.slots) {
		return 0, ucs.ErrNoResource
	}
	i := p.tail % len(p.slots)
	n, err := driver.Pack(pack, p.slots[i][:size])
	if err == nil {
		p.sizes[i] = n
		p.tail++
	}
	return n, err
}

func (p *pipe) deliver(to *Link) error {
	for p.head < p.tail {
		i := p.head % len(p.slots)
		err := to.Receive(p.slots[i][:p.sizes[i]])
		p.head++
		if err != nil {
			return err
		}
	}
	return nil
}

type tableDriver struct {
	*Table
}

func (tableDriver) OpenInterface(*driver.InterfaceHost, uct.InterfaceConfig) (driver.Interface, error) {
	return nil, ucs.ErrInvalid
}
func (tableDriver) Close() error { return nil }

type noHost struct{}

func (noHost) Finished(*ucs.Completion) {}
func (noHost) Fail(err error)           { panic(err) }

type rig struct {
	table             Table
	domain            *uct.Domain
	out, back         pipe
	initiator, target *Link
}

func newRig(tb testing.TB) *rig {
	r := new(rig)
	r.domain = driver.NewDomain("test", uct.Device{}, tableDriver{&r.table})
	tb.Cleanup(func() { require.NoError(tb, r.domain.Close()) })
	r.initiator = NewLink(PackChannel(r.out.send), testMessage, new(Table), noHost{})
	r.target = NewLink(PackChannel(r.back.send), testMessage, &r.table, nil)
	return r
}

func (r *rig) share(tb testing.TB, buf []byte, access uct.Access) (*uct.Region, *uct.RemoteKey) {
	region, err := r.domain.Register(buf, access)
	require.NoError(tb, err)
	packed, err := region.PackKey()
	require.NoError(tb, err)
	key, err := r.domain.UnpackKey(packed)
	require.NoError(tb, err)
	return region, key
}

func (r *rig) step() error {
	if err := r.out.deliver(r.target); err != nil {
		return err
	}
	r.target.Progress()
	r.initiator.Progress()
	return r.back.deliver(r.initiator)
}

// retry posts until the operation is accepted.
func (r *rig) retry(post func() error) error {
	for {
		if err := post(); err != ucs.ErrNoResource { //nolint:errorlint // never wrapped
			return err
		}
		if err := r.step(); err != nil {
			return err
		}
	}
}

func (r *rig) flush(comp *ucs.Completion) error {
	err := r.retry(func() error { return r.initiator.Flush(uct.FlushRemote, comp) })
	for err == nil && comp.Pending() > 0 {
		err = r.step()
	}
	return err
}

func TestFencedOperationsActAsOnLocalMemory(t *testing.T) {
	r, random := newRig(t), rand.NewChaCha8([32]byte{1})
	rng := rand.New(random)
	remote, model := make([]byte, 4096), make([]byte, 4096)
	_, key := r.share(t, remote, uct.RemoteAll)
	var comp ucs.Completion
	var got, want [][]byte
	for range 3000 {
		buf := make([]byte, 2+rng.IntN(3000))
		_, _ = random.Read(buf)
		offset := uint64(rng.IntN(len(remote)-len(buf))) &^ 7
		iov := []uct.IOV{{Buf: buf[:len(buf)/2]}, {Buf: buf[len(buf)/2:]}}
		var post func() error
		switch rng.IntN(4) {
		case 0:
			copy(model[offset:], buf)
			post = func() error { return r.initiator.PutZcopy(iov, key, offset, &comp) }
		case 1:
			buf = buf[:min(len(buf), testMessage-PutOverhead)]
			copy(model[offset:], buf)
			post = func() error {
				_, err := r.initiator.PutBcopy(len(buf), func(dst []byte) int { return copy(dst, buf) }, key, offset)
				return err
			}
		case 2:
			got, want = append(got, buf), append(want, bytes.Clone(model[offset:][:len(buf)]))
			post = func() error { return r.initiator.GetZcopy(iov, key, offset, &comp) }
		case 3:
			a := uct.Atomic{Op: uct.AtomicOp(rng.IntN(int(uct.NumAtomicOps))), Size: 4 << rng.IntN(2), Value: uint64(rng.Uint32())}
			result, old := make([]byte, a.Size), make([]byte, a.Size)
			Apply(a, model[offset:], old)
			got, want = append(got, result), append(want, old)
			post = func() error { return r.initiator.Atomic(a, key, offset, result, &comp) }
		}
		require.NoError(t, r.retry(post))
		if rng.IntN(8) == 0 {
			r.initiator.FenceAll()
		} else {
			r.initiator.Fence()
		}
	}
	require.NoError(t, r.flush(&comp))
	require.True(t, r.initiator.Idle())
	require.Equal(t, model, remote)
	require.Equal(t, want, got)
}

func TestApply(t *testing.T) {
	const old, value uint64 = 0x01020304_050607ff, 0x10203040_0c0d0e01
	for op, want := range map[uct.AtomicOp]uint64{
		uct.AtomicAdd: old + value, uct.AtomicAnd: old & value, uct.AtomicOr: old | value,
		uct.AtomicXor: old ^ value, uct.AtomicSwap: value, uct.AtomicCompareSwap: value,
	} {
		for _, size := range []uint8{4, 8} {
			word, result := binary.LittleEndian.AppendUint64(nil, old), make([]byte, size)
			before := bytes.Clone(word)
			Apply(uct.Atomic{Op: op, Size: size, Value: value, Compare: old}, word, result)
			require.Equal(t, before[:size], result)
			require.Equal(t, append(binary.LittleEndian.AppendUint64(nil, want)[:size], before[size:]...), word, op)
			after := bytes.Clone(word)
			Apply(uct.Atomic{Op: uct.AtomicCompareSwap, Size: size, Value: 1, Compare: 2}, word, nil)
			require.Equal(t, after, word)
		}
	}
}

func TestTargetRefusesBadAccess(t *testing.T) {
	add := uct.Atomic{Size: 8, Value: 1}
	operations := map[string]func(*Link, *uct.RemoteKey, uint64) error{
		"put":    func(l *Link, k *uct.RemoteKey, at uint64) error { return l.PutShort([]byte("12345678"), k, at) },
		"get":    func(l *Link, k *uct.RemoteKey, at uint64) error { return l.GetBcopy(make([]byte, 8), k, at, nil) },
		"atomic": func(l *Link, k *uct.RemoteKey, at uint64) error { return l.Atomic(add, k, at, nil, nil) },
	}
	for name, post := range operations {
		for fault, why := range map[string]refusal{
			"past the end": outOfRange, "wrapping": outOfRange, "secret": unknownKey, "slot": unknownKey,
			"closed": unknownKey, "permission": forbidden, "alignment": misaligned,
		} {
			if fault == "alignment" && name != "atomic" {
				continue
			}
			t.Run(name+"/"+fault, func(t *testing.T) {
				r, memory, access, offset := newRig(t), make([]byte, 96), uct.RemoteAll, uint64(0)
				if fault == "permission" {
					access = map[string]uct.Access{"put": uct.RemoteRead, "get": uct.RemoteWrite, "atomic": uct.RemoteWrite}[name]
				}
				region, key := r.share(t, memory[32:64], access)
				switch fault {
				case "past the end":
					offset = 25
				case "wrapping":
					offset = math.MaxUint64 - 7
				case "alignment":
					offset = 4
				case "secret":
					driver.KeyOf(key).Binding.Base++
				case "slot":
					driver.KeyOf(key).Binding.Key = math.MaxUint32
				case "closed":
					require.NoError(t, region.Close())
				}
				_, good := r.share(t, memory[32:64], uct.RemoteAll)
				require.NoError(t, post(r.initiator, key, offset))
				require.NoError(t, r.initiator.PutShort([]byte("too late"), good, 0))
				require.Equal(t, refusalErrors[why], r.flush(new(ucs.Completion)))
				require.True(t, r.target.Refused())
				require.Equal(t, make([]byte, 96), memory)
			})
		}
	}
}

func TestPeerCannotHoldRegionOpen(t *testing.T) {
	r := newRig(t)
	region, key := r.share(t, make([]byte, 1<<16), uct.RemoteRead)
	local, _ := r.share(t, make([]byte, 1<<16), 0)
	var comp ucs.Completion
	require.NoError(t, r.initiator.GetZcopy([]uct.IOV{{Buf: local.Bytes(), Region: local}}, key, 0, &comp))
	require.NoError(t, r.step())
	require.NoError(t, region.Close())
	require.ErrorIs(t, local.Close(), ucs.ErrBusy)
	err := r.flush(&comp)
	require.ErrorIs(t, err, ucs.ErrRemoteAccess)
	r.initiator.Abort(err)
	require.Zero(t, comp.Pending())
	require.Equal(t, err, comp.Err())
	require.NoError(t, local.Close())
}

func TestLongReplyDoesNotStarveOwnPut(t *testing.T) {
	r := newRig(t)
	r.initiator.table, r.target.host = &r.table, noHost{}
	landed := make([]byte, 1000)
	_, long := r.share(t, make([]byte, 1<<20), uct.RemoteRead)
	_, short := r.share(t, landed, uct.RemoteWrite)
	var get ucs.Completion
	require.NoError(t, r.initiator.GetBcopy(make([]byte, 1<<20), long, 0, &get))
	require.NoError(t, r.out.deliver(r.target))
	data := bytes.Repeat([]byte{7}, len(landed))
	require.NoError(t, r.target.PutZcopy([]uct.IOV{{Buf: data}}, short, 0, nil))
	for range 30 {
		require.NoError(t, r.step())
	}
	require.Equal(t, data, landed)
	require.Equal(t, 1, get.Pending())
}

func TestUnreadRepliesAreBounded(t *testing.T) {
	r := newRig(t)
	for range maxReplies + len(r.back.slots) {
		require.NoError(t, r.target.Receive([]byte{byte(kindFlush)}))
	}
	require.ErrorIs(t, r.target.Receive([]byte{byte(kindFlush)}), ucs.ErrProtocol)
}

func TestOperationsDoNotAllocate(t *testing.T) {
	r := newRig(t)
	_, key := r.share(t, make([]byte, 1024), uct.RemoteAll)
	buf, comp := make([]byte, 1024), new(ucs.Completion)
	iov := []uct.IOV{{Buf: buf}}
	posts := []func() error{
		func() error { return r.initiator.PutShort(buf[:8], key, 0) },
		func() error { return r.initiator.PutZcopy(iov, key, 0, comp) },
		func() error { return r.initiator.GetBcopy(buf, key, 0, comp) },
		func() error { return r.initiator.Atomic(uct.Atomic{Size: 8}, key, 0, buf[:8], comp) },
	}
	require.Zero(t, testing.AllocsPerRun(20, func() {
		for _, post := range posts {
			if r.retry(post) != nil || r.flush(comp) != nil {
				t.Fail()
			}
		}
	}))
}

func TestCloseEndsAccessFromOtherGoroutines(t *testing.T) {
	r := newRig(t)
	var wg sync.WaitGroup
	for range 40 { // enough to grow the table under the readers
		buf := make([]byte, 8)
		region, key := r.share(t, buf, uct.RemoteAll)
		wg.Go(func() {
			for i := 0; i < 1000 && r.table.Write(KeyOf(key), 0, []byte("written!")) == nil; {
				i++
			}
		})
		defer func() {
			require.NoError(t, region.Close())
			clear(buf)
			require.ErrorIs(t, r.table.Read(KeyOf(key), 0, buf), ucs.ErrRemoteAccess)
			t.Cleanup(func() { wg.Wait(); require.Equal(t, make([]byte, 8), buf) })
		}()
	}
}

func FuzzReceive(f *testing.F) {
	var h header
	f.Add(append(h.place(kindPut, Key{}, 24), "12345678"...), true)
	f.Add(bytes.Clone(h.get(Key{}, 1, 31)), true)
	f.Add(bytes.Clone(h.atomic(kindFetch, uct.Atomic{Size: 8, Value: 1}, Key{}, 8)), true)
	f.Add([]byte{byte(kindReply), 1, 2, 3}, false)
	f.Add([]byte{byte(kindRefusal), 9}, false)
	f.Fuzz(func(t *testing.T, msg []byte, knowsKey bool) {
		r, memory := newRig(t), make([]byte, 96)
		_, key := r.share(t, memory[32:64], uct.RemoteAll)
		msg = bytes.Clone(msg)
		if knowsKey && len(msg) >= placeSize {
			KeyOf(key).put(msg[keyOffset:])
		}
		require.NoError(t, r.target.GetBcopy(memory[32:40], key, 0, nil))
		_ = r.target.Receive(msg)
		clear(memory[32:64])
		require.Equal(t, make([]byte, 96), memory)
	})
}
