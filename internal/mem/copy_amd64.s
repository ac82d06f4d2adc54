//go:build !race

#include "textflag.h"

// func moveString(dst, src *byte, n int)
TEXT ·moveString(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX
	REP; MOVSB
	RET

// func moveVectors(dst, src *byte, n int)
//
// The first and last 64 bytes overlap the aligned lines between them. Z16 and above
// need no VZEROUPPER.
TEXT ·moveVectors(SB), NOSPLIT, $0-24
	MOVQ      dst+0(FP), DI
	MOVQ      src+8(FP), SI
	MOVQ      n+16(FP), CX
	VMOVDQU64 (SI), Z16
	VMOVDQU64 Z16, (DI)
	SUBQ      $64, CX
	JEQ       done
	MOVQ      DI, AX
	NOTQ      AX
	ANDQ      $63, AX
	INCQ      AX
	LEAQ      -192(CX), DX
	CMPQ      AX, DX
	JGE       lines

four:
	VMOVDQU64 (SI)(AX*1), Z16
	VMOVDQU64 64(SI)(AX*1), Z17
	VMOVDQU64 128(SI)(AX*1), Z18
	VMOVDQU64 192(SI)(AX*1), Z19
	VMOVDQA64 Z16, (DI)(AX*1)
	VMOVDQA64 Z17, 64(DI)(AX*1)
	VMOVDQA64 Z18, 128(DI)(AX*1)
	VMOVDQA64 Z19, 192(DI)(AX*1)
	ADDQ      $256, AX
	CMPQ      AX, DX
	JLT       four

lines:
	CMPQ      AX, CX
	JGE       last
	VMOVDQU64 (SI)(AX*1), Z16
	VMOVDQA64 Z16, (DI)(AX*1)
	ADDQ      $64, AX
	JMP       lines

last:
	VMOVDQU64 (SI)(CX*1), Z16
	VMOVDQU64 Z16, (DI)(CX*1)

done:
	RET
