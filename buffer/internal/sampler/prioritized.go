package sampler

import (
	"fmt"
	"math"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fastmath"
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

func (s *prioritized) massOf(priority float32) float64 {
	return fastmath.Pow(float64(priority)+s.epsilon, s.alpha)
}

// setLeaves reuses a mass while the priority stays the same, as it does in most appends.
func (s *prioritized) setLeaves(slots []rows.Slot) {
	priorities, priority, mass := s.Priorities.values.Values(), float32(math.NaN()), 0.0
	for _, slot := range slots {
		if !s.Drawable.Has(slot) {
			s.tree.Set(slot, 0)
			continue
		}
		if priorities[slot] != priority {
			priority = priorities[slot]
			mass = s.massOf(priority)
		}
		s.tree.Set(slot, mass)
	}
}

func (s *prioritized) update(slots []rows.Slot) {
	s.setLeaves(slots)
	s.tree.Refresh(slots)
}

// rebuild visits every slot, since the set's ranks are derived state too, and may be out of date.
func (s *prioritized) rebuild() {
	if s.Drawable.Len() == 0 {
		s.tree.Clear()
		return
	}
	for slot := range rows.Slot(s.Definition.Capacity) {
		s.setLeaves([]rows.Slot{slot})
	}
	s.tree.Rebuild()
}

func (s *prioritized) Mass(Among) float64 { return s.tree.Total() }
func (s *prioritized) Least() float64     { return s.tree.Least() }

// drawsPerClockRead is how many draws descend the tree between checks of the deadline.
const drawsPerClockRead = 1 << 16

func (s *prioritized) Draw(work *device.Work, _ *Params, _ Among, key random.Key, slots []rows.Slot) error {
	points, err := device.Scratch[float64](work, len(slots))
	if err != nil {
		return err
	}
	total := s.tree.Total()
	for i := range points {
		points[i] = key.Fraction(i) * total
	}
	for ; len(slots) > drawsPerClockRead; points, slots = points[drawsPerClockRead:], slots[drawsPerClockRead:] {
		s.tree.Find(points[:drawsPerClockRead], slots[:drawsPerClockRead])
		if err := work.CheckTime(); err != nil {
			return err
		}
	}
	s.tree.Find(points, slots)
	return nil
}

// Weigh gives a row the weight (mass / base)^-beta, where normalize chooses the base.
func (s *prioritized) Weigh(p *Params, among Among, slots []rows.Slot, probabilities, weights []float32) {
	tree, total, base := s.tree, s.tree.Total(), math.Inf(1)
	for i := range probabilities {
		probabilities[i] = float32(tree.Mass(slots[i]) / total)
	}
	switch p.Normalize {
	case ByBatch:
		for _, slot := range slots {
			if mass := tree.Mass(slot); mass < base { // quicker than min, which looks out for NaN
				base = mass
			}
		}
	case ByTable:
		base = tree.Least()
	case ByNothing:
		base = total / float64(among.Count)
	}
	logBase := fastmath.Log2(base)
	for i := range weights {
		weights[i] = float32(fastmath.Exp2(p.Beta * (logBase - fastmath.Log2(tree.Mass(slots[i])))))
	}
}

func (s *prioritized) Check() error {
	sum := 0.0
	for slot := range rows.Slot(s.Definition.Capacity) {
		want := 0.0
		if s.Drawable.Has(slot) {
			want = s.massOf(s.Priorities.values.At(slot))
		}
		if sum += want; s.tree.Mass(slot) != want {
			return fmt.Errorf("slot %d has the mass %v, want %v", slot, s.tree.Mass(slot), want)
		}
	}
	if math.Abs(s.tree.Total()-sum) > 1e-9*sum {
		return fmt.Errorf("the masses add up to %v, and the tree has %v", sum, s.tree.Total())
	}
	return nil
}
