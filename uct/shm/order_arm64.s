//go:build linux

#include "textflag.h"

TEXT ·fullBarrier(SB), NOSPLIT, $0-0
	DMB $0xb // ISH
	RET

TEXT ·pause(SB), NOSPLIT, $0-0
	ISB $0xf
	RET
