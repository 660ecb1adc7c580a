//go:build !purego && !race

#include "go_asm.h"
#include "textflag.h"

// The registers of a block's copy:
//
//	R8   the field, up to R9
//	R10  its ring, R11 its stride, and BX its width
//	R12  the end of the slots, R13 the end of the next ones, and CX the row, counted back from those ends
//	SI   the row's field in the ring, and DI in the batch
//	DX   the field in the ring at the next slot. A prefetch never faults, so that slot may be -1

// EACH does some moves for each row whose slot is not -1, and then leaves the field.
#define EACH(row, skip, moves) \
row:                           \
	MOVLQSX    (R12)(CX*4), SI \
	MOVLQSX    (R13)(CX*4), DX \
	IMULQ      R11, DX         \
	ADDQ       R10, DX         \
	PREFETCHT0 (DX)            \
	TESTQ      SI, SI          \
	JL         skip            \
	IMULQ      R11, SI         \
	ADDQ       R10, SI         \
	moves                      \
skip:                          \
	ADDQ       BX, DI          \
	INCQ       CX              \
	JNZ        row             \
	JMP        nextField

// ENDS copies a field that is one to two moves wide, by its first move and its last.
#define ENDS(MOVE, size, first, last, from, to) \
	PREFETCHT0 -1(DX)(BX*1)            \
	MOVE       (from), first           \
	MOVE       -size(from)(BX*1), last \
	MOVE       first, (to)             \
	MOVE       last, -size(to)(BX*1)

#define ONE_BYTE(from, to) \
	MOVBLZX (from), AX \
	MOVB    AX, (to)

#define COPY64(from, to, at) \
	VMOVDQU (from)(at*1), Y0   \
	VMOVDQU 32(from)(at*1), Y1 \
	VMOVDQU Y0, (to)(at*1)     \
	VMOVDQU Y1, 32(to)(at*1)

// LONG copies a field of more than 64 bytes, whose last 64 start at R14.
#define LONG(from, to) \
	PREFETCHT0 -1(DX)(BX*1) \
	XORL       AX, AX       \
line:                       \
	COPY64(from, to, AX)    \
	ADDQ       $64, AX      \
	PREFETCHT0 (DX)(AX*1)   \
	CMPQ       AX, R14      \
	JL         line         \
	COPY64(from, to, R14)

// BLOCK is the body of gatherBlock and scatterBlock. It chooses a loop for each field, by its width.
#define BLOCK(from, to) \
	MOVQ  fields_base+0(FP), R8                               \
	MOVQ  fields_len+8(FP), R9                                \
	IMULQ $field__size, R9                                    \
	ADDQ  R8, R9                                              \
	MOVQ  slots_len+40(FP), CX                                \
	MOVQ  slots_base+32(FP), R12                              \
	MOVQ  next+56(FP), R13                                    \
	LEAQ  (R12)(CX*4), R12                                    \
	LEAQ  (R13)(CX*4), R13                                    \
field:                                                        \
	MOVQ  field_ring(R8), R10                                 \
	MOVQ  field_stride(R8), R11                               \
	MOVQ  field_width(R8), BX                                 \
	MOVQ  first+24(FP), DI                                    \
	IMULQ BX, DI                                              \
	ADDQ  field_batch(R8), DI                                 \
	MOVQ  slots_len+40(FP), CX                                \
	NEGQ  CX                                                  \
	MOVQ  BX, R14                                             \
	SUBQ  $64, R14                                            \
	JG    over64                                              \
	CMPQ  BX, $32                                             \
	JG    over32                                              \
	CMPQ  BX, $16                                             \
	JG    over16                                              \
	CMPQ  BX, $8                                              \
	JG    over8                                               \
	CMPQ  BX, $4                                              \
	JGE   over3                                               \
	CMPQ  BX, $1                                              \
	JG    over1                                               \
	EACH(over0, skip0, ONE_BYTE(from, to))                    \
	EACH(over1, skip1, ENDS(MOVW, 2, AX, DX, from, to))       \
	EACH(over3, skip3, ENDS(MOVL, 4, AX, DX, from, to))       \
	EACH(over8, skip8, ENDS(MOVQ, 8, AX, DX, from, to))       \
	EACH(over16, skip16, ENDS(VMOVDQU, 16, X0, X1, from, to)) \
	EACH(over32, skip32, ENDS(VMOVDQU, 32, Y0, Y1, from, to)) \
	EACH(over64, skip64, LONG(from, to))                      \
nextField:                                                    \
	ADDQ  $field__size, R8                                    \
	CMPQ  R8, R9                                              \
	JB    field                                               \
	VZEROUPPER

// func gatherBlock(fields []field, first int, slots []int32, next *int32)
TEXT ·gatherBlock(SB), NOSPLIT, $0-64
	BLOCK(SI, DI)
	RET

// func scatterBlock(fields []field, first int, slots []int32, next *int32)
TEXT ·scatterBlock(SB), NOSPLIT, $0-64
	BLOCK(DI, SI)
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

// func prefetchExtents(ring []byte, width int, extents []device.Extent)
TEXT ·prefetchExtents(SB), NOSPLIT, $0-56
	MOVQ  ring_base+0(FP), R10
	MOVQ  width+24(FP), BX
	MOVQ  extents_base+32(FP), SI
	MOVQ  extents_len+40(FP), CX
	TESTQ CX, CX
	JZ    done

extent:
	MOVLQSX    (SI), AX // the slot, which may be -1
	MOVLQSX    4(SI), DX
	IMULQ      BX, AX
	IMULQ      BX, DX
	ADDQ       R10, AX
	PREFETCHT0 (AX)
	PREFETCHT0 -1(AX)(DX*1)
	ADDQ       $8, SI
	DECQ       CX
	JNZ        extent

done:
	RET
