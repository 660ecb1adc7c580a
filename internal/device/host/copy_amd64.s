//go:build !purego && !race

#include "go_asm.h"
#include "textflag.h"

// ENDS copies a field of BX bytes, which is one to two moves wide, by its first move and its last.
#define ENDS(MOVE, size, first, last) \
	MOVE (SI), first            \
	MOVE -size(SI)(BX*1), last  \
	MOVE first, (DI)            \
	MOVE last, -size(DI)(BX*1)

// NEXT goes on to the row's next field. Each width has a copy of it, which spares a jump.
#define NEXT \
	ADDQ $field__size, R8 \
	CMPQ R8, R9           \
	JB   field            \
	JMP  nextRow

// A prefetch never faults, so it does no harm that the slot ahead may be -1.
//
// func copyRows(fields []field, first int, slots []int32, ahead int, scatter bool)
TEXT ·copyRows(SB), NOSPLIT, $0-65
	MOVQ  fields_len+8(FP), R9
	IMULQ $field__size, R9
	ADDQ  fields_base+0(FP), R9  // the end of the fields
	MOVQ  first+24(FP), R10      // the row's number in the batch
	MOVQ  slots_base+32(FP), R11 // where its slot is
	MOVQ  slots_len+40(FP), CX   // the rows that are left

row:
	MOVLQSX (R11), R12       // the row's slot
	TESTQ   R12, R12
	JL      nextRow
	MOVQ    ahead+56(FP), AX
	LEAQ    -1(CX), BX
	CMPQ    BX, AX
	CMOVQLT BX, AX
	MOVLQSX (R11)(AX*4), R13 // the slot ahead, or else the last
	MOVQ    fields_base+0(FP), R8

field:
	MOVQ       field_width(R8), BX
	MOVQ       field_stride(R8), SI
	MOVQ       SI, DX
	MOVQ       BX, DI
	IMULQ      R12, SI
	IMULQ      R13, DX
	IMULQ      R10, DI
	ADDQ       field_ring(R8), SI  // the field in the ring
	ADDQ       field_ring(R8), DX  // the same in the slot ahead
	ADDQ       field_batch(R8), DI // the field in the batch
	PREFETCHT0 (DX)
	CMPB       scatter+64(FP), $0
	JNE        swap

oriented:
	CMPQ       BX, $8
	JLE        upTo8
	PREFETCHT0 -1(DX)(BX*1)
	CMPQ       BX, $32
	JL         upTo32
	CMPQ       BX, $64
	JLE        upTo64
	XORL       AX, AX
	SUBQ       $64, BX       // where the last 64 bytes start

line:
	VMOVDQU    (SI)(AX*1), Y0
	VMOVDQU    32(SI)(AX*1), Y1
	VMOVDQU    Y0, (DI)(AX*1)
	VMOVDQU    Y1, 32(DI)(AX*1)
	ADDQ       $64, AX
	PREFETCHT0 (DX)(AX*1)
	CMPQ       AX, BX
	JL         line
	VMOVDQU    (SI)(BX*1), Y0
	VMOVDQU    32(SI)(BX*1), Y1
	VMOVDQU    Y0, (DI)(BX*1)
	VMOVDQU    Y1, 32(DI)(BX*1)
	NEXT

upTo64:
	ENDS(VMOVDQU, 32, Y0, Y1)
	NEXT

upTo32:
	CMPQ BX, $16
	JL   upTo16
	ENDS(VMOVDQU, 16, X0, X1)
	NEXT

upTo16:
	ENDS(MOVQ, 8, AX, DX)
	NEXT

upTo8:
	CMPQ BX, $4
	JL   upTo4
	ENDS(MOVL, 4, AX, DX)
	NEXT

upTo4:
	CMPQ BX, $1
	JEQ  one
	ENDS(MOVW, 2, AX, DX)
	NEXT

one:
	MOVBLZX (SI), AX
	MOVB    AX, (DI)
	NEXT

swap:
	XCHGQ SI, DI
	JMP   oriented

nextRow:
	INCQ R10
	ADDQ $4, R11
	DECQ CX
	JNZ  row
	VZEROUPPER
	RET

// LINES copies the next cache line of each run. A run has BX bytes, of which CX are left.
#define LINES(STORE) \
	VMOVDQU (SI), Y0         \
	VMOVDQU 32(SI), Y1       \
	STORE   Y0, (DI)         \
	STORE   Y1, 32(DI)       \
	VMOVDQU (SI)(BX*1), Y0   \
	VMOVDQU 32(SI)(BX*1), Y1 \
	STORE   Y0, (DI)(BX*1)   \
	STORE   Y1, 32(DI)(BX*1) \
	VMOVDQU (SI)(BX*2), Y0   \
	VMOVDQU 32(SI)(BX*2), Y1 \
	STORE   Y0, (DI)(BX*2)   \
	STORE   Y1, 32(DI)(BX*2) \
	ADDQ    $64, SI          \
	ADDQ    $64, DI          \
	SUBQ    $64, CX

// func copyLines(dst, src *byte, run int, uncached bool)
TEXT ·copyLines(SB), NOSPLIT, $0-25
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ run+16(FP), BX
	MOVQ BX, CX
	CMPB uncached+24(FP), $0
	JNE  uncached

cached:
	LINES(VMOVDQA)
	JG cached
	VZEROUPPER
	RET

uncached:
	LINES(VMOVNTDQ)
	JG uncached
	VZEROUPPER
	RET

// func finishUncached()
TEXT ·finishUncached(SB), NOSPLIT, $0-0
	SFENCE
	RET
