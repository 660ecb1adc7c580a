package state

import (
	"math/rand/v2"
	"testing"
)

func TestASlotSetAgreesWithAMap(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	pick := func() int { return random.IntN(3)*2*pageSlots + random.IntN(4)*(pageSlots-100)/3 + random.IntN(100) } // leaves pages missing
	var set slotSet
	members := map[int]bool{}
	for step := range 5000 {
		slot := pick()
		switch was := members[slot]; random.IntN(8) {
		case 0:
			if members[slot] = true; set.add(slot) == was {
				t.Fatalf("step %d: adding %d", step, slot)
			}
		case 1, 2, 3:
			if delete(members, slot); set.remove(slot) != was {
				t.Fatalf("step %d: removing %d", step, slot)
			}
		default:
			to := slot + pick()
			want := to
			for member := range members {
				if member >= slot {
					want = min(want, member)
				}
			}
			if got := set.first(slot, to); got != want || set.count != len(members) {
				t.Fatalf("step %d: the first of %d members from %d to %d is %d, want %d of %d", step, set.count, slot, to, got, want, len(members))
			}
		}
	}
}
