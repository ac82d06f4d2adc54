package mlx5

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/gouct/gouct/internal/mem"
	"github.com/gouct/gouct/internal/mlx5/mlx5hw"
)

type completionVector struct {
	vectorHead
	Size         int `json:"cqe_size"`
	Entries      int `json:"cq_entries"`
	CI           uint32
	Queue        string
	QueueEntries int    `json:"queue_entries"`
	Unexpected   uint16 `json:"sw_phase_cnt"`
	// Fill and Fields are what Bytes was composed from.
	Fill   uint8
	Fields map[string]json.RawMessage
	Bytes  hexBytes

	Polled int
	WC     map[string]json.RawMessage
	NextCI uint32 `json:"next_ci"`
	DBRec  hexBytes
}

func TestGoldenCompletion(t *testing.T) {
	eachVector(t, []string{"cqe"}, func(t *testing.T, v completionVector) {
		ring := mlx5hw.Ring{
			Buf: queueMemory(t, v.Entries*v.Size), Entries: v.Entries, Stride: v.Size, Record: queueMemory(t, 8), Start: v.CI,
		}
		copy(ring.Buf[int(v.CI%uint32(v.Entries))*v.Size:], v.Bytes)
		var cq mlx5hw.CompletionQueue
		cq.Init(ring, 0, queueMemory(t, 4096))

		cqe := cq.Peek()
		require.Equal(t, v.Polled == 1, cqe != nil)
		if cqe != nil {
			got := v.report(t, &cq, cqe)
			for field, raw := range v.WC {
				require.Contains(t, got, field)
				if field == "flags" {
					var flags []string
					require.NoError(t, json.Unmarshal(raw, &flags))
					slices.Sort(flags)
					raw = fmt.Append(nil, flags)
				}
				require.Equal(t, string(raw), got[field], field)
			}
			require.NotContains(t, DumpCQE(v.Bytes), "unknown kind")
			cq.Consume()
		}
		cq.Publish()
		require.Equal(t, v.NextCI, cq.Index())
		require.Equal(t, []byte(v.DBRec), ring.Record[:4])
	})
}

// What verbs calls the parser's answers.
var (
	statusNames = map[mlx5hw.Syndrome]string{
		mlx5hw.SyndromeLocalLength: "LOC_LEN_ERR", mlx5hw.SyndromeLocalOperation: "LOC_QP_OP_ERR",
		mlx5hw.SyndromeLocalProtection: "LOC_PROT_ERR", mlx5hw.SyndromeFlushed: "WR_FLUSH_ERR",
		mlx5hw.SyndromeWindowBind: "MW_BIND_ERR", mlx5hw.SyndromeBadResponse: "BAD_RESP_ERR",
		mlx5hw.SyndromeLocalAccess: "LOC_ACCESS_ERR", mlx5hw.SyndromeRemoteInvalid: "REM_INV_REQ_ERR",
		mlx5hw.SyndromeRemoteAccess: "REM_ACCESS_ERR", mlx5hw.SyndromeRemoteOperation: "REM_OP_ERR",
		mlx5hw.SyndromeRetryExceeded: "RETRY_EXC_ERR", mlx5hw.SyndromeRNRExceeded: "RNR_RETRY_EXC_ERR",
		mlx5hw.SyndromeRemoteAborted: "REM_ABORT_ERR",
	}
	sentNames = map[mlx5hw.Opcode]string{
		mlx5hw.OpWrite: "RDMA_WRITE", mlx5hw.OpWriteImm: "RDMA_WRITE", mlx5hw.OpRead: "RDMA_READ",
		mlx5hw.OpSend: "SEND", mlx5hw.OpSendImm: "SEND", mlx5hw.OpSendInvalidate: "SEND",
		mlx5hw.OpCompareSwap: "COMP_SWAP", mlx5hw.OpFetchAdd: "FETCH_ADD",
	}
	tagEventNames = map[mlx5hw.TagEvent]string{
		mlx5hw.TagNoEvent: "RECV", mlx5hw.TagCompletionCanceled: "RECV", mlx5hw.TagUntagged: "TM_NO_TAG",
		mlx5hw.TagAppended: "TM_ADD", mlx5hw.TagRemoved: "TM_DEL", mlx5hw.TagSynced: "TM_SYNC",
	}
)

// report returns the parser's view of an entry, in the form of a vector's wc.
func (v completionVector) report(t *testing.T, cq *mlx5hw.CompletionQueue, cqe *mlx5hw.CQE) map[string]string {
	number := func(n uint32) string { return fmt.Sprint(n) }
	word := func(w uint64) string { return fmt.Sprintf(`"0x%016x"`, w) }
	source, header, event := cqe.Source(), cqe.TagHeader(), cqe.TagEvent()
	require.Equal(t, string(v.Fields["uidx"]), number(cqe.UserIndex()))
	if !cqe.Failed() {
		require.Equal(t, string(v.Fields["solicited"]), fmt.Sprint(cqe.Solicited()))
	}

	index, length := uint32(cqe.Counter()), cqe.Length()
	switch {
	case !cqe.Failed() && (event.Matches() || event.Delivers()):
		index = uint32(cqe.TagIndex())
	case v.Queue != "srq":
		index %= uint32(v.QueueEntries)
	}
	if op := cqe.Opcode(); cqe.Kind() == mlx5hw.KindSent && (op == mlx5hw.OpCompareSwap || op == mlx5hw.OpFetchAdd) {
		length = 8
	}
	status, opcode, flags := v.classify(cqe)
	got := map[string]string{
		"status": `"` + status + `"`, "opcode": `"` + opcode + `"`, "flags": fmt.Sprint(flags),
		"qp_num": number(cqe.QPN()), "wr_index": number(index), "byte_len": number(length),
		"imm": number(cqe.Immediate()), "vendor_err": number(uint32(cqe.VendorSyndrome())),
		"src_qp": number(source.QPN), "slid": number(uint32(source.LID)), "sl": number(uint32(source.SL)),
		"dlid_path_bits": number(uint32(source.PathBits)), "timestamp": word(cqe.Timestamp()),
		"tag": word(header.Tag), "app_ctx": number(header.Context),
	}
	if !cqe.Failed() && cqe.HasPayload() {
		require.Contains(t, v.WC, "scattered")
		payload, ok := cq.Scattered(cqe)
		require.True(t, ok)
		got["scattered"] = fmt.Sprintf(`"%x"`, scatterAsPosted(t, cqe, payload))
	}
	return got
}

func (v completionVector) classify(cqe *mlx5hw.CQE) (status, opcode string, flags []string) {
	kind, event := cqe.Kind(), cqe.TagEvent()
	if cqe.Failed() {
		return cmp.Or(statusNames[cqe.Syndrome()], "GENERAL_ERR"), "", nil
	}
	listed, unexpected := cqe.ListResult()
	status, opcode = "SUCCESS", cmp.Or(tagEventNames[event], "TM_RECV")
	switch {
	case kind == mlx5hw.KindSent:
		opcode = sentNames[cqe.Opcode()]
	case kind == mlx5hw.KindWriteImm:
		opcode = "RECV_RDMA_WITH_IMM"
	case event == mlx5hw.TagRemoved && !listed:
		status = "TM_ERR"
	case event == mlx5hw.TagConsumedSoftware || event == mlx5hw.TagExpectedSoftware || event == mlx5hw.TagCompletionCanceled:
		status = "TM_RNDV_INCOMPLETE"
	}
	sentImm := kind == mlx5hw.KindSent && (cqe.Opcode() == mlx5hw.OpWriteImm || cqe.Opcode() == mlx5hw.OpSendImm)
	for name, set := range map[string]bool{
		"GRH":           kind != mlx5hw.KindSent && cqe.Source().GRH,
		"WITH_IMM":      sentImm || kind == mlx5hw.KindWriteImm || kind == mlx5hw.KindReceivedImm,
		"WITH_INV":      kind == mlx5hw.KindReceivedRevoke,
		"TM_MATCH":      event.Matches(),
		"TM_DATA_VALID": event.Delivers(),
		"TM_SYNC_REQ":   (event == mlx5hw.TagAppended || event == mlx5hw.TagRemoved) && unexpected != v.Unexpected,
	} {
		if set {
			flags = append(flags, name)
		}
	}
	slices.Sort(flags)
	return status, opcode, flags
}

// scatterAsPosted returns what a payload leaves in the two buffers of the entry
// that the CQE completes.
func scatterAsPosted(t *testing.T, cqe *mlx5hw.CQE, payload []byte) []byte {
	if cqe.Kind() == mlx5hw.KindSent {
		return payload // we never ask for a reply inside its CQE, so have nothing that copies one
	}
	const entries, split = 16, 8
	buffer := queueMemory(t, 128)
	first := mlx5hw.Data{Addr: mem.Addr(buffer), Length: split}
	second := mlx5hw.Data{Addr: first.Addr + split, Length: uint32(len(buffer) - split)}
	ring := mlx5hw.Ring{
		Buf: queueMemory(t, entries*mlx5hw.BlockSize), Entries: entries, Stride: mlx5hw.BlockSize,
		Record: queueMemory(t, 4), Start: uint32(cqe.Counter()),
	}
	q := mlx5hw.NewSharedQueue(ring)
	q.Post(first, second)
	require.True(t, q.Scatter(cqe.Counter(), payload))
	requireStale(t, buffer[len(payload):], "the rest of the buffer")
	return buffer[:len(payload)]
}
