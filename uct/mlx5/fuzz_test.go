package mlx5_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/mlx5sim"
	"github.com/gouct/gouct/uct"
	"github.com/gouct/gouct/uct/mlx5"
	"github.com/gouct/gouct/uct/rc"
)

// FuzzOperations drives the WQE builders from the public endpoint. The model
// decodes what they write, and plain Go says what should come of it.
func FuzzOperations(f *testing.F) {
	fuzzScripts(f, 1, func(r *rig, model mlx5sim.Config) *host { return r.host(model, mlx5.Transport{RC: fuzzQueues}) })
}

// FuzzDCOperations is FuzzOperations for two endpoints with one initiator, so that
// entries are built both in place and as drafts.
func FuzzDCOperations(f *testing.F) {
	fuzzScripts(f, 2, func(r *rig, model mlx5sim.Config) *host {
		return r.dcHost(model, mlx5.DC{RC: fuzzQueues, Initiators: 1})
	})
}

var fuzzQueues = rc.Config{SendQueue: 16, SendBuffers: 4, ReceiveBuffers: 15}

// fuzzScripts opens its hosts once, since that takes far longer than a script does. Each
// script gets new endpoints, whose counters are about to wrap.
func fuzzScripts(f *testing.F, peers int, newHost func(*rig, mlx5sim.Config) *host) {
	var casts [4][]*scripted
	for i := range casts {
		r, model := newRig(f), mlx5sim.Config{WQCounter: uint16(0xffff - 7*i), NoBlueFlame: i&1 != 0, RoCE: i&2 != 0}
		from := newHost(r, model)
		for range peers {
			casts[i] = append(casts[i], newScripted(from, newHost(r, model)))
		}
	}
	for seed := range uint64(64) {
		f.Add(uint8(seed), random(seed, 160))
	}
	f.Fuzz(func(t *testing.T, cast uint8, script []byte) {
		players := casts[int(cast)%len(casts)]
		r := players[0].rig
		r.TB = t
		defer func() { r.TB = f }()
		for _, s := range players {
			defer s.connect()()
		}
		play(script, players...)
		require.NoError(t, r.fabric.Violations())
	})
}

func newScripted(from, to *host) *scripted {
	const size = 4096
	s := &scripted{rig: from.rig, from: from, peer: to, source: from.allocate(size), sink: from.allocate(size), want: make([]byte, size)}
	copy(s.source.Bytes(), random(9, size))
	s.target, s.key = to.expose(size, from)
	return s
}

// connect starts afresh on new endpoints, and returns what closes them.
func (s *scripted) connect() (disconnect func()) {
	clear(s.target)
	clear(s.want)
	s.messages, s.peer.inbox = nil, nil
	ours, theirs := s.from.connect(s.peer)
	s.ep = ours
	return func() {
		require.NoError(s, errors.Join(ours.Close(), theirs.Close()))
		s.settle()
	}
}

// play takes four bytes for each operation, and now and then changes the player.
func play(script []byte, players ...*scripted) {
	for turn := 0; len(script) >= 4; script = script[4:] {
		if script[2]%4 == 0 {
			turn++
		}
		s, length := players[turn%len(players)], int(script[1]) // mostly within the inline limits
		if script[0]&0x80 != 0 {
			length *= 7
		} else if script[0]&0x40 != 0 {
			length %= 56 // and often within the fast paths'
		}
		s.run(script[0]&0x7f, min(length, s.ep.Interface().Attributes().Put.MaxShort), uint64(script[2])*8, int(script[3]))
	}
	for _, s := range players {
		s.flush(s.ep, uct.FlushRemote)
		s.settle()
		require.Equal(s, s.want, s.target)
		require.Equal(s, s.messages, s.peer.inbox)
	}
}

type scripted struct {
	*rig
	ep           *uct.Endpoint
	source, sink *uct.Region
	key          *uct.RemoteKey
	from, peer   *host
	target, want []byte
	messages     [][]byte
}

func (s *scripted) run(kind byte, length int, offset uint64, variety int) {
	ep, data := s.ep, s.source.Bytes()[variety:][:length]
	limits := ep.Interface().Attributes()
	header := binary.LittleEndian.AppendUint64(nil, offset)
	pack := func(dst []byte) int { return copy(dst, data) }
	sent := func(parts ...[]byte) { s.messages = append(s.messages, append([]byte{}, bytes.Join(parts, nil)...)) }
	switch kind % 9 {
	case 0:
		s.post(func() error { return ep.AmShort(0, offset, data) })
		sent(header, data)
	case 1:
		s.post(func() error { _, err := ep.AmBcopy(0, length, pack); return err })
		sent(data)
	case 2:
		head := s.source.Bytes()[:variety/2]
		s.post(func() error { return ep.AmZcopy(0, head, split(data, s.source, variety%limits.Am.MaxIOV+1), nil) })
		sent(head, data)
	case 3:
		s.post(func() error { return ep.PutShort(data, s.key, offset) })
		copy(s.want[offset:], data)
	case 4:
		s.post(func() error { _, err := ep.PutBcopy(length, pack, s.key, offset); return err })
		copy(s.want[offset:], data)
	case 5:
		s.post(func() error {
			if variety%2 == 0 {
				return ep.PutZcopy(data, s.source, s.key, offset, nil)
			}
			return ep.PutZcopyV(split(data, s.source, variety%limits.Put.MaxIOV+1), s.key, offset, nil)
		})
		copy(s.want[offset:], data)
	case 6:
		s.get(length, offset, variety)
	case 7:
		s.atomic(uct.AtomicOp(length)%uct.NumAtomicOps, binary.LittleEndian.Uint64(s.source.Bytes()[variety:]), offset, variety)
	case 8:
		ops := []uct.BatchOp{
			{Op: uct.OpAmShort, Header: offset, Data: data[:length%40]},
			{Op: uct.OpAmShort, Header: offset, Data: data},
			{Op: uct.OpPutZcopy, Data: data, Region: s.source, Key: s.key, Offset: offset},
			{Op: uct.OpPutShort, Data: data[:length%40], Key: s.key, Offset: offset + 1},
		}
		s.post(func() error {
			n, err := ep.PostBatch(ops)
			ops = ops[n:]
			return err
		})
		sent(header, data[:length%40])
		sent(header, data)
		copy(s.want[offset:], data)
		copy(s.want[offset+1:], data[:length%40])
	}
}

func (s *scripted) get(length int, offset uint64, variety int) {
	got := s.sink.Bytes()[:length]
	s.post(func() error {
		switch variety % 3 {
		case 0:
			return s.ep.GetBcopy(got, s.key, offset, nil)
		case 1:
			return s.ep.GetZcopy(got, s.sink, s.key, offset, nil)
		}
		return s.ep.GetZcopyV(split(got, s.sink, variety%s.ep.Interface().Attributes().Get.MaxIOV+1), s.key, offset, nil)
	})
	s.flush(s.ep, uct.FlushLocal)
	require.Equal(s, s.want[offset:][:length], got)
}

func (s *scripted) atomic(op uct.AtomicOp, value, offset uint64, variety int) {
	word := s.want[offset:][:4<<(variety&1)]
	var padded [8]byte
	copy(padded[:], word)
	old := binary.LittleEndian.Uint64(padded[:])
	compare := old + uint64(variety>>1&1)
	next := [...]uint64{old + value, old & value, old | value, old ^ value, value, value}[op]
	if op == uct.AtomicCompareSwap && compare != old {
		next = old
	}
	copy(word, binary.LittleEndian.AppendUint64(nil, next))

	var got64 uint64
	var got32 uint32
	fetch := op >= uct.AtomicSwap || variety&4 != 0
	s.post(func() error {
		switch wide := len(word) == 8; {
		case op == uct.AtomicCompareSwap && wide:
			return s.ep.CompareSwap64(compare, value, s.key, offset, &got64, nil)
		case op == uct.AtomicCompareSwap:
			return s.ep.CompareSwap32(uint32(compare), uint32(value), s.key, offset, &got32, nil)
		case fetch && wide:
			return s.ep.AtomicFetch64(op, value, s.key, offset, &got64, nil)
		case fetch:
			return s.ep.AtomicFetch32(op, uint32(value), s.key, offset, &got32, nil)
		case wide:
			return s.ep.AtomicPost64(op, value, s.key, offset)
		}
		return s.ep.AtomicPost32(op, uint32(value), s.key, offset)
	})
	if fetch {
		s.flush(s.ep, uct.FlushLocal)
		require.Equal(s, old, got64|uint64(got32))
	} else {
		require.NoError(s, s.ep.Fence())
	}
}

func split(buf []byte, region *uct.Region, parts int) (iov []uct.IOV) {
	for i := range parts {
		iov = append(iov, uct.IOV{Buf: buf[len(buf)*i/parts : len(buf)*(i+1)/parts], Region: region})
	}
	return iov
}
