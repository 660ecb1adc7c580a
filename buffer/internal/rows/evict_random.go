package rows

import "github.com/replayring/replayring/internal/schema"

func init() {
	evictions[schema.Random] = func(c EvictionConfig) Eviction { return anyRow{c.Pool} }
}

// anyRow keeps every new row, in place of a held row that is chosen evenly.
type anyRow struct{ pool *Pool }

func (e anyRow) Choose(float32) Slot { return Slot(e.pool.below(ID(e.pool.capacity))) }

func (anyRow) Check() error { return nil }
