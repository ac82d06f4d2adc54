#include "go_asm.h"
#include "textflag.h"

#define DMB_OSHLD DMB $0x1
#define DMB_OSHST DMB $0x2

// The device is in the outer shareable domain, so a DMB there orders stores for it, as
// in Linux's writel. Nothing here needs a DSB, which would wait for them to complete.

// FLUSH ends a write to the device. The hint, DGH, sends the write-combining buffer on
// its way, and does nothing on a CPU without it. The barrier keeps the write ahead of the
// next one if that comes from another CPU, as it does when the goroutine moves: Go's own
// synchronization orders stores only for the inner shareable domain.
#define FLUSH \
	HINT $6 \
	DMB_OSHST

// PUBLISH writes the head in R3 to the doorbell record of the queue in R0, after the
// WQE. It makes that precede any write-combining store, and takes the next half of the
// register, in R4, into R5.
#define PUBLISH \
	MOVHU R3, R3                     \
	REVW  R3, R3                     \
	MOVD  SendQueue_record(R0), R4   \
	DMB_OSHST                        \
	MOVW  R3, (R4)                   \
	DMB_OSHST                        \
	MOVD  SendQueue_register(R0), R4 \
	MOVD  Register_address(R4), R5   \
	MOVD  Register_flip(R4), R6      \
	EOR   R5, R6                     \
	MOVD  R6, Register_address(R4)

// COPY_BLOCK copies 64 bytes from R1 to R5, and advances both. One store gives
// the best chance of one PCIe write.
#define COPY_BLOCK \
	VLD1.P 64(R1), [V0.D2, V1.D2, V2.D2, V3.D2] \
	VST1.P [V0.D2, V1.D2, V2.D2, V3.D2], 64(R5)

// func PostLong(q *TemplateQueue, dst *byte, data []byte)
TEXT ·PostLong(SB), NOSPLIT, $0-40
	MOVD dst+8(FP), R0
	MOVD data_base+16(FP), R1
	MOVD data_len+24(FP), R2

fromEnd:
	SUB  $32, R2
	ADD  R2, R1, R3
	ADD  R2, R0, R4
	VLD1 (R3), [V0.D2, V1.D2]
	VST1 [V0.D2, V1.D2], (R4)
	CMP  $32, R2
	BHI  fromEnd
	VLD1 (R1), [V0.D2, V1.D2]
	VST1 [V0.D2, V1.D2], (R0)
	JMP  ·Post(SB)

// func Post(q *TemplateQueue)
TEXT ·Post(SB), NOSPLIT, $0-8
	MOVD   q+0(FP), R8
	ADD    $TemplateQueue_SendQueue, R8, R0
	ADD    $TemplateQueue_template, R8, R1
	MOVD   SendQueue_buf(R0), R6
	MOVD   SendQueue_mask(R0), R7
	MOVD   SendQueue_head(R0), R3
	REV16W R3, R4
	MOVH   R4, 1(R1)
	MOVBU  7(R1), R10 // the WQE's segments
	ADD    $3, R10, R2
	LSR    $2, R2
	ADD    R2, R3, R9

toRing:
	AND R7, R3, R5
	ADD R5<<6, R6, R5
	COPY_BLOCK
	ADD $1, R3
	CMP R9, R3
	BNE toRing

	MOVD  R3, SendQueue_head(R0)
	MOVBU TemplateQueue_deferring(R8), R4
	CBNZ  R4, deferred
	PUBLISH
	ADD   $TemplateQueue_template, R8, R1
	MOVD  TemplateQueue_blueFlame(R8), R6
	CMP   R6, R10
	BHI   plain

toRegister:
	COPY_BLOCK
	SUB  $1, R2
	CBNZ R2, toRegister
	FLUSH
	RET

plain:
	MOVD (R1), R3
	MOVD R3, (R5)
	FLUSH
	RET

deferred:
	MOVD R3, SendQueue_builtEnd(R0)
	SUB  R2, R3
	MOVD R3, SendQueue_builtStart(R0)
	RET

// func ring(q *SendQueue, first *Block, blocks uint64)
TEXT ·ring(SB), NOSPLIT, $0-24
	MOVD q+0(FP), R0
	MOVD first+8(FP), R1
	MOVD blocks+16(FP), R2
	MOVD SendQueue_head(R0), R3
	PUBLISH
	MOVD Register_maxBlocks(R4), R6
	CMP  R6, R2
	BHI  plain
	MOVD SendQueue_buf(R0), R6
	MOVD SendQueue_buf+8(R0), R7
	ADD  R6, R7

block:
	COPY_BLOCK
	CMP  R7, R1
	CSEL EQ, R6, R1, R1
	SUB  $1, R2
	CBNZ R2, block
	FLUSH
	RET

plain:
	MOVD (R1), R3
	MOVD R3, (R5)
	FLUSH
	RET

// func writeRegister(register *uint64, value uint64)
TEXT ·writeRegister(SB), NOSPLIT, $0-16
	MOVD register+0(FP), R0
	MOVD value+8(FP), R1
	DMB_OSHST
	MOVD R1, (R0)
	FLUSH
	RET

// func storeWords(dst *uint64, src *byte, n uint64)
TEXT ·storeWords(SB), NOSPLIT, $0-24
	MOVD dst+0(FP), R0
	MOVD src+8(FP), R1
	MOVD n+16(FP), R2

word:
	MOVD.P 8(R1), R3
	MOVD.P R3, 8(R0)
	SUB    $1, R2
	CBNZ   R2, word
	FLUSH
	RET

// func toDeviceBarrier()
TEXT ·toDeviceBarrier(SB), NOSPLIT, $0-0
	DMB_OSHST
	RET

// func fromDeviceBarrier()
TEXT ·fromDeviceBarrier(SB), NOSPLIT, $0-0
	DMB_OSHLD
	RET
