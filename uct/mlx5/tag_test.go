package mlx5_test

import (
	"bytes"
	"errors"
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/ucs"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
)

const exact = ^uint64(0)

// A tagRig is a sender a and a receiver b, both with tag offload.
type tagRig struct {
	*rig
	a, b       *host
	ep, back   *uct.Endpoint
	source     *uct.Region
	unexpected []unexpected
}

type unexpected struct {
	uct.TagEnvelope
	data       []byte
	rendezvous *uct.Rendezvous
}

func newTagRig(t *testing.T, model mlx5sim.Config) *tagRig {
	return newTagRigOf(t, model, mlx5.Transport{TagOffload: true})
}

func newTagRigOf(t *testing.T, model mlx5sim.Config, transport mlx5.Transport) *tagRig {
	r := &tagRig{rig: newRig(t)}
	r.a, r.b = r.host(model, transport), r.host(model, transport)
	r.ep, r.back = r.a.connect(r.b)
	r.source = r.a.allocate(1 << 17)
	copy(r.source.Bytes(), random(1, 1<<17))
	require.NoError(t, r.b.iface.SetTagHandlers(uct.TagHandlers{
		Eager: func(e uct.TagEnvelope, m uct.Message) {
			r.unexpected = append(r.unexpected, unexpected{e, append([]byte{}, m.Data...), nil})
		},
		Rendezvous: func(e uct.TagEnvelope, offer *uct.Rendezvous) {
			kept := *offer
			r.unexpected = append(r.unexpected, unexpected{e, bytes.Clone(offer.Header), &kept})
		},
	}))
	return r
}

// A receive records its callbacks, and has guard bytes after its buffer.
type receive struct {
	uct.TagReceive
	consumed, done int
	header         []byte
}

func (r *tagRig) receive(tag, mask uint64, size int) *receive {
	region := r.b.allocate(size + 8)
	rx := &receive{TagReceive: uct.TagReceive{Tag: tag, Mask: mask, Buf: region.Bytes()[:size], Region: region}}
	rx.Consumed = func(*uct.TagReceive) { rx.consumed++ }
	rx.Done = func(*uct.TagReceive) {
		rx.done++
		require.Equal(r, make([]byte, 8), region.Bytes()[size:])
		if rx.Result.Rendezvous != nil {
			rx.header = bytes.Clone(rx.Result.Rendezvous.Header)
		}
	}
	require.NoError(r, r.b.iface.PostTagReceive(&rx.TagReceive))
	return rx
}

func (r *tagRig) eagerForms(imm uint64, data []byte) map[string]func() error {
	forms := map[string]func() error{
		"bcopy": func() error {
			_, err := r.ep.TagBcopy(7, imm, len(data), func(dst []byte) int { return copy(dst, data) })
			return err
		},
		"zcopy": func() error { return r.ep.TagZcopy(7, imm, split(data, r.source, 3), nil) },
	}
	if len(data) > r.a.iface.Attributes().Tag.MaxBcopy {
		delete(forms, "bcopy")
	}
	if imm == 0 && len(data) <= r.a.iface.Attributes().Tag.MaxShort {
		forms["short"] = func() error { return r.ep.TagShort(7, data) }
	}
	return forms
}

func TestEagerMessagesArriveMatchedOrNot(t *testing.T) {
	model, sizes := mlx5sim.Config{MTU: 1024}, []int{0, 1, 16, 17, 64, 65, 220, 221, 1008, 1009, 2032, 8192}
	t.Run("whole", func(t *testing.T) { newTagRig(t, model).sendEager(t, sizes) })
	t.Run("in packets", func(t *testing.T) {
		newTagRigOf(t, model, mlx5.Transport{MultiPacket: true}).sendEager(t, append(sizes, 8193, 32<<10))
	})
}

func (r *tagRig) sendEager(t *testing.T, sizes []int) {
	matches := 0
	for _, size := range sizes {
		for _, imm := range []uint64{0, 1, 1 << 32, 0x0102030405060708} {
			data := r.source.Bytes()[3:][:size]
			want := uct.TagEnvelope{From: r.back, Tag: 7, Imm: imm}
			for form, send := range r.eagerForms(imm, data) {
				r.unexpected = nil
				r.post(send)
				r.settle()
				require.Equal(t, []unexpected{{want, data, nil}}, r.unexpected, "%s of %d", form, size)

				for _, room := range []int{size / 2, size, 40000} {
					rx := r.receive(0x107, 0xff, room)
					r.settle()
					r.post(send)
					r.settle()
					matches++
					require.Equal(t, [2]int{1, 1}, [2]int{rx.consumed, rx.done})
					require.Equal(t, want, rx.Result.TagEnvelope)
					require.Equal(t, size, rx.Result.Length)
					require.Equal(t, data[:min(size, room)], rx.Buf[:min(size, room)])
					require.Equal(t, room < size, errors.Is(rx.Result.Err, io.ErrShortBuffer), "%v", rx.Result.Err)
					require.NoError(t, rx.Region.Close())
				}
			}
		}
	}
	require.EqualValues(t, matches, r.b.adapter.Stats().TagMatches)
}

func TestTheDeviceFetchesARendezvous(t *testing.T) {
	r := newTagRig(t, mlx5sim.Config{})
	for _, size := range []int{1, 5000, 100_000} {
		rx := r.receive(7, exact, size)
		r.settle()
		r.b.adapter.SetFaults(mlx5sim.Faults{HoldResponses: true})
		var sent ucs.Completion
		_, err := r.ep.TagRendezvous(7, []byte("header"), r.source.Bytes()[:size], r.source, &sent)
		require.NoError(t, err)
		r.flush(r.ep, uct.FlushLocal)
		r.settle()
		require.Equal(t, [3]int{1, 0, 1}, [3]int{rx.consumed, rx.done, sent.Pending()})

		r.b.adapter.SetFaults(mlx5sim.Faults{})
		require.NoError(t, r.await(&sent))
		r.settle()
		require.Equal(t, uct.TagResult{TagEnvelope: uct.TagEnvelope{From: r.back, Tag: 7}, Length: size, Fetched: true}, rx.Result)
		require.Equal(t, r.source.Bytes()[:size], rx.Buf)
	}
	require.EqualValues(t, 3, r.b.adapter.Stats().TagRendezvous)
}

func TestSoftwareFinishesOtherRendezvous(t *testing.T) {
	r := newTagRig(t, mlx5sim.Config{})
	data, header := r.source.Bytes()[5:50_000], random(2, 32)
	var sent ucs.Completion
	id, err := r.ep.TagRendezvous(7, header, data, r.source, &sent)
	require.NoError(t, err)
	require.NoError(t, r.ep.TagRendezvousRequest(8, header[:9]))
	r.settle()
	require.Len(t, r.unexpected, 2)
	require.Equal(t, [][]byte{header, header[:9]}, [][]byte{r.unexpected[0].data, r.unexpected[1].data})
	require.Equal(t, [2]int{len(data), 0}, [2]int{r.unexpected[0].rendezvous.Length, r.unexpected[1].rendezvous.Length})

	sink, key := r.b.allocate(len(data)+1), &r.unexpected[0].rendezvous.Key
	require.ErrorIs(t, r.back.GetZcopy(sink.Bytes(), sink, key, 0, nil), ucs.ErrRemoteAccess)
	require.NoError(t, r.back.GetZcopy(sink.Bytes()[:len(data)], sink, key, 0, nil))
	r.flush(r.back, uct.FlushLocal)
	require.Equal(t, data, sink.Bytes()[:len(data)])
	r.ep.CancelRendezvous(id)
	require.ErrorIs(t, r.await(&sent), ucs.ErrCanceled)

	// A receive that is too short, and one that a request takes.
	short, requested := r.receive(7, exact, 100), r.receive(8, exact, 0)
	r.settle()
	sent.Reset()
	_, err = r.ep.TagRendezvous(7, header, data, r.source, &sent)
	require.NoError(t, err)
	require.NoError(t, r.ep.TagRendezvousRequest(8, header[:9]))
	r.ep.CancelRendezvous(id) // an old id, whose slot is in use again
	r.settle()
	require.Equal(t, [][]byte{header, header[:9]}, [][]byte{short.header, requested.header})
	require.Equal(t, len(data), short.Result.Length)
	require.Equal(t, 1, sent.Pending())
	require.NoError(t, r.ep.Close())
	require.ErrorIs(t, sent.Err(), ucs.ErrCanceled)
}

// The message has missed the list but is not handled yet when its receive is
// posted. The device must not give that receive to the next message.
func TestAReceivePostedBehindItsMessageIsNotMatchedTwice(t *testing.T) {
	r := newTagRig(t, mlx5sim.Config{})
	require.NoError(t, r.ep.TagShort(7, []byte("first")))
	r.fabric.Settle()
	late, other := r.receive(7, exact, 20000), r.receive(9, exact, 6)
	r.fabric.Settle()
	require.NoError(t, r.ep.TagShort(7, []byte("second")))
	r.fabric.Settle()

	var got []string
	require.NoError(t, r.b.iface.SetTagHandlers(uct.TagHandlers{Eager: func(_ uct.TagEnvelope, m uct.Message) {
		got = append(got, string(m.Data))
		r.b.iface.CancelTagReceive(&late.TagReceive, true)
	}}))
	r.settle()
	require.Equal(t, []string{"first", "second"}, got)
	require.Zero(t, late.consumed+late.done)
	require.NoError(t, late.Region.Close())

	require.NoError(t, r.ep.TagShort(9, []byte("synced")))
	r.settle()
	require.Equal(t, "synced", string(other.Buf))
}

func TestCancelRacesWithAMatchAndFreesTheList(t *testing.T) {
	r := newTagRig(t, mlx5sim.Config{})
	r.b.adapter.SetFaults(mlx5sim.Faults{Delay: 3})
	for range 5 {
		var all []*receive
		for i := range r.b.iface.Attributes().Tag.MaxReceives {
			all = append(all, r.receive(uint64(i), exact, 1))
		}
		require.ErrorIs(t, r.b.iface.PostTagReceive(&uct.TagReceive{Done: all[0].Done}), uct.ErrTagListFull)
		r.settle()
		for i := 0; i < len(all); i += 2 {
			require.NoError(t, r.ep.TagShort(uint64(i), []byte{byte(i + 1)}))
		}
		r.fabric.Settle()
		for _, rx := range all {
			r.b.iface.CancelTagReceive(&rx.TagReceive, false)
			r.b.iface.CancelTagReceive(&rx.TagReceive, false)
		}
		r.settle()
		for i, rx := range all {
			require.Equal(t, 1, rx.done)
			if i%2 == 0 {
				require.NoError(t, rx.Result.Err)
				require.Equal(t, []byte{byte(i + 1)}, rx.Buf)
			} else {
				require.ErrorIs(t, rx.Result.Err, ucs.ErrCanceled)
			}
		}
	}
}

func TestReceivesEndWithTheirSenderOrInterface(t *testing.T) {
	r := newTagRig(t, mlx5sim.Config{})
	matched, waiting := r.receive(7, exact, 50_000), r.receive(8, exact, 50_000)
	r.settle()
	r.b.adapter.SetFaults(mlx5sim.Faults{HoldResponses: true})
	_, err := r.ep.TagRendezvous(7, nil, r.source.Bytes()[:50_000], r.source, nil)
	require.NoError(t, err)
	r.settle()
	require.NoError(t, r.back.Close())
	r.settle()
	require.Equal(t, [2]int{1, 0}, [2]int{matched.done, waiting.done})
	require.ErrorIs(t, matched.Result.Err, ucs.ErrCanceled)
	require.ErrorIs(t, waiting.Region.Close(), ucs.ErrBusy)
	require.NoError(t, r.b.iface.Close())
	require.Equal(t, [2]int{1, 1}, [2]int{matched.done, waiting.done})
	require.ErrorIs(t, waiting.Result.Err, ucs.ErrCanceled)
}

func TestAPeerWithoutOffloadGetsEverythingButTags(t *testing.T) {
	r := newRig(t)
	with, without := r.host(mlx5sim.Config{}, mlx5.Transport{TagOffload: true}), r.host(mlx5sim.Config{}, mlx5.Transport{})
	there, back := with.connect(without)
	for _, ep := range []*uct.Endpoint{there, back} {
		require.False(t, ep.OffloadsTags())
		require.ErrorIs(t, ep.TagShort(1, nil), errors.ErrUnsupported)
		require.NoError(t, ep.AmShortV(0, [][]byte{[]byte("plain")}))
	}
	r.settle()
	require.Equal(t, "plain plain", string(with.inbox[0])+" "+string(without.inbox[0]))
	require.ErrorIs(t, without.iface.PostTagReceive(&uct.TagReceive{}), errors.ErrUnsupported)
}

func TestTaggedOperationsCheckTheirInputAndAllocateNothing(t *testing.T) {
	r := newTagRig(t, mlx5sim.Config{})
	local, err := r.a.domain.Allocate(8, 0)
	require.NoError(t, err)
	_, longHeader := r.ep.TagRendezvous(1, make([]byte, 33), r.source.Bytes(), r.source, nil)
	_, unreadable := r.ep.TagRendezvous(1, nil, local.Bytes(), local, nil)
	unregistered := r.b.iface.PostTagReceive(&uct.TagReceive{Buf: make([]byte, 9000), Done: func(*uct.TagReceive) {}})
	for _, err := range []error{longHeader, unreadable, unregistered, r.ep.TagShort(1, make([]byte, 3000))} {
		require.ErrorIs(t, err, ucs.ErrInvalid)
	}

	rx := uct.TagReceive{Tag: 7, Mask: exact, Buf: make([]byte, 8), Done: func(*uct.TagReceive) {}}
	var failure error
	require.Zero(t, testing.AllocsPerRun(100, func() {
		data := [8]byte{1, 2, 3}
		for form := range 3 {
			err := r.b.iface.PostTagReceive(&rx)
			r.settle()
			switch {
			case err != nil:
			case form == 0:
				err = r.ep.TagShort(7, data[:])
			case form == 1:
				_, err = r.ep.TagBcopy(7, 5, 8, func(dst []byte) int { return copy(dst, data[:]) })
			default:
				_, err = r.ep.TagRendezvous(7, data[:], r.source.Bytes()[:8], r.source, nil)
			}
			r.settle()
			if err != nil {
				failure = err
			}
		}
	}))
	require.NoError(t, failure)
	require.Equal(t, r.source.Bytes()[:8], rx.Buf)
}
