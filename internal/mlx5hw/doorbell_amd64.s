#include "go_asm.h"
#include "textflag.h"

// func ring(q *SendQueue, first *Block, blocks uint64)
TEXT ·ring(SB), NOSPLIT, $0-24
	MOVQ    q+0(FP), AX
	MOVQ    first+8(FP), SI
	MOVQ    blocks+16(FP), CX
	MOVWLZX SendQueue_head(AX), BX
	BSWAPL  BX
	MOVQ    SendQueue_record(AX), DX
	MOVL    BX, (DX)
	SFENCE // the WQE and the record before any write-combining store
	MOVQ    SendQueue_register(AX), DX
	MOVQ    Register_address(DX), DI
	MOVQ    Register_flip(DX), BX
	XORQ    BX, Register_address(DX)
	CMPQ    CX, Register_maxBlocks(DX)
	JHI     plain

block:
	MOVUPS 0(SI), X0
	MOVUPS 16(SI), X1
	MOVUPS 32(SI), X2
	MOVUPS 48(SI), X3
	MOVUPS X0, 0(DI)
	MOVUPS X1, 16(DI)
	MOVUPS X2, 32(DI)
	MOVUPS X3, 48(DI)
	DECQ   CX
	JNE    next
	SFENCE
	RET

next:
	ADDQ    $64, DI
	ADDQ    $64, SI
	MOVQ    SendQueue_buf(AX), BX
	ADDQ    SendQueue_buf+8(AX), BX
	CMPQ    SI, BX
	CMOVQEQ SendQueue_buf(AX), SI
	JMP     block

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
