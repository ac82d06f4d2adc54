#include "textflag.h"

TEXT ·ToRead(SB), NOSPLIT, $0-32
	MOVQ b_base+0(FP), AX
	MOVQ b_len+8(FP), CX
	MOVQ stride+24(FP), DX
	ADDQ AX, CX

next:
	PREFETCHT0 (AX)
	ADDQ       DX, AX
	CMPQ       AX, CX
	JCS        next
	RET

TEXT ·ToWrite(SB), NOSPLIT, $0-24
	MOVQ b_base+0(FP), AX
	MOVQ b_len+8(FP), CX
	ADDQ AX, CX

next:
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX), which the assembler lacks
	ADDQ $64, AX
	CMPQ AX, CX
	JCS  next
	RET
