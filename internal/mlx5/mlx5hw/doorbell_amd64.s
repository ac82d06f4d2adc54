#include "go_asm.h"
#include "textflag.h"

// PUBLISH writes the head of the queue in AX to its doorbell record, makes that
// and the WQE precede any write-combining store, and loads the register into DX
// and its next half into DI.
#define PUBLISH \
	MOVWLZX SendQueue_head(AX), BX     \
	BSWAPL  BX                         \
	MOVQ    SendQueue_record(AX), DX   \
	MOVL    BX, (DX)                   \
	SFENCE                             \
	MOVQ    SendQueue_register(AX), DX \
	MOVQ    Register_address(DX), DI

// func RingDirect(q *SendQueue, block *Block)
TEXT ·RingDirect(SB), NOSPLIT, $0-16
	MOVQ    q+0(FP), AX
	MOVQ    block+8(FP), SI
	PUBLISH
	VMOVDQU 0(SI), Y0
	VMOVDQU 32(SI), Y1
	VMOVDQU Y0, 0(DI)
	VMOVDQU Y1, 32(DI)
	SFENCE
	XORQ    $const_usualHalf, Register_address(DX)
	VZEROUPPER
	RET

// func RingTwo(q *SendQueue, first, second *Block)
TEXT ·RingTwo(SB), NOSPLIT, $0-24
	MOVQ    q+0(FP), AX
	MOVQ    first+8(FP), SI
	MOVQ    second+16(FP), CX
	PUBLISH
	VMOVDQU 0(SI), Y0
	VMOVDQU 32(SI), Y1
	VMOVDQU 0(CX), Y2
	VMOVDQU 32(CX), Y3
	VMOVDQU Y0, 0(DI)
	VMOVDQU Y1, 32(DI)
	VMOVDQU Y2, 64(DI)
	VMOVDQU Y3, 96(DI)
	SFENCE
	XORQ    $const_usualHalf, Register_address(DX)
	VZEROUPPER
	RET

// func ring(q *SendQueue, first *Block, blocks uint64)
TEXT ·ring(SB), NOSPLIT, $0-24
	MOVQ q+0(FP), AX
	MOVQ first+8(FP), SI
	MOVQ blocks+16(FP), CX
	PUBLISH
	MOVQ Register_flip(DX), BX
	XORQ BX, Register_address(DX)
	CMPQ CX, Register_maxBlocks(DX)
	JHI  plain
	MOVQ SendQueue_buf(AX), BX
	ADDQ SendQueue_buf+8(AX), BX

block:
	MOVUPS  0(SI), X0
	MOVUPS  16(SI), X1
	MOVUPS  32(SI), X2
	MOVUPS  48(SI), X3
	MOVUPS  X0, 0(DI)
	MOVUPS  X1, 16(DI)
	MOVUPS  X2, 32(DI)
	MOVUPS  X3, 48(DI)
	ADDQ    $64, DI
	ADDQ    $64, SI
	CMPQ    SI, BX
	CMOVQEQ SendQueue_buf(AX), SI
	DECQ    CX
	JNE     block
	SFENCE
	RET

plain:
	MOVQ (SI), BX
	MOVQ BX, (DI)
	SFENCE
	RET

// func writeRegister(register *uint64, value uint64)
TEXT ·writeRegister(SB), NOSPLIT, $0-16
	MOVQ register+0(FP), DI
	MOVQ value+8(FP), AX
	SFENCE
	MOVQ AX, (DI)
	SFENCE
	RET

// func storeWords(dst *uint64, src *byte, n uint64)
TEXT ·storeWords(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

word:
	MOVQ (SI), AX
	MOVQ AX, (DI)
	ADDQ $8, SI
	ADDQ $8, DI
	DECQ CX
	JNE  word
	SFENCE
	RET
