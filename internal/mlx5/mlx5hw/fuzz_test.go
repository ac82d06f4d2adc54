package mlx5hw

import (
	"bytes"
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
)

// Each builder is compared with the bytes that the layout calls for, put together
// here field by field, at any place in a small ring.

const (
	fuzzBlocks = 16
	stale      = 0xa5
)

func staleMemory(size int) []byte { return bytes.Repeat([]byte{stale}, size) }

// fields is a big-endian layout under construction.
type fields []byte

func (f fields) put(size int, value uint64) fields {
	return append(f, binary.BigEndian.AppendUint64(nil, value)[8-size:]...)
}

func (f fields) data(d Data) fields {
	return f.put(4, uint64(d.Length)).put(4, uint64(d.Key)).put(8, d.Addr)
}

// checkEntry requires that build, at the given counter, writes a control segment
// and body, and nothing outside its blocks.
func checkEntry(t *testing.T, counter uint16, body fields, build func(*WQE) Opcode) {
	const qpn, imm = 0xabcdef, 0x01020304
	ring, record := staleMemory(fuzzBlocks*BlockSize), make([]byte, 4)
	var q SendQueue
	q.Init(Ring{Buf: ring, Entries: fuzzBlocks, Record: record, Start: uint32(counter)}, qpn, NewRegister(make([]byte, 8), 0))
	w := q.Begin()
	op := build(&w)
	blocks := w.Commit(op, Signaled|Fenced, imm)
	q.Ring()

	segments := 1 + (len(body)+SegmentSize-1)/SegmentSize
	want := fields{}.put(1, uint64(op>>8)).put(2, uint64(counter)).put(1, uint64(op)).put(3, qpn).put(1, uint64(segments))
	want = append(want.put(4, 0x88).put(4, imm), body...)
	start := int(counter) % fuzzBlocks * BlockSize
	unwrapped := slices.Concat(ring[start:], ring[:start])
	require.Equal(t, []byte(want), unwrapped[:len(want)])
	require.Equal(t, (segments+3)/4, blocks)
	require.Equal(t, staleMemory(len(ring)-blocks*BlockSize), unwrapped[blocks*BlockSize:])
	require.EqualValues(t, counter+uint16(blocks), binary.BigEndian.Uint32(record))
	require.Equal(t, q.Head(), q.End(counter))

	// A draft that is posted later is the same entry.
	var drafts SendQueue
	draft := make([]Block, fuzzBlocks)
	drafts.Draft(draft)
	copy(drafts.buf, staleMemory(len(ring)))
	w = drafts.Begin()
	w.Commit(build(&w), Signaled|Fenced, imm)
	again, head := staleMemory(len(ring)), q.Head()
	q.Init(Ring{Buf: again, Entries: fuzzBlocks, Record: record, Start: uint32(counter)}, qpn, q.register)
	q.Repost(draft)
	require.Equal(t, ring, again)
	require.Equal(t, head, q.Head())
}

func FuzzInline(f *testing.F) {
	f.Add(uint16(0xffff), []byte("head"), bytes.Repeat([]byte("payload"), 30), uint32(0))
	f.Add(uint16(15), []byte{}, []byte("twelve bytes"), uint32(5))
	f.Fuzz(func(t *testing.T, counter uint16, head, payload []byte, length uint32) {
		head, payload = head[:min(len(head), 200)], payload[:min(len(payload), 700)]
		var body fields
		if n := len(head) + len(payload); n > 0 {
			body = slices.Concat(body.put(4, uint64(n)|1<<31), head, payload)
		}
		pointer := Data{Addr: 0x1122334455667788, Length: length, Key: 9}
		if length != 0 {
			// Padding is left as it was, but for the rest of the first word.
			for len(body)%SegmentSize != 0 {
				body = append(body, map[bool]byte{true: 0, false: stale}[len(body) < 8])
			}
			body = body.data(pointer)
		}
		checkEntry(t, counter, body, func(w *WQE) Opcode {
			w.Inline(head, payload)
			w.Data(pointer)
			return OpSendImm
		})
	})
}

func FuzzGather(f *testing.F) {
	f.Add(uint16(0xfffe), uint64(0x1000), uint32(7), []byte{1, 0, 255, 3, 4, 5, 6, 7, 8})
	f.Fuzz(func(t *testing.T, counter uint16, addr uint64, key uint32, lengths []byte) {
		body := fields{}.put(4, uint64(key+1)).put(4, 0).put(8, 0).put(8, addr).put(4, uint64(key)).put(4, 0)
		var list []Data
		for i, length := range lengths[:min(len(lengths), MaxSegments-3)] {
			list = append(list, Data{Addr: addr + uint64(i), Length: uint32(length) << (i % 24), Key: key ^ uint32(i)})
			if length != 0 {
				body = body.data(list[i])
			}
		}
		checkEntry(t, counter, body, func(w *WQE) Opcode {
			w.XRC(key + 1)
			w.Remote(addr, key)
			for _, d := range list {
				w.Data(d)
			}
			return OpRead
		})
	})
}

func FuzzDCAddress(f *testing.F) {
	f.Add(uint16(0xffff), uint64(0x1122334455667788), uint32(0xabcdef), uint16(7), true)
	f.Add(uint16(15), uint64(1), uint32(0xff000001), uint16(0xc000), false)
	f.Fuzz(func(t *testing.T, counter uint16, key uint64, target uint32, lid uint16, compact bool) {
		d := Destination{LID: lid, Compact: compact, GID: [16]byte{0: 0xfe, 15: byte(key)}}
		word := uint64(target & 0xffffff)
		if !compact {
			word |= 1 << 31
		}
		body := fields{}.put(8, key).put(4, word).put(4, uint64(lid))
		if !compact {
			body = append(body.put(8, 0).put(8, 0), d.GID[:]...)
		}
		vector := d.Encode()
		vector.SetDCTarget(target, key)
		checkEntry(t, counter, body.put(8, key).put(4, uint64(target)).put(4, 0), func(w *WQE) Opcode {
			w.Address(&vector)
			w.Remote(key, target)
			return OpWrite
		})
	})
}

func FuzzAtomic(f *testing.F) {
	f.Add(uint16(15), uint64(0x0102030405060708), uint64(2), uint64(1<<63), uint64(0xff00))
	f.Fuzz(func(t *testing.T, counter uint16, a, b, c, d uint64) {
		check := func(want Opcode, operands fields, build func(*WQE) Opcode) {
			checkEntry(t, counter, append(fields{}.put(8, a).put(8, 0), operands...), func(w *WQE) Opcode {
				w.Remote(a, 0)
				require.Equal(t, want, build(w))
				return want
			})
		}
		check(0x12, fields{}.put(8, a).put(8, 0), func(w *WQE) Opcode { return w.FetchAdd(a) })
		check(0x11, fields{}.put(8, b).put(8, a), func(w *WQE) Opcode { return w.CompareSwap(a, b) })
		for size, modifier := range map[int]Opcode{4: 0x800, 8: 0x900} {
			check(modifier|0x15, fields{}.put(size, a).put(size, b), func(w *WQE) Opcode { return w.MaskedAdd(size, a, b) })
			check(modifier|0x14, fields{}.put(size, c).put(size, a).put(size, d).put(size, b),
				func(w *WQE) Opcode { return w.MaskedSwap(size, a, b, c, d) })
		}
	})
}

func FuzzAddress(f *testing.F) {
	f.Add(uint16(15), uint32(0x123456), uint32(7), uint8(0x35), false, []byte("a GID of sixteen"))
	f.Add(uint16(1), uint32(0xffffffff), uint32(7), uint8(0xff), true, []byte{})
	f.Fuzz(func(t *testing.T, counter uint16, qpn, word uint32, small uint8, compact bool, gid []byte) {
		d := Destination{
			QPN: qpn, QKey: word, Rate: small >> 4, SL: small & 0xf, PathBits: small, LID: counter, Compact: compact,
			GRH: true, TrafficClass: small, HopLimit: ^small, GIDIndex: small, FlowLabel: word,
		}
		copy(d.GID[:], gid)
		copy(d.MAC[:], gid)
		body := fields{}.put(4, uint64(word)).put(4, 0).put(1, 0).put(3, uint64(qpn)).put(1, uint64(small)).put(1, uint64(small)).put(2, uint64(counter))
		if !compact {
			body[8] = 0x80
			body = append(body.put(4, 0), d.MAC[:]...).put(1, uint64(small)).put(1, uint64(^small))
			body = append(body.put(4, 1<<30|uint64(small)<<20|uint64(word)&0xfffff), d.GID[:]...)
		}
		checkEntry(t, counter, body, func(w *WQE) Opcode {
			av := d.Encode()
			w.Address(&av)
			return OpSend
		})
	})
}

func FuzzTagList(f *testing.F) {
	for action := range uint8(3) {
		f.Add(uint16(15), action, uint16(3), uint64(0x0102030405060708), uint32(action))
	}
	f.Fuzz(func(t *testing.T, counter uint16, action uint8, index uint16, tag uint64, length uint32) {
		op := ListOp{
			Action: ListAction(action % 3), Signaled: action&4 != 0, Counted: action&8 != 0, Unexpected: ^index,
			Index: index, Tag: tag, Mask: ^tag, Buffer: Data{Addr: tag, Length: length, Key: 5},
		}
		body := fields{}.put(1, uint64(op.Action)<<4).put(1, uint64(action&4<<5|action&8<<3)).put(2, uint64(index))
		body = body.put(4, uint64(^index)).put(8, 0).put(8, tag).put(8, ^tag)
		if op.Action == ListAppend && length == 0 {
			body = body.data(Data{Key: 0x100})
		} else if op.Action == ListAppend {
			body = body.data(op.Buffer)
		}
		checkEntry(t, counter, body, func(w *WQE) Opcode {
			w.TagList(op)
			return OpTagList
		})
	})
}

func FuzzFill(f *testing.F) {
	for n := range 60 {
		f.Add(uint8(4), []byte("0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ")[:n])
	}
	f.Fuzz(func(t *testing.T, offset uint8, data []byte) {
		at := int(offset) % BlockSize
		data = data[:min(len(data), BlockSize-at)]
		got, want := staleMemory(3*BlockSize), staleMemory(3*BlockSize)
		blockAt(got, 1).Fill(at, data)
		copy(want[BlockSize+at:], data)
		require.Equal(t, want, got)
	})
}

func FuzzDeviceMemory(f *testing.F) {
	f.Add([]byte("twelve bytes"), []byte("and then twenty-seven more."))
	f.Add([]byte{}, []byte("8 bytes."))
	f.Fuzz(func(t *testing.T, head, payload []byte) {
		want := slices.Concat(head, payload)
		want = append(want, make([]byte, -len(want)&7)...)
		got := staleMemory(len(want) + 8)
		WriteDeviceMemory(got, head, payload)
		require.Equal(t, append(want, staleMemory(8)...), got)
	})
}

// FuzzSharedQueue frees slots in any order, and follows the links as a device does.
func FuzzSharedQueue(f *testing.F) {
	f.Add(uint16(0xfffd), []byte{3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5})
	f.Fuzz(func(t *testing.T, counter uint16, frees []byte) {
		const entries, stride = 8, 32
		ring := Ring{Buf: make([]byte, entries*stride), Entries: entries, Stride: stride, Record: make([]byte, 4), Start: uint32(counter)}
		q, next := NewSharedQueue(ring), int(counter)%entries
		var posted []int
		for _, pick := range frees {
			for !q.Full() {
				d := Data{Addr: uint64(counter), Length: 1 + uint32(pick), Key: 3}
				require.Equal(t, next, q.Post(d))
				require.NotContains(t, posted, next)
				slot := ring.Buf[next*stride:][:stride]
				require.Equal(t, []byte(fields{}.data(d)), slot[SegmentSize:])
				posted, next = append(posted, next), int(binary.BigEndian.Uint16(slot[2:]))
				counter++
			}
			q.Ring()
			require.Len(t, posted, entries-1)
			require.EqualValues(t, counter, binary.BigEndian.Uint32(ring.Record))
			i := int(pick) % len(posted)
			q.Free(uint16(posted[i]))
			posted = slices.Delete(posted, i, i+1)
		}
	})
}

func FuzzCQE(f *testing.F) {
	for _, last := range []byte{0x00, 0x01, 0x24, 0x28, 0x2c, 0xd0, 0xf0} {
		f.Add(uint32(1<<32-4), true, append(bytes.Repeat([]byte{0, 0, 0, 20}, 31), 0, 0, 0, last))
		f.Add(uint32(0), false, append(bytes.Repeat([]byte{0, 0, 0, 40}, 15), 0, 0, 0, last))
	}
	f.Fuzz(func(t *testing.T, index uint32, wide bool, content []byte) {
		const entries = 4
		stride := map[bool]int{false: 64, true: 128}[wide]
		ring := Ring{Buf: staleMemory(entries * stride), Entries: entries, Stride: stride, Record: make([]byte, 8), Start: index}
		entry := ring.Buf[int(index%entries)*stride:][:stride]
		copy(entry, content)
		var q CompletionQueue
		q.Init(ring, 1, make([]byte, 64))

		last := entry[stride-1]
		cqe := q.Peek()
		require.Equal(t, uint32(last&1) == index/entries&1 && last>>4 != 0xf, cqe != nil)
		if cqe == nil {
			return
		}
		require.Equal(t, entry[stride-CQESize:], cqe[:])
		require.NotEmpty(t, cqe.String())
		if payload, ok := q.Scattered(cqe); ok && len(payload) > 0 {
			require.EqualValues(t, cqe.Length(), len(payload))
			require.LessOrEqual(t, mem.Addr(payload)-mem.Addr(entry)+uint64(len(payload)), uint64(stride-32))
		}
	})
}

func FuzzDumpWQE(f *testing.F) {
	f.Add([]byte{8, 0, 0, 0x14, 0, 0, 1, 63, 63: 0}, false)
	f.Add([]byte{0, 0, 0, 0x0a, 0, 0, 1, 5, 24: 0x80, 64: 0xff, 79: 0}, true)
	f.Fuzz(func(t *testing.T, wqe []byte, datagram bool) {
		dump := DumpWQE(wqe, datagram)
		if len(wqe) < SegmentSize || len(wqe) < int(wqe[7]&MaxSegments)*SegmentSize {
			require.Contains(t, dump, "truncated")
		}
		require.Less(t, len(dump), 8<<10)
	})
}
