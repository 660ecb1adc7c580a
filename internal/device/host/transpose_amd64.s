//go:build !purego && !race

#include "go_asm.h"
#include "textflag.h"

// func shuffleBlocks(out, in *byte, outStep, inStep, n int, s *shuffle)
TEXT ·shuffleBlocks(SB), NOSPLIT, $0-48
	MOVQ  out+0(FP), DI
	MOVQ  in+8(FP), SI
	MOVQ  outStep+16(FP), BX
	MOVQ  inStep+24(FP), DX
	MOVQ  n+32(FP), CX
	MOVQ  s+40(FP), AX
	ADDQ  shuffle_to(AX), DI
	MOVQ  shuffle_from(AX), R8
	MOVQ  shuffle_from+8(AX), R9
	MOVQ  shuffle_from+16(AX), R10
	MOVQ  shuffle_from+24(AX), R11
	MOVOU shuffle_picks(AX), X4
	MOVOU shuffle_picks+16(AX), X5
	MOVOU shuffle_picks+32(AX), X6
	MOVOU shuffle_picks+48(AX), X7

block:
	MOVOU  (SI)(R8*1), X0
	MOVOU  (SI)(R9*1), X1
	MOVOU  (SI)(R10*1), X2
	MOVOU  (SI)(R11*1), X3
	PSHUFB X4, X0
	PSHUFB X5, X1
	PSHUFB X6, X2
	PSHUFB X7, X3
	POR    X1, X0
	POR    X3, X2
	POR    X2, X0
	MOVOU  X0, (DI)
	ADDQ   DX, SI
	ADDQ   BX, DI
	DECQ   CX
	JG     block
	RET
