package main

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func generate(text string) (string, error) {
	g := generator{declared: map[string]bool{}, kernel: kernel{
		constants: map[string]uint64{"MLX5_CMD_OP_2ERR_QP": 0x507},
		structs: map[string]layout{"qpc": {0x80, map[string]member{
			"state": {offset: 0, size: 4}, "reserved_at_4": {offset: 4, size: 0x3c}, "dbr_addr": {offset: 0x40, size: 64},
		}}},
	}}
	code, err := g.file("x.layout", text)
	return string(code), err
}

func TestEachKindOfWordBecomesGo(t *testing.T) {
	code, err := generate(`enum MLX5_CMD_OP_ Op: 2ERR_QP NEW=7 # a comment
struct qpc: state
  dbr_addr rre@0x5:1
struct query_qp_out 0x100: qpc@0x80:qpc`)
	require.NoError(t, err)
	for _, want := range []string{
		`Op2ErrQP += 0x507`, `OpNew += 7`, `QPCSize = 16`, `State\(\) Field +{ return Field{b, 0x0, 4} }`,
		`DBRAddr\(\) Field64 +{ return Field64{b, 0x40} }`, `RRE\(\) Flag +{ return Flag{b, 0x5} }`, `QPC\(\) QPC { return QPC\(b\[16:\]\) }`,
	} {
		require.Regexp(t, want, code)
	}
}

func TestWhatContradictsTheKernelIsRefused(t *testing.T) {
	for text, want := range map[string]string{
		"struct qpc: colour":        "colour: not in the BTF",
		"struct cqc: status":        "struct cqc: not in the BTF",
		"enum MLX5_CMD_OP_ Op: FLY": "FLY: not in the BTF",
		"struct qpc: ours@0x3f:2":   "overlaps dbr_addr",
		"struct qpc: ours@0x80:1":   "ends after",
	} {
		_, err := generate(text)
		require.ErrorContains(t, err, want)
	}
}
