#include "textflag.h"

TEXT ·ToRead(SB), NOSPLIT, $0-32
	MOVD b_base+0(FP), R0
	MOVD b_len+8(FP), R1
	MOVD stride+24(FP), R2
	ADD  R0, R1

next:
	PRFM (R0), PLDL1KEEP
	ADD  R2, R0
	CMP  R1, R0
	BLO  next
	RET

TEXT ·ToWrite(SB), NOSPLIT, $0-24
	MOVD b_base+0(FP), R0
	MOVD b_len+8(FP), R1
	ADD  R0, R1

next:
	PRFM (R0), PSTL1KEEP
	ADD  $64, R0
	CMP  R1, R0
	BLO  next
	RET
