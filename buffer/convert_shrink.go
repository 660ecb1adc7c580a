package buffer

import (
	"math"
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/internal/schema"
)

// shrinking is a Conversion into a smaller pool. That keeps the rows with the highest scores, and the newest among equals.
//
// Any change of the original may bring back a row that was left out. So it works in rounds: each chooses the rows anew,
// and makes the new table agree. The last begins when the original is frozen.
type shrinking struct {
	*Conversion
	key   random.Key // of the scores, where they are random
	named int        // rows that changes have named since the round began

	// What is left of the round, in the order in which it is done.
	unwanted       []rows.Slot
	missing        []rows.ID
	unlist, relist []rows.Slot // see rows.Pool.Unlist

	outOfOrder bool // some missing rows are older than rows that the new table has had
	kept       int  // rows that the new table had already
	isLast     bool
}

// roundBytes is about how many bytes could be copied in the time that a round spends on each row of the original.
const roundBytes = 64

func newShrinking(c *Conversion) *shrinking {
	return &shrinking{Conversion: c, key: random.New(uint64(rows.NewKey()))}
}

// step is Conversion.Step for the rows.
func (s *shrinking) step(tx *state.Tx) (more bool, err error) {
	switch {
	case len(s.unwanted) > 0:
		s.to.drop(take(&s.unwanted, mostStepRows), rows.Removed)
	case len(s.missing) > 0 && (s.outOfOrder || s.isLast):
		err = s.copyMissing(tx, s.stepRows)
	case s.outOfOrder:
		s.planRelisting()
	case len(s.unlist) > 0:
		s.to.pool.Unlist(take(&s.unlist, mostStepRows))
	case len(s.relist) > 0:
		s.to.pool.Relist(take(&s.relist, mostStepRows))
	case len(s.changed) > 0:
		s.named += len(s.changed[0].slots)
		err = s.copyChanged(tx, take(&s.changed, 1)[0])
	case s.isLast:
		return false, nil
	case s.frozen || len(s.missing) == 0 && s.named*(stepBytes/s.stepRows) > roundBytes*s.from.index.Len():
		s.beginRound()
	case len(s.missing) > 0 && s.owed > 0:
		err = s.copyMissing(tx, min(s.stepRows, s.owed))
	default:
		return false, nil
	}
	return true, err
}

// take cuts at most n elements off the front of a list.
func take[T any](list *[]T, n int) (front []T) {
	n = min(n, len(*list))
	front, *list = (*list)[:n], (*list)[n:]
	return front
}

// beginRound compares the rows that the new table has with those that it should have.
func (s *shrinking) beginRound() {
	pool, wanted := s.to.pool, s.choose()
	s.missing, s.kept = nil, 0
	for slots := range rows.Chunks(pool) {
		for _, slot := range slots {
			id := pool.ID(slot)
			for len(wanted) > 0 && wanted[0] < id {
				s.missing, wanted = append(s.missing, wanted[0]), wanted[1:]
			}
			if len(wanted) > 0 && wanted[0] == id {
				s.kept, wanted = s.kept+1, wanted[1:]
			} else {
				s.unwanted = append(s.unwanted, slot)
			}
		}
	}
	s.missing = append(s.missing, wanted...)
	s.outOfOrder, s.named, s.isLast = len(s.missing) > 0 && s.missing[0] < s.next, 0, s.frozen
	pool.Continue(s.from.index)
}

// choose returns the ids of the rows to keep, in order.
func (s *shrinking) choose() []rows.ID {
	// It finds the score of the best row that goes, a byte at a time, and how many of the rows with that score go.
	cut, going := uint32(0), max(0, s.from.index.Len()-s.to.definition.Capacity)
	wanted := make([]rows.ID, 0, s.from.index.Len()-going)
	for shift := 24; shift >= 0 && going > 0; shift -= 8 {
		var counts [256]int
		s.eachScore(func(_ rows.ID, score uint32) {
			if score>>shift>>8 == cut {
				counts[uint8(score>>shift)]++
			}
		})
		for cut <<= 8; going > counts[uint8(cut)]; cut++ {
			going -= counts[uint8(cut)]
		}
	}
	s.eachScore(func(id rows.ID, score uint32) {
		if score == cut && going > 0 {
			going--
		} else if score >= cut {
			wanted = append(wanted, id)
		}
	})
	return wanted
}

// eachScore visits the rows of the original, oldest first.
func (s *shrinking) eachScore(visit func(id rows.ID, score uint32)) {
	from, isRandom := s.from, s.to.definition.Evict != schema.Lowest
	var ids []rows.ID
	for slots := range rows.Chunks(from.index) {
		ids = slices.Grow(ids[:0], len(slots))[:len(slots)]
		from.index.IDs(slots, ids)
		for i, id := range ids {
			var score uint32
			if isRandom {
				score = uint32(s.key.Number(int(id)) >> 32)
			} else if from.priority != nil { // no priority is below 0, so their bits are in order, but for the sign of -0
				score = math.Float32bits(from.priority.BySlot()[slots[i]]) & math.MaxInt32
			}
			visit(id, score)
		}
	}
}

// copyMissing copies the next few missing rows, unless they have gone since the round began.
func (s *shrinking) copyMissing(tx *state.Tx, most int) error {
	ids := take(&s.missing, most)
	slots, n := make([]rows.Slot, len(ids)), 0
	s.from.index.Slots(ids, slots)
	for i, slot := range slots {
		if slot != rows.None {
			ids[n], slots[n] = ids[i], slot
			n++
		}
	}
	if n == 0 {
		return nil
	}
	return s.copyRows(tx, ids[:n], slots[:n])
}

// planRelisting merges the rows that the round has kept with those that it has added. Each are in the order of their ids.
func (s *shrinking) planRelisting() {
	pool := s.to.pool
	s.unlist, s.outOfOrder = rows.Range(pool, 0, make([]rows.Slot, pool.Len())), false
	kept, added := s.unlist[:s.kept], s.unlist[s.kept:]
	for len(kept) > 0 && len(added) > 0 {
		older := &kept
		if pool.ID(added[0]) < pool.ID(kept[0]) {
			older = &added
		}
		s.relist = append(s.relist, take(older, 1)...)
	}
	s.relist = slices.Concat(s.relist, kept, added)
}
