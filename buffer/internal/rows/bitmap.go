package rows

import (
	"fmt"
	"math/bits"
	"runtime"

	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/sumtree"
)

// A block is one cache line of bits.
const (
	blockWords = 8
	blockSlots = 64 * blockWords
)

// bitmap has a bit for each slot, and ranks its members, which are the slots with a one or else those with a zero.
// A sum tree counts the members of each block, so finding one by its rank takes logarithmic time, and the whole
// takes 1.2 bits for each slot. That memory is taken from the Go heap when the first bit is set.
type bitmap struct {
	words  *state.Array[uint64]
	ones   *state.Value[int]
	slots  int
	flip   uint64 // turns a word into the bits of its members
	tree   *sumtree.Tree
	counts *state.Derived // the tree, by block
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

func (b *bitmap) recount(blocks []int32) {
	if b.tree == nil {
		b.recountAll()
	}
	for i, block := range blocks {
		if i == 0 || block != blocks[i-1] {
			b.tree.Set(block, float64(b.members(block, b.slots)))
		}
	}
	b.tree.Refresh(blocks)
}

func (b *bitmap) recountAll() {
	blocks := len(b.words.Values()) / blockWords
	if blocks == 0 {
		return
	}
	if b.tree == nil {
		b.tree = sumtree.New(blocks, make([]float64, sumtree.Floats(blocks)))
	}
	for block := range int32(blocks) {
		b.tree.Set(block, float64(b.members(block, b.slots)))
	}
	b.tree.Rebuild()
}

// rank counts the members below a slot.
func (b *bitmap) rank(slot Slot) int {
	return int(b.tree.Before(slot/blockSlots)) + b.members(slot/blockSlots, int(slot))
}

// between counts the members from one slot up to another, wrapping round.
func (b *bitmap) between(from, to Slot) int {
	if to < from {
		return b.rank(to) - b.rank(from) + int(b.tree.Total())
	}
	return b.rank(to) - b.rank(from)
}

// find replaces each rank with the slot of the member that comes first plus that many after a slot, wrapping round.
func (b *bitmap) find(from Slot, first int, ranks []Slot) {
	if len(ranks) == 0 {
		return
	}
	first, total, words := first+b.rank(from), int(b.tree.Total()), b.words.Values()
	var points [256]float64
	for ; len(ranks) > 0; ranks = ranks[min(len(ranks), len(points)):] {
		found := ranks[:min(len(ranks), len(points))]
		for i, rank := range found {
			points[i] = float64(wrap(first+int(rank), total))
		}
		b.tree.Find(points[:len(found)], found)
		for _, block := range found { // loads the blocks first, so that their cache misses overlap
			runtime.KeepAlive(words[block*blockWords])
		}
		for i, block := range found {
			found[i] = block*blockSlots + nthMember((*[blockWords]uint64)(words[block*blockWords:]), b.flip, int(points[i]))
		}
	}
}

// nthMember returns the place in a block of the member that has n others below it.
// Where that lies is random, so it is found with no branch: first its word, then its byte, then its bit.
func nthMember(block *[blockWords]uint64, flip uint64, n int) Slot {
	at, below, sum := 0, 0, 0
	for _, word := range block[:blockWords-1] {
		count := bits.OnesCount64(word ^ flip)
		sum += count
		passed := (sum - n - 1) >> 63 // all ones if the member lies beyond this word
		at, below = at-passed, below+count&passed
	}
	word, rest := block[at%blockWords]^flip, uint64(n-below)

	const ones, tops = 0x0101010101010101, 0x8080808080808080
	counts := word - word>>1&0x5555555555555555
	counts = counts&0x3333333333333333 + counts>>2&0x3333333333333333
	sums := (counts + counts>>4) & 0x0f0f0f0f0f0f0f0f * ones         // each byte counts the set bits up to and in it
	shift := bits.OnesCount64(((rest*ones|tops)-sums)&tops) * 8 % 64 // passes the bytes whose sum is at most rest
	return Slot(at*64+shift) + Slot(nthBit[uint8(word>>shift)][(rest-sums<<8>>shift)%8])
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

func (b *bitmap) check() error {
	if b.countOnes() != b.ones.Get() {
		return fmt.Errorf("a bitmap has %d ones, and counts %d", b.countOnes(), b.ones.Get())
	}
	for block := range int32(len(b.words.Values()) / blockWords) {
		if n := b.members(block, b.slots); float64(n) != b.tree.Mass(block) {
			return fmt.Errorf("block %d of a bitmap has %d members, and counts %v", block, n, b.tree.Mass(block))
		}
	}
	return nil
}
