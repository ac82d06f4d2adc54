#include "go_asm.h"
#include "textflag.h"

#define DMB_OSHLD DMB $0x1
#define DMB_OSHST DMB $0x2
#define DSB_ST DSB $0xe

// PUBLISH writes the head of the queue in R0 to its doorbell record after the
// WQE, makes that precede any write-combining store, and takes the next half of
// the register, in R4, into R5.
#define PUBLISH \
	MOVHU SendQueue_head(R0), R3     \
	REVW  R3, R3                     \
	MOVD  SendQueue_record(R0), R4   \
	DMB_OSHST                        \
	MOVW  R3, (R4)                   \
	DSB_ST                           \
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

// func RingDirect(q *SendQueue, block *Block)
TEXT ·RingDirect(SB), NOSPLIT, $0-16
	MOVD q+0(FP), R0
	MOVD block+8(FP), R1
	PUBLISH
	COPY_BLOCK
	DSB_ST
	RET

// func RingTwo(q *SendQueue, first, second *Block)
TEXT ·RingTwo(SB), NOSPLIT, $0-24
	MOVD q+0(FP), R0
	MOVD first+8(FP), R1
	PUBLISH
	COPY_BLOCK
	MOVD second+16(FP), R1
	COPY_BLOCK
	DSB_ST
	RET

// func ring(q *SendQueue, first *Block, blocks uint64)
TEXT ·ring(SB), NOSPLIT, $0-24
	MOVD q+0(FP), R0
	MOVD first+8(FP), R1
	MOVD blocks+16(FP), R2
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
	DSB_ST
	RET

plain:
	MOVD (R1), R3
	MOVD R3, (R5)
	DSB_ST
	RET

// func writeRegister(register *uint64, value uint64)
TEXT ·writeRegister(SB), NOSPLIT, $0-16
	MOVD register+0(FP), R0
	MOVD value+8(FP), R1
	DSB_ST
	MOVD R1, (R0)
	DSB_ST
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
	DSB_ST
	RET

// func toDeviceBarrier()
TEXT ·toDeviceBarrier(SB), NOSPLIT, $0-0
	DMB_OSHST
	RET

// func fromDeviceBarrier()
TEXT ·fromDeviceBarrier(SB), NOSPLIT, $0-0
	DMB_OSHLD
	RET
