//go:build !purego

#include "textflag.h"

// Each vector has a lane for each of four points, whose nodes lie AX, BX, DX and R11 bytes into the level.

// OFFSETS sets those four registers from the indexes at R10.
#define OFFSETS \
	MOVL (DI)(R10*4), AX    \
	MOVL 4(DI)(R10*4), BX   \
	MOVL 8(DI)(R10*4), DX   \
	MOVL 12(DI)(R10*4), R11 \
	SHLQ $6, AX             \
	SHLQ $6, BX             \
	SHLQ $6, DX             \
	SHLQ $6, R11

// PAIR loads the masses of the two children that lie some bytes into each node.
#define PAIR(bytes, even, odd) \
	VMOVUPD     bytes(R8)(AX*1), X8          \
	VMOVUPD     bytes(R8)(BX*1), X9          \
	VINSERTF128 $1, bytes(R8)(DX*1), Y8, Y8  \
	VINSERTF128 $1, bytes(R8)(R11*1), Y9, Y9 \
	VUNPCKLPD   Y9, Y8, even                 \
	VUNPCKHPD   Y9, Y8, odd

// PASS takes a mass off each point in Y10 that lies beyond it, and leaves all ones in that lane of Y12.
// The outcome becomes the lowest bit of the index in Y11.
#define PASS(mass) \
	VCMPPD $2, Y10, mass, Y12 \
	VANDPD Y12, mass, Y9      \
	VSUBPD Y9, Y10, Y10       \
	VPADDQ Y11, Y11, Y11      \
	VPSUBQ Y12, Y11, Y11

// KEEP replaces a child of the lower half with its match in the upper half, where the point has passed.
#define KEEP(lower, upper) VBLENDVPD Y12, upper, lower, lower

// func descendByFours(nodes, below []node, points []float64, at []int32) int
TEXT ·descendByFours(SB), NOSPLIT, $0-104
	MOVQ   nodes_base+0(FP), R8
	MOVQ   below_base+24(FP), R9
	MOVQ   points_base+48(FP), SI
	MOVQ   at_base+72(FP), DI
	MOVQ   at_len+80(FP), CX
	ANDQ   $-4, CX
	XORL   R10, R10
	VXORPD Y13, Y13, Y13
	JMP    more

four:
	OFFSETS
	PAIR(0, Y0, Y1)
	PAIR(16, Y2, Y3)
	PAIR(32, Y4, Y5)
	PAIR(48, Y6, Y7)
	VMOVUPD   (SI)(R10*8), Y10
	VPMOVZXDQ (DI)(R10*4), Y11

	VADDPD Y1, Y0, Y8
	VADDPD Y3, Y2, Y9
	VADDPD Y9, Y8, Y8
	PASS(Y8)
	KEEP(Y0, Y4)
	KEEP(Y1, Y5)
	KEEP(Y2, Y6)
	KEEP(Y3, Y7)
	VADDPD Y1, Y0, Y8
	PASS(Y8)
	KEEP(Y0, Y2)
	KEEP(Y1, Y3)
	PASS(Y0)
	KEEP(Y0, Y1)

	VCMPPD  $0, Y13, Y0, Y0
	VTESTPD Y0, Y0
	JNZ     done            // a chosen child has no mass

	VMOVUPD      Y10, (SI)(R10*8)
	VEXTRACTI128 $1, Y11, X8
	VSHUFPS      $0x88, X8, X11, X11 // the low half of each lane
	VMOVDQU      X11, (DI)(R10*4)
	CMPQ         R8, R9              // the leaves have nothing below them
	JEQ          next
	OFFSETS
	PREFETCHT0   (R9)(AX*1)
	PREFETCHT0   (R9)(BX*1)
	PREFETCHT0   (R9)(DX*1)
	PREFETCHT0   (R9)(R11*1)

next:
	ADDQ $4, R10

more:
	CMPQ R10, CX
	JL   four

done:
	VZEROUPPER
	MOVQ R10, ret+96(FP)
	RET
