//go:build !purego && !race

#include "textflag.h"

// RIFFLE interleaves the first half of the 64 bytes in a to d with the second, and leaves them in a, spare1, b and spare2.
// That rotates the six bits of each byte's position by one. So two rounds turn [4][16] into [16][4], and four turn it back.
#define RIFFLE(a, b, c, d, spare1, spare2) \
	MOVO      a, spare1 \
	MOVO      b, spare2 \
	PUNPCKLBW c, a      \
	PUNPCKHBW c, spare1 \
	PUNPCKLBW d, b      \
	PUNPCKHBW d, spare2

// RIFFLE_TWICE takes X0, X1, X2 and X3, and gives X0, X2, X4 and X3.
#define RIFFLE_TWICE \
	RIFFLE(X0, X1, X2, X3, X4, X5) \
	RIFFLE(X0, X4, X1, X5, X2, X3)

// func joinFourBytes(stack, frames *byte, width, n int)
TEXT ·joinFourBytes(SB), NOSPLIT, $0-32
	MOVQ stack+0(FP), DI
	MOVQ frames+8(FP), SI
	MOVQ width+16(FP), BX
	MOVQ n+24(FP), CX
	LEAQ (BX)(BX*2), DX

next:
	MOVOU (SI), X0
	MOVOU (SI)(BX*1), X1
	MOVOU (SI)(BX*2), X2
	MOVOU (SI)(DX*1), X3
	RIFFLE_TWICE
	MOVOU X0, (DI)
	MOVOU X2, 16(DI)
	MOVOU X4, 32(DI)
	MOVOU X3, 48(DI)
	ADDQ  $16, SI
	ADDQ  $64, DI
	SUBQ  $16, CX
	JG    next
	RET

// func splitFourBytes(frames, stack *byte, width, n int)
TEXT ·splitFourBytes(SB), NOSPLIT, $0-32
	MOVQ frames+0(FP), DI
	MOVQ stack+8(FP), SI
	MOVQ width+16(FP), BX
	MOVQ n+24(FP), CX
	LEAQ (BX)(BX*2), DX

next:
	MOVOU (SI), X0
	MOVOU 16(SI), X1
	MOVOU 32(SI), X2
	MOVOU 48(SI), X3
	RIFFLE_TWICE
	MOVO  X2, X1
	MOVO  X4, X2
	RIFFLE_TWICE
	MOVOU X0, (DI)
	MOVOU X2, (DI)(BX*1)
	MOVOU X4, (DI)(BX*2)
	MOVOU X3, (DI)(DX*1)
	ADDQ  $64, SI
	ADDQ  $16, DI
	SUBQ  $16, CX
	JG    next
	RET
