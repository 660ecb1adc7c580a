//go:build !purego

#include "textflag.h"

// func descend(nodes []countNode, ranks, at []int32)
TEXT ·descend(SB), NOSPLIT, $0-72
	MOVQ nodes_base+0(FP), R8
	MOVQ ranks_base+24(FP), SI
	MOVQ at_base+48(FP), DI
	MOVQ at_len+56(FP), CX
	XORL R10, R10
	JMP  more

one:
	MOVL   (DI)(R10*4), AX
	SHLQ   $4, AX           // the number of the node's first child
	MOVL   (SI)(R10*4), BX
	MOVSS  (SI)(R10*4), X0
	PSHUFL $0, X0, X0
	MOVOU  (R8)(AX*4), X1
	MOVOU  16(R8)(AX*4), X2
	MOVOU  32(R8)(AX*4), X3
	MOVOU  48(R8)(AX*4), X4

	PCMPGTL  X0, X1
	PCMPGTL  X0, X2
	PCMPGTL  X0, X3
	PCMPGTL  X0, X4
	PACKSSLW X2, X1
	PACKSSLW X4, X3
	PACKSSWB X3, X1
	PMOVMSKB X1, DX        // a bit for each child that starts beyond the rank, which the first never does
	ORL      $0x10000, DX
	TZCNTL   DX, DX        // a processor without TZCNT runs this as BSF, with the same result

	LEAQ -1(AX)(DX*1), AX
	SUBL (R8)(AX*4), BX
	MOVL AX, (DI)(R10*4)
	MOVL BX, (SI)(R10*4)
	INCQ R10

more:
	CMPQ R10, CX
	JL   one
	RET

// func findByDeposit(words []uint64, flip uint64, tallies []tally, below []int32, at []int32)
TEXT ·findByDeposit(SB), NOSPLIT, $0-104
	MOVQ words_base+0(FP), R8
	MOVQ flip+24(FP), R11
	MOVQ tallies_base+32(FP), R9
	MOVQ below_base+56(FP), SI
	MOVQ at_base+80(FP), DI
	MOVQ at_len+88(FP), CX
	MOVL $1, R12
	XORL R10, R10
	JMP  moreWords

word:
	MOVL     (DI)(R10*4), AX
	SHLQ     $3, AX           // the number of the block's first word
	MOVL     (SI)(R10*4), BX
	MOVSS    (SI)(R10*4), X0
	PSHUFLW  $0, X0, X0
	PSHUFL   $0, X0, X0
	MOVOU    (R9)(AX*2), X1
	PCMPGTW  X0, X1
	PMOVMSKB X1, DX           // two bits for each word that starts beyond the member
	ORL      $0x10000, DX
	TZCNTL   DX, DX
	SHRL     $1, DX
	LEAQ     -1(AX)(DX*1), AX
	SUBW     (R9)(AX*2), BX
	MOVL     AX, (DI)(R10*4)
	MOVL     BX, (SI)(R10*4)

	PREFETCHT0 (R8)(AX*8)
	INCQ       R10

moreWords:
	CMPQ R10, CX
	JL   word
	XORL R10, R10
	JMP  moreBits

bit:
	MOVL   (DI)(R10*4), AX
	MOVL   (SI)(R10*4), BX
	MOVQ   (R8)(AX*8), DX
	XORQ   R11, DX
	SHLXQ  BX, R12, BX
	PDEPQ  DX, BX, DX       // only the member's bit is left
	TZCNTQ DX, DX
	SHLL   $6, AX
	ADDL   DX, AX
	MOVL   AX, (DI)(R10*4)
	INCQ   R10

moreBits:
	CMPQ R10, CX
	JL   bit
	RET
