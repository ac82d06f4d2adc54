package mlx5

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
	"github.com/gouct/gouct/internal/rdma/tmh"
	"github.com/gouct/gouct/uct"
)

type sendVector struct {
	vectorHead
	QPType                       string `json:"qp_type"`
	Blocks                       int    `json:"ring_wqebbs"`
	PI                           uint16
	QPN, Imm                     uint32
	Opcode, Opmod, FM            uint8
	Signal, Solicited, BlueFlame bool
	TagSlot                      int `json:"tag_slot"`
	Segs                         []segmentVector
	Atomic                       *struct {
		Op             string
		Size           uint8
		Value, Compare hexWord
	}

	DS, WQEBBs                   int
	Bytes, Mask, DBRec, Doorbell hexBytes
	NextPI                       uint16 `json:"next_pi"`
	MMIOLen                      int    `json:"mmio_len"`
	// The device reads nothing past an entry's end, so we need not write it.
	PastEnd hexBytes `json:"past_end"`
}

type segmentVector struct {
	Type               string
	Addr               hexWord
	RKey, LKey, Len    uint32
	Data               hexBytes
	Size               int
	Add, Swap, Compare hexWord
	SwapAdd            hexWord `json:"swap_add"`
	SwapMask           hexWord `json:"swap_mask"`
	CompareMask        hexWord `json:"compare_mask"`
	Boundary           hexWord `json:"field_boundary"`

	TMH *tagHeaderVector
	RVH *struct {
		VA        hexWord
		RKey, Len uint32
	}
	Op        mlx5hw.ListAction
	Signaled  bool   `json:"cqe_req"`
	Counted   bool   `json:"sw_cnt_valid"`
	Count     uint16 `json:"sw_cnt"`
	Index     uint16
	Tag, Mask hexWord

	Ext        bool
	Link       string
	QKey, DQPN uint32
	Rate       uint8 `json:"stat_rate"`
	SL, MLID   uint8
	RLID       uint16
	GRH        struct {
		RMAC, RGID hexBytes
		TClass     uint8
		HopLimit   uint8  `json:"hop_limit"`
		Present    bool   `json:"grh_bit"`
		GIDIndex   uint8  `json:"sgid_index"`
		FlowLabel  uint32 `json:"flow_label"`
	}
}

type tagHeaderVector struct {
	Op      tmh.Op
	Context uint32 `json:"app_ctx"`
	Tag     hexWord
}

func TestGoldenSend(t *testing.T) {
	eachVector(t, []string{"send"}, func(t *testing.T, v sendVector) {
		require.Contains(t, []string{"rc", "ud"}, v.QPType)
		v.check(t, func(sq *mlx5hw.TemplateQueue) {
			v.build(t, &sq.SendQueue)
			v.ring(sq)
		})
		if post := v.fromTemplate(t); post != nil && mlx5hw.CanPost() {
			v.check(t, post)
			v.check(t, func(sq *mlx5hw.TemplateQueue) {
				sq.DeferRings(true)
				post(sq)
				v.ring(sq)
			})
		}
	})
}

func (v sendVector) ring(sq *mlx5hw.TemplateQueue) {
	if v.Producer == "rdma-core" && v.DS == 1 { // it spares BlueFlame a bare control segment
		sq.RingBatch()
	} else {
		sq.Ring()
	}
}

func (v sendVector) flags() mlx5hw.Flags {
	flags := mlx5hw.Flags(v.FM << 5)
	if v.Signal {
		flags |= mlx5hw.Signaled
	}
	if v.Solicited {
		flags |= mlx5hw.Solicited
	}
	return flags
}

// check posts an entry, and compares all the memory that the device would see.
func (v sendVector) check(t *testing.T, post func(*mlx5hw.TemplateQueue)) {
	const half = 256
	ring, record, page := queueMemory(t, v.Blocks*mlx5hw.BlockSize), queueMemory(t, 4), queueMemory(t, 2*half)
	register := mlx5hw.NewRegister(page, 0)
	if v.BlueFlame {
		register = mlx5hw.NewRegister(page, half)
	}
	var sq mlx5hw.TemplateQueue
	sq.Init(mlx5hw.Ring{Buf: ring, Entries: v.Blocks, Record: record, Start: uint32(v.PI)}, v.QPN, register)
	post(&sq)

	start := int(v.PI) % v.Blocks * mlx5hw.BlockSize
	unwrapped := slices.Concat(ring[start:], ring[:start])
	requireMasked(t, v.Bytes, v.Mask, unwrapped[:v.DS*mlx5hw.SegmentSize])
	requireMasked(t, v.Bytes, v.Mask, sq.Bytes(v.PI))
	requireStale(t, unwrapped[v.WQEBBs*mlx5hw.BlockSize:], "the rest of the ring")
	require.Equal(t, v.NextPI, sq.Head())
	require.Equal(t, v.NextPI, sq.End(v.PI))
	require.Equal(t, []byte(v.DBRec), record)
	require.Equal(t, []byte(v.Doorbell), page[:8])
	require.Equal(t, unwrapped[:v.MMIOLen], page[:v.MMIOLen])
	requireStale(t, page[v.MMIOLen:], "the rest of the register")
	require.NotContains(t, DumpWQE(sq.Bytes(v.PI), v.QPType == "ud"), "truncated")
}

// build goes through the general builder.
func (v sendVector) build(t *testing.T, sq *mlx5hw.SendQueue) {
	w, op := sq.Begin(), mlx5hw.Opcode(v.Opcode)
	for i := 0; i < len(v.Segs); i++ {
		switch s := v.Segs[i]; s.Type {
		case "raddr":
			w.Remote(uint64(s.Addr), s.RKey)
		case "data":
			w.Data(s.data())
		case "inline":
			inline := s.inline()
			w.Inline(inline[:len(inline)/3], inline[len(inline)/3:])
		case "atomic", "masked_cs", "masked_fa":
			// The driver chooses the opcode and operands, from the operation alone.
			op = appendAtomic(&w, v.atomic(t))
		case "av":
			av := s.destination(t).Encode()
			w.Address(&av)
		case "tm":
			list := mlx5hw.ListOp{
				Action: s.Op, Signaled: s.Signaled, Counted: s.Counted, Unexpected: s.Count,
				Index: s.Index, Tag: uint64(s.Tag), Mask: uint64(s.Mask),
			}
			if s.Op == mlx5hw.ListAppend {
				i++
				list.Buffer = v.Segs[i].data()
			}
			w.TagList(list)
		default:
			t.Fatalf("unknown segment type %q", s.Type)
		}
	}
	require.Equal(t, mlx5hw.Opcode(v.Opmod)<<8|mlx5hw.Opcode(v.Opcode), op)
	require.Equal(t, v.WQEBBs, w.Commit(op, v.flags(), v.Imm))
}

// fromTemplate returns how the fast path would post the entry, if it would.
func (v sendVector) fromTemplate(t *testing.T) func(*mlx5hw.TemplateQueue) {
	if v.WQEBBs > mlx5hw.TemplateBlocks || len(v.Segs) == 0 {
		return nil
	}
	op, segments := mlx5hw.Opcode(v.Opcode), v.Segs
	if segments[0].Type == "av" {
		segments = segments[1:]
	}
	if len(segments) == 0 {
		return nil
	}
	first, last := segments[0], segments[len(segments)-1]
	var size int
	var data []byte
	var fill func(*mlx5hw.Block)
	const lead = amPayloadOffset - mlx5hw.InlineHeaderSize
	switch inline := last.inline(); {
	case (op == mlx5hw.OpSend || op == mlx5hw.OpSendImm) && len(segments) == 1 && len(inline) >= lead:
		size, data, fill = amPayloadOffset, inline[lead:], func(b *mlx5hw.Block) {
			b[0].SetInline(len(inline), binary.LittleEndian.Uint32(inline))
			b[0][1] = binary.LittleEndian.Uint64(inline[4:])
		}
	case op == mlx5hw.OpWrite && len(inline) > 0:
		size, data, fill = putDataOffset, inline, func(b *mlx5hw.Block) { b[1].SetInlineLength(len(inline)) }
	case (op == mlx5hw.OpWrite || op == mlx5hw.OpRead) && len(segments) == 2:
		size, fill = 2*mlx5hw.SegmentSize, func(b *mlx5hw.Block) { b[1].SetData(uint64(last.Addr), last.Len, last.LKey) }
	case op == mlx5hw.OpFetchAdd:
		size, fill = 3*mlx5hw.SegmentSize, func(b *mlx5hw.Block) {
			b[1].SetOperands(uint64(v.Atomic.Value), 0)
			b[2].SetData(uint64(last.Addr), last.Len, last.LKey)
		}
	default:
		return nil
	}
	return func(sq *mlx5hw.TemplateQueue) {
		if v.Segs[0].Type == "av" {
			av := v.Segs[0].destination(t).Encode()
			sq.SetAddress(&av)
		}
		form := sq.Form(op, v.flags()&^mlx5hw.Signaled, v.Imm, size)
		b, blocks := sq.Start(&form), form.Blocks
		if len(data) > 0 {
			blocks = sq.Extend(&form, len(data))
		}
		require.Equal(t, v.WQEBBs, blocks)
		if first.Type == "raddr" {
			b[0].SetRemote(uint64(first.Addr), first.RKey)
		}
		fill(b)
		if v.Signal {
			sq.Signal()
		}
		if len(data) >= mlx5hw.LongData {
			mlx5hw.PostLong(sq, b.At(size), data)
			return
		}
		b.Fill(size, data)
		mlx5hw.Post(sq)
	}
}

func (v sendVector) atomic(t *testing.T) uct.Atomic {
	require.NotNil(t, v.Atomic)
	for op := range uct.NumAtomicOps {
		if op.String() == v.Atomic.Op {
			return uct.Atomic{Op: op, Size: v.Atomic.Size, Value: uint64(v.Atomic.Value), Compare: uint64(v.Atomic.Compare)}
		}
	}
	t.Fatalf("unknown atomic %q", v.Atomic.Op)
	return uct.Atomic{}
}

func (s segmentVector) data() mlx5hw.Data {
	return mlx5hw.Data{Addr: uint64(s.Addr), Length: s.Len, Key: s.LKey}
}

func (s segmentVector) inline() []byte {
	var b []byte
	if s.TMH != nil {
		b = tmh.Header{Op: s.TMH.Op, Context: s.TMH.Context, Tag: uint64(s.TMH.Tag)}.Append(b)
	}
	if s.RVH != nil {
		b = tmh.Source{Addr: uint64(s.RVH.VA), Length: s.RVH.Len, Key: s.RVH.RKey}.Append(b)
	}
	return append(b, s.Data...)
}

func (s segmentVector) destination(t *testing.T) mlx5hw.Destination {
	require.Contains(t, []string{"ib", "roce"}, s.Link)
	d := mlx5hw.Destination{
		QPN: s.DQPN, QKey: s.QKey, RoCE: s.Link == "roce", Rate: s.Rate, SL: s.SL, PathBits: s.MLID, LID: s.RLID,
		Compact: !s.Ext, GRH: s.GRH.Present, TrafficClass: s.GRH.TClass, HopLimit: s.GRH.HopLimit,
		GIDIndex: s.GRH.GIDIndex, FlowLabel: s.GRH.FlowLabel,
	}
	copy(d.MAC[:], s.GRH.RMAC)
	copy(d.GID[:], s.GRH.RGID)
	return d
}
