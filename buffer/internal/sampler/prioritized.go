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
	c.Priorities.watcher = state.NewDerived(c.State, s.update, s.rebuild)
	c.Drawable.Watch(c.Priorities.watcher)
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

// How many descents, and how many weights, are worth a core.
const (
	descentShare = 8 * block
	weightShare  = 16 * block
)

// descent is the arguments of a Draw.
type descent struct {
	tree  *sumtree.Tree
	work  *device.Work
	key   random.Key
	slots []rows.Slot
}

var descend = parallel.NewLoop((*descent).descend)

// descend stops once the deadline has passed.
func (d *descent) descend(from, to int) {
	var points [block]float64
	for total := d.tree.Total(); from < to && (from == 0 || d.work.CheckTime() == nil); from += block {
		slots := d.slots[from:min(to, from+block)]
		for i := range slots {
			points[i] = d.key.Fraction(from+i) * total
		}
		d.tree.Find(points[:], slots)
	}
}

func (s *prioritized) Draw(work *device.Work, _ *Params, _ Among, key random.Key, slots []rows.Slot) error {
	descend.Run(descent{s.tree, work, key, slots}, len(slots), descentShare)
	if len(slots) <= block {
		return nil
	}
	return work.CheckTime()
}

// weighing is the arguments of a Weigh. A row's weight is (mass / unit)^-beta.
type weighing struct {
	tree                   *sumtree.Tree
	slots                  []rows.Slot
	probabilities, weights []float32
	unit, beta             float64
	least                  uint64 // the bits of the least mass so far, which order as the masses do. Workers share it
}

var (
	findProbabilities = parallel.NewLoop((*weighing).findProbabilities)
	findWeights       = parallel.NewLoop((*weighing).findWeights)
)

func (w *weighing) findProbabilities(from, to int) {
	tree, total, least := w.tree, w.tree.Total(), uint64(math.MaxUint64)
	for _, slot := range w.slots[from:to] {
		least = min(least, math.Float64bits(tree.Mass(slot)))
	}
	for i := from; i < min(to, len(w.probabilities)); i++ {
		w.probabilities[i] = float32(tree.Mass(w.slots[i]) / total)
	}
	for known := atomic.LoadUint64(&w.least); least < known && !atomic.CompareAndSwapUint64(&w.least, known, least); {
		known = atomic.LoadUint64(&w.least)
	}
}

func (w *weighing) findWeights(from, to int) {
	var masses, weights [block]float64
	for tree := w.tree; from < to; from += block {
		slots := w.slots[from:min(to, from+block)]
		for i, slot := range slots {
			masses[i] = tree.Mass(slot)
		}
		fastmath.Pow(weights[:], masses[:len(slots)], w.unit, -w.beta)
		for i := range slots {
			w.weights[from+i] = float32(weights[i])
		}
	}
}

func (s *prioritized) Weigh(p *Params, among Among, slots []rows.Slot, probabilities, weights []float32) {
	w := weighing{tree: s.tree, slots: slots, probabilities: probabilities, weights: weights, beta: p.Beta, least: math.MaxUint64}
	w = findProbabilities.Run(w, len(slots), weightShare)
	switch p.Normalize {
	case ByBatch:
		w.unit = math.Float64frombits(w.least)
	case ByTable:
		w.unit = s.tree.Least()
	case ByNothing:
		w.unit = s.tree.Total() / float64(among.Count)
	}
	findWeights.Run(w, len(weights), weightShare)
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
