package rows

import (
	"math/bits"
	"runtime"
	"unsafe"
)

// This file finds the nth set bit of a block, as in Vigna's "Broadword Implementation of Rank/Select Queries".
// Where that bit lies is random, so nothing here branches: one subtraction compares all the counts in a word.

// tally has, for each word of a block, the number of members in the earlier ones.
type tally [blockWords]uint16

// newTally counts the set bits of a block whose words are each flipped, and also returns their total.
func newTally(block *[blockWords]uint64, flip uint64) (t tally, total int) {
	for i, word := range block {
		t[i], total = uint16(total), total+bits.OnesCount64(word^flip)
	}
	return t, total
}

// find returns the word of the member that has n others below it in the block, and how many of those are in that word.
func (t *tally) find(n uint64) (word, rest uint64) {
	const ones, tops = 0x0001000100010001, 0x8000800080008000
	halves, ns := (*[2]uint64)(unsafe.Pointer(t)), n*ones|tops
	passed := (ns-halves[0])&tops>>15 + (ns-halves[1])&tops>>15 // the counts that are at most n
	word = (passed*ones>>48 - 1) % blockWords
	return word, n - uint64(t[word])
}

// findInBlocksPortably replaces each block in at with the slot of its member that has some others below it.
// It overwrites below. All of them first find their words, so that their cache misses overlap.
func findInBlocksPortably(words []uint64, flip uint64, tallies []tally, below []int32, at []Slot) {
	for i, block := range at {
		word, rest := tallies[block].find(uint64(below[i]))
		at[i], below[i] = block*blockWords+Slot(word), int32(rest)
		runtime.KeepAlive(words[at[i]])
	}
	for i, word := range at {
		at[i] = word<<6 + nthOne(words[word]^flip, uint64(below[i]))
	}
}

// nthOne returns the place of the set bit that has n others below it.
func nthOne(word, n uint64) Slot {
	const ones, tops = 0x0101010101010101, 0x8080808080808080
	counts := word - word>>1&0x5555555555555555
	counts = counts&0x3333333333333333 + counts>>2&0x3333333333333333
	sums := (counts + counts>>4) & 0x0f0f0f0f0f0f0f0f * ones // each byte counts the set bits up to and in it
	passed := ((n*ones | tops) - sums) & tops                // the bytes whose sum is at most n
	shift := (passed >> 7) * ones >> 53 & 56
	return Slot(shift) + Slot(nthBit[uint8(word>>shift)][(n-sums<<8>>shift)%8])
}

// nthBit lists the places of the set bits of each byte.
var nthBit = func() (places [256][8]uint8) {
	for value := range places {
		for n, rest := 0, uint8(value); rest != 0; n, rest = n+1, rest&(rest-1) {
			places[value][n] = uint8(bits.TrailingZeros8(rest))
		}
	}
	return places
}()
