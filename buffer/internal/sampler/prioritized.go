package sampler

import (
	"fmt"
	"math"
	"slices"
	"sync/atomic"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fastmath"
	"github.com/replayring/replayring/internal/parallel"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/internal/sumtree"
)

func init() { kinds[schema.Prioritized] = newPrioritized }

// prioritized draws a row in proportion to its mass, which is (priority + epsilon)^alpha.
type prioritized struct {
	base
	alpha, epsilon float64
	tree           *sumtree.Tree // each slot's mass; 0 unless its row can be drawn
}

func newPrioritized(c Config) Sampler {
	s, capacity := &prioritized{base: base{c}, alpha: *c.Definition.Sampler.Alpha, epsilon: *c.Definition.Sampler.Epsilon}, c.Definition.Capacity
	state.HostMemory(c.State, sumtree.Floats(capacity), func(memory []float64) { s.tree = sumtree.New(capacity, memory) })
	tree := state.NewDerived(c.State, s.update, s.rebuild)
	c.Priorities.Watch(tree)
	c.Drawable.Watch(tree)
	return s
}

// block is how many rows go through each step together. Their cache misses overlap, and their lines stay in the cache.
const block = 256

// massesOf computes the masses of at most a block of slots.
func (s *prioritized) massesOf(slots []rows.Slot, into []float64) {
	var room [block]float64
	shifted, priorities, varied := room[:len(slots)], s.Priorities.values.Values(), false
	for i, slot := range slots {
		shifted[i] = float64(priorities[slot]) + s.epsilon
	}
	for i, slot := range slots {
		if !s.Drawable.Has(slot) {
			shifted[i] = 0
		}
		varied = varied || shifted[i] != shifted[0]
	}
	if varied {
		fastmath.Pow(into, shifted, 1, s.alpha)
		return
	}
	fastmath.Pow(into, shifted[:1], 1, s.alpha) // as in most appends
	rows.Fill(into[:len(slots)], into[0])
}

// SetLeaves implements sumtree.Source.
func (s *prioritized) SetLeaves(slots []rows.Slot) {
	var masses [block]float64
	for some := range slices.Chunk(slots, block) {
		s.massesOf(some, masses[:])
		for i, slot := range some {
			s.tree.Set(slot, masses[i])
		}
	}
}

func (s *prioritized) update(slots []rows.Slot) { s.tree.Update(slots, s) }

// everySlot yields blocks of slots. It does without the set's ranks, which are derived state too, and may be out of date.
func (s *prioritized) everySlot(yield func([]rows.Slot) bool) {
	var room [block]rows.Slot
	for first := 0; first < s.Definition.Capacity; first += block {
		slots := room[:min(block, s.Definition.Capacity-first)]
		for i := range slots {
			slots[i] = rows.Slot(first + i)
		}
		if !yield(slots) {
			return
		}
	}
}

func (s *prioritized) rebuild() {
	if s.Drawable.Len() == 0 {
		s.tree.Clear()
		return
	}
	for slots := range s.everySlot {
		s.SetLeaves(slots)
	}
	s.tree.Rebuild()
}

func (s *prioritized) Mass(Among) float64 { return s.tree.Total() }
func (s *prioritized) Least() float64     { return s.tree.Least() }

// Draw gives a row the weight (mass / unit)^-beta, where normalize chooses the unit.
func (s *prioritized) Draw(work *device.Work, p *Params, among Among, key random.Key, into Drawn) error {
	n := len(into.Slots)
	masses, err := device.Scratch[float64](work, n)
	if err != nil {
		return err
	}
	d := descend.Run(weightedDraw{tree: s.tree, work: work, key: key, into: into, masses: masses, least: math.MaxUint64}, n, descentShare)
	if n > block {
		if err := work.CheckTime(); err != nil {
			return err
		}
	}
	switch d.beta = p.Beta; p.Normalize {
	case ByBatch:
		d.unit = math.Float64frombits(d.least)
	case ByTable:
		d.unit = s.tree.Least()
	case ByNothing:
		d.unit = s.tree.Total() / float64(among.Count)
	}
	weigh.Run(d, len(into.Weights), weightShare)
	return nil
}

// How many descents, and how many weights, are worth a core.
const (
	descentShare = 8 * block
	weightShare  = 24 * block
)

// weightedDraw is the state of a Draw.
type weightedDraw struct {
	tree       *sumtree.Tree
	work       *device.Work
	key        random.Key
	into       Drawn
	masses     []float64 // of the drawn rows
	least      uint64    // the bits of the least of those, which order as masses do. Workers lower it atomically
	unit, beta float64
}

var (
	descend = parallel.NewLoop((*weightedDraw).descend)
	weigh   = parallel.NewLoop((*weightedDraw).weigh)
)

// descend finds the slots, with their masses and probabilities. Once the deadline has passed, it leaves all but the first block.
func (d *weightedDraw) descend(from, to int) {
	tree, total, least := d.tree, d.tree.Total(), uint64(math.MaxUint64)
	for ; from < to && (from == 0 || d.work.CheckTime() == nil); from += block {
		end, key := min(to, from+block), d.key.Skip(from)
		into, masses := d.into.part(from, end), d.masses[from:end]
		points := masses // until they are found
		for i := range points {
			points[i] = key.Fraction(i) * total
		}
		tree.Find(points, into.Slots)
		for i, slot := range into.Slots {
			mass := tree.Mass(slot)
			masses[i], least = mass, min(least, math.Float64bits(mass))
		}
		for i := range into.Probabilities {
			into.Probabilities[i] = float32(masses[i] / total)
		}
	}
	for known := atomic.LoadUint64(&d.least); least < known && !atomic.CompareAndSwapUint64(&d.least, known, least); {
		known = atomic.LoadUint64(&d.least)
	}
}

func (d *weightedDraw) weigh(from, to int) {
	var powers [block]float64
	for ; from < to; from += block {
		end := min(to, from+block)
		fastmath.Pow(powers[:], d.masses[from:end], d.unit, -d.beta)
		weights := d.into.Weights[from:end]
		for i := range weights {
			weights[i] = float32(powers[i])
		}
	}
}

func (s *prioritized) Check() error {
	var want [block]float64
	sum := 0.0
	for slots := range s.everySlot {
		s.massesOf(slots, want[:])
		for i, slot := range slots {
			if sum += want[i]; s.tree.Mass(slot) != want[i] {
				return fmt.Errorf("slot %d has the mass %v, want %v", slot, s.tree.Mass(slot), want[i])
			}
		}
	}
	if math.Abs(s.tree.Total()-sum) > 1e-9*sum {
		return fmt.Errorf("the masses add up to %v, and the tree has %v", sum, s.tree.Total())
	}
	return nil
}
