#include "go_asm.h"
#include "textflag.h"

// A BlueFlame write needs no fence after it. It fills whole write-combining buffers,
// which leave the CPU by themselves, and on this CPU the next doorbell's fence keeps the
// two in order. Another CPU gets the queue only through a locked instruction on this one,
// be it the scheduler's or that of a mutex, channel or atomic store, and that drains the
// buffers too. A plain doorbell fills only part of a buffer, and would wait there.

// TAKE_REGISTER makes the WQE and the doorbell record precede any write-combining store,
// and takes the next half of the register in DX into DI.
#define TAKE_REGISTER \
	SFENCE                        \
	MOVQ Register_address(DX), DI \
	MOVQ Register_flip(DX), BX    \
	XORQ BX, Register_address(DX)

#define QUEUE(field) (TemplateQueue_SendQueue+field)(AX)

// PUBLISH writes the head in BX to the low half of the doorbell record, and takes the
// register.
#define PUBLISH \
	MOVQ   QUEUE(SendQueue_record), DX   \
	MOVBEW BX, 2(DX)                     \
	MOVQ   QUEUE(SendQueue_register), DX \
	TAKE_REGISTER

// TO_RING copies a block of the template through two registers to the ring, at the head
// in BX, which it advances.
#define TO_RING(offset, low, high) \
	VMOVDQU (TemplateQueue_template+offset)(AX), low     \
	VMOVDQU (TemplateQueue_template+offset+32)(AX), high \
	IMUL3Q  $const_BlockSize, BX, DX                     \
	ANDQ    TemplateQueue_offsetMask(AX), DX             \
	ADDQ    QUEUE(SendQueue_buf), DX                     \
	VMOVDQU low, (DX)                                    \
	VMOVDQU high, 32(DX)                                 \
	INCQ    BX

// func PostLong(q *TemplateQueue, dst *byte, data []byte)
TEXT ·PostLong(SB), NOSPLIT, $0-40
	MOVQ dst+8(FP), DI
	MOVQ data_base+16(FP), SI
	MOVQ data_len+24(FP), CX

fromEnd:
	VMOVDQU -32(SI)(CX*1), Y0
	VMOVDQU Y0, -32(DI)(CX*1)
	SUBQ    $32, CX
	CMPQ    CX, $32
	JHI     fromEnd
	VMOVDQU (SI), Y0
	VMOVDQU Y0, (DI)
	JMP     ·Post(SB)

// func Post(q *TemplateQueue)
TEXT ·Post(SB), NOSPLIT, $0-8
	MOVQ    q+0(FP), AX
	MOVBQZX (TemplateQueue_template+7)(AX), CX // the WQE's segments
	MOVQ    QUEUE(SendQueue_head), BX
	MOVBEW  BX, (TemplateQueue_template+1)(AX)
	TO_RING(0, Y0, Y1)
	CMPQ    CX, TemplateQueue_oneBlock(AX)
	JHI     other
	MOVQ    BX, QUEUE(SendQueue_head)
	PUBLISH
	VMOVDQU Y0, 0(DI)
	VMOVDQU Y1, 32(DI)
	VZEROUPPER
	RET

other:
	CMPQ CX, $4
	JLS  copied
	TO_RING(64, Y2, Y3)
	CMPQ CX, $8
	JLS  copied
	TO_RING(128, Y4, Y5)
	CMPQ CX, $12
	JLS  copied
	TO_RING(192, Y6, Y7)

copied:
	MOVQ    BX, QUEUE(SendQueue_head)
	CMPQ    CX, TemplateQueue_blueFlame(AX)
	JHI     plain
	PUBLISH
	VMOVDQU Y0, 0(DI)
	VMOVDQU Y1, 32(DI)
	VMOVDQU Y2, 64(DI)
	VMOVDQU Y3, 96(DI)
	CMPQ    CX, $8
	JLS     done
	VMOVDQU Y4, 128(DI)
	VMOVDQU Y5, 160(DI)
	CMPQ    CX, $12
	JLS     done
	VMOVDQU Y6, 192(DI)
	VMOVDQU Y7, 224(DI)

done:
	VZEROUPPER
	RET

plain:
	VZEROUPPER
	CMPB TemplateQueue_deferring(AX), $0
	JNE  deferred
	PUBLISH
	MOVQ X0, (DI)
	SFENCE
	RET

deferred:
	MOVQ BX, QUEUE(SendQueue_builtEnd)
	ADDQ $3, CX
	SHRQ $2, CX
	SUBQ CX, BX
	MOVQ BX, QUEUE(SendQueue_builtStart)
	RET

// func ring(q *SendQueue, first *Block, blocks uint64)
TEXT ·ring(SB), NOSPLIT, $0-24
	MOVQ q+0(FP), AX
	MOVQ first+8(FP), SI
	MOVQ blocks+16(FP), CX
	MOVWLZX SendQueue_head(AX), BX
	BSWAPL BX
	MOVQ SendQueue_record(AX), DX
	MOVL BX, (DX)
	MOVQ SendQueue_register(AX), DX
	TAKE_REGISTER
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
