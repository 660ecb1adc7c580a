package rows

import "github.com/replayring/replayring/internal/schema"

func init() {
	evictions[schema.Reservoir] = func(c EvictionConfig) Eviction { return reservoir{c.Pool} }
}

// reservoir is Vitter's algorithm R. The nth row since the last clear is kept with the probability capacity / n,
// in place of a held row that is chosen evenly. So each of the n rows is held with that probability.
type reservoir struct{ pool *Pool }

func (e reservoir) Choose(float32) Slot {
	p := e.pool
	if place := p.below(p.next.Get() - p.start.Get() + 1); place < ID(p.capacity) {
		return Slot(place)
	}
	return None
}

func (reservoir) Check() error { return nil }
