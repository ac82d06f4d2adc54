package mlx5hw

import "fmt"

// An Opcode is what a WQE does. Its high byte is the opcode's modifier.
type Opcode uint16

// The opcodes of send queues.
const (
	OpNop            Opcode = 0x00
	OpSendInvalidate Opcode = 0x01
	OpWrite          Opcode = 0x08
	OpWriteImm       Opcode = 0x09
	OpSend           Opcode = 0x0a
	OpSendImm        Opcode = 0x0b
	OpRead           Opcode = 0x10
	OpCompareSwap    Opcode = 0x11
	OpFetchAdd       Opcode = 0x12
	OpMaskedSwap     Opcode = 0x14
	OpMaskedAdd      Opcode = 0x15
	OpUMR            Opcode = 0x25 // changes a memory key
	OpTagList        Opcode = 0x28

	// A masked atomic takes one of these modifiers.
	modifier32 Opcode = 0x08 << 8
	modifier64 Opcode = 0x09 << 8
)

var opcodeNames = map[Opcode]string{
	OpNop: "NOP", OpSendInvalidate: "SEND_INV", OpWrite: "WRITE", OpWriteImm: "WRITE_IMM",
	OpSend: "SEND", OpSendImm: "SEND_IMM", OpRead: "READ", OpCompareSwap: "CSWAP", OpFetchAdd: "FADD",
	OpMaskedSwap: "MASKED_CSWAP", OpMaskedAdd: "MASKED_FADD", OpUMR: "UMR", OpTagList: "TAG_LIST",
}

func (op Opcode) base() Opcode { return op & 0xff }

func (op Opcode) String() string {
	if name, ok := opcodeNames[op.base()]; ok {
		return name
	}
	return fmt.Sprintf("opcode %#x", uint16(op))
}

// Flags are the control segment's fence, completion and event bits.
type Flags uint8

// The flags of a WQE.
const (
	// Solicited raises an event at a receiver that sleeps for solicited ones.
	Solicited Flags = 1 << 1
	// Signaled asks for a CQE, which also retires all earlier WQEs.
	Signaled Flags = 1 << 3
	// Fenced holds the WQE back until earlier reads and atomics have completed.
	Fenced Flags = 4 << fenceShift
	// Ordered, the strong-order fence, holds it back until all earlier WQEs have
	// completed. It takes the place of Fenced.
	Ordered Flags = 3 << fenceShift
	// AfterUMR, the small fence, holds it back until earlier changes to keys have
	// taken effect. The other two do that too.
	AfterUMR Flags = 1 << fenceShift

	fenceShift = 5
)
