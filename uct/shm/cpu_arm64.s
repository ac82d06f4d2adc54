//go:build linux

#include "textflag.h"

TEXT ·fullBarrier(SB), NOSPLIT, $0-0
	DMB $0xb // ISH
	RET
