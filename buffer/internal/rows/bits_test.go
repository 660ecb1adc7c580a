package rows

import (
	"math/rand/v2"
	"testing"
)

func TestEveryMemberOfABlockIsFoundByItsRank(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for trial := range 500 {
		var block [blockWords]uint64
		for i := range block {
			a, b := random.Uint64(), random.Uint64()
			kinds := []uint64{^uint64(0), a | b, a, a & b, 1 << (a % 64), 0}
			block[i] = kinds[random.IntN(1+trial%len(kinds))]
		}
		flip := -(random.Uint64() % 2)
		counts, total := newTally(&block, flip)
		words, rank := append(make([]uint64, blockWords), block[:]...), 0
		for slot := range Slot(blockSlots) {
			if (block[slot/64]^flip)>>(slot%64)&1 == 0 {
				continue
			}
			for _, find := range []func([]uint64, uint64, []tally, []int32, []Slot){findInBlocks, findInBlocksPortably} {
				found := []Slot{1}
				if find(words, flip, []tally{{}, counts}, []int32{int32(rank)}, found); found[0] != blockSlots+slot {
					t.Fatalf("member %d of %x ^ %x is in the slot %d, want %d", rank, block, flip, found[0]-blockSlots, slot)
				}
			}
			rank++
		}
		if rank != total {
			t.Fatalf("%x has %d members, and counts %d", block, rank, total)
		}
	}
}
