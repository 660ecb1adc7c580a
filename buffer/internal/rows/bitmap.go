package rows

import (
	"fmt"
	"math/bits"
	"slices"

	"github.com/replayring/replayring/buffer/internal/state"
)

// A block is one cache line of bits.
const (
	blockWords = 8
	blockSlots = 64 * blockWords
)

// bitmap has a bit for each slot, and ranks its members, which are the slots with a one or else those with a zero.
// A tree counts the members of each block, so finding one by its rank takes logarithmic time, and the whole
// takes 1.4 bits for each slot. That memory is taken from the Go heap when the first bit is set.
type bitmap struct {
	words   *state.Array[uint64]
	ones    *state.Value[int]
	slots   int
	flip    uint64 // turns a word into the bits of its members
	tree    *countTree
	tallies []tally        // by block
	counts  *state.Derived // the tree and the tallies, by block
}

// newBitmap declares a bitmap of zeros. With a name it is stored, as a column with a slot for each word.
func newBitmap(s *state.Set, name string, slots int, member bool) *bitmap {
	b, words := &bitmap{slots: slots, ones: state.NewValue(s, 0)}, state.RoundUp(slots, blockSlots)/64
	if !member {
		b.flip = ^b.flip
	}
	b.words = state.NewLazyArray[uint64](state.NewDomain(s, words, func() (first, count int) { return 0, len(b.words.Values()) }), name)
	b.counts = state.NewDerived(s, b.recount, b.recountAll)
	return b
}

func (b *bitmap) has(slot Slot) bool {
	words := b.words.Values()
	return int(slot>>6) < len(words) && words[slot>>6]>>(slot&63)&1 != 0
}

// nextOne returns the first slot from one on whose bit is set. There must be one.
func (b *bitmap) nextOne(from Slot) Slot {
	at, words := from>>6, b.words.Values()
	word := words[at] >> (from & 63) << (from & 63)
	for ; word == 0; word = words[at] {
		at++
	}
	return at<<6 + Slot(bits.TrailingZeros64(word))
}

// put sets the bits of some slots, and reports whether that changed any. Neighbours in one word change together.
func (b *bitmap) put(one bool, slots ...Slot) (changed bool) {
	for i := 0; i < len(slots); {
		at, mask := slots[i]>>6, uint64(0)
		for ; i < len(slots) && slots[i]>>6 == at; i++ {
			mask |= 1 << (slots[i] & 63)
		}
		var was uint64
		if b.words.Values() != nil {
			was = b.words.At(at)
		}
		word := was &^ mask
		if one {
			word |= mask
		}
		if word != was {
			b.words.Set(at, word)
			b.ones.Set(b.ones.Get() + bits.OnesCount64(word) - bits.OnesCount64(was))
			b.counts.Invalidate(at / blockWords)
			changed = true
		}
	}
	return changed
}

// clear leaves the tree to the state's Rebuild.
func (b *bitmap) clear() {
	for i, word := range b.words.Values() {
		if word != 0 {
			b.words.Set(int32(i), 0)
		}
	}
	b.ones.Set(0)
}

func (b *bitmap) countOnes() (ones int) {
	for _, word := range b.words.Values() {
		ones += bits.OnesCount64(word)
	}
	return ones
}

// members counts those in a block below a slot.
func (b *bitmap) members(block int32, below int) (n int) {
	for at := int(block) * blockSlots; at < min(below, int(block+1)*blockSlots); at += 64 {
		n += bits.OnesCount64((b.words.At(int32(at>>6)) ^ b.flip) << max(0, at+64-below))
	}
	return n
}

func (b *bitmap) tally(block int32) (_ tally, members int) {
	return newTally((*[blockWords]uint64)(b.words.Values()[block*blockWords:]), b.flip)
}

// count brings a block's tally and its leaf of the tree up to date.
func (b *bitmap) count(block int32) {
	t, members := b.tally(block)
	if int(block) == len(b.tallies)-1 { // the bits beyond the last slot are no members
		members = b.members(block, b.slots)
	}
	b.tallies[block] = t
	b.tree.set(block, members)
}

func (b *bitmap) recount(blocks []int32) {
	if b.tree == nil {
		b.recountAll()
	}
	for i, block := range blocks {
		if i == 0 || block != blocks[i-1] {
			b.count(block)
		}
	}
}

func (b *bitmap) recountAll() {
	blocks := len(b.words.Values()) / blockWords
	if blocks == 0 {
		return
	}
	if b.tree == nil {
		b.tree, b.tallies = newCountTree(blocks), make([]tally, blocks)
	}
	for block := range int32(blocks) {
		b.count(block)
	}
}

// rank counts the members below a slot.
func (b *bitmap) rank(slot Slot) int {
	return b.tree.before(slot/blockSlots) + b.members(slot/blockSlots, int(slot))
}

// between counts the members from one slot up to another, wrapping round.
func (b *bitmap) between(from, to Slot) int {
	if to < from {
		return b.rank(to) - b.rank(from) + b.tree.total
	}
	return b.rank(to) - b.rank(from)
}

// find replaces each rank with the slot of the member that comes first plus that many after a slot, wrapping round.
func (b *bitmap) find(from Slot, first int, ranks []Slot) {
	if len(ranks) == 0 {
		return
	}
	first, total := first+b.rank(from), b.tree.total
	var room [256]int32
	for found := range slices.Chunk(ranks, len(room)) {
		rests := room[:len(found)]
		for i, rank := range found {
			if rests[i] = wrap(first+int(rank), total); uint(rests[i]) >= uint(total) { // the assembly checks no bounds
				panic(fmt.Sprintf("rows: a bitmap of %d members has no rank %d", total, rank))
			}
		}
		b.tree.find(rests, found)
		findInBlocks(b.words.Values(), b.flip, b.tallies, rests, found)
	}
}

func (b *bitmap) check() error {
	if b.countOnes() != b.ones.Get() {
		return fmt.Errorf("a bitmap has %d ones, and counts %d", b.countOnes(), b.ones.Get())
	}
	for block := range int32(len(b.words.Values()) / blockWords) {
		t, _ := b.tally(block)
		if n := b.members(block, b.slots); n != int(b.tree.counts[block]) || t != b.tallies[block] {
			return fmt.Errorf("block %d of a bitmap has %d members, and counts %v", block, n, b.tree.counts[block])
		}
	}
	return nil
}
