package buffer

import (
	"math"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/inspect"
)

// Figures are a table's counts at one moment.
type Figures struct {
	TableFigures
	Ragged    map[string]AxisFigures     `json:"ragged,omitzero"`
	Consumers map[string]ConsumerFigures `json:"consumers,omitzero"`
	Groups    *GroupFigures              `json:"groups,omitzero"`

	FreeFrames []int `json:"free_frames,omitzero"` // for each ring of frames
}

// TableFigures are those that every table has.
type TableFigures struct {
	Size     int      `json:"size"`
	Holes    int      `json:"holes,omitzero"`
	Ready    int      `json:"ready"`
	Appended int64    `json:"appended"`
	Sampled  int64    `json:"sampled"`
	Waiting  int      `json:"waiting"`
	Mass     *float64 `json:"mass,omitzero"`
	Balance  *float64 `json:"balance,omitzero"`

	EvictedEarly int64   `json:"evicted_early"`
	Altered      int64   `json:"altered,omitzero"`
	Dropped      Dropped `json:"dropped"`
}

// AxisFigures are those of a ragged axis.
type AxisFigures struct {
	Used int `json:"used"` // steps, with those of removed rows that the ring has yet to pass
}

// ConsumerFigures count a consumer's rows, windows or groups.
type ConsumerFigures struct {
	Available int    `json:"available"`
	Leased    int    `json:"leased"`
	Finished  int64  `json:"finished"`
	Expired   int64  `json:"expired"`
	Lacks     string `json:"lacks,omitzero"` // what keeps others from being available
}

// GroupFigures count a table's groups.
type GroupFigures struct {
	Open       int     `json:"open"`
	Sealed     int     `json:"sealed"`
	Live       int     `json:"live"`
	Dropped    int64   `json:"dropped"`
	Below      int64   `json:"below,omitzero"` // the version below which groups have expired
	OldestOpen float64 `json:"oldest_open"`    // in seconds
}

// Figures returns a table's counts.
func (tx *Tx) Figures(t *Table) Figures {
	_, next := t.index.Bounds()
	f := Figures{TableFigures: TableFigures{
		Size: t.index.Len(), Ready: t.drawable.Len(), Appended: int64(next), Sampled: min(t.sampled.Load(), largestCount),
		Holes: t.index.Holes(), Waiting: t.waiting.count(), Balance: t.rate.Balance(), EvictedEarly: t.storage.EvictedEarly(),
		Altered: t.altered.Get(), Dropped: t.dropped.Get(),
	}}
	t.addRolloutFigures(&f)
	if t.storage.Frames != nil {
		f.FreeFrames = t.storage.Frames.Free()
	}
	if t.definition.Sampler.HasPriorities() {
		f.Mass = new(t.sampler.Mass(t.among(0)))
	}
	return f
}

func (t *Table) addRolloutFigures(f *Figures) {
	if len(t.storage.Axes) > 0 {
		f.Ragged = map[string]AxisFigures{}
	}
	for _, axis := range t.storage.Axes {
		f.Ragged[axis.Name] = AxisFigures{axis.Used()}
	}
	if len(t.consumers) > 0 {
		f.Consumers = map[string]ConsumerFigures{}
	}
	for _, c := range t.consumers {
		f.Consumers[c.Name] = ConsumerFigures{c.Count(consumer.Available), c.Count(consumer.Leased), c.Totals().Finished, c.Totals().Expired, t.pending(c)}
	}
	if g := t.groups; g != nil {
		f.Groups = &GroupFigures{g.Counts().Open, g.Counts().Sealed, g.Counts().Live, g.Dropped(), g.Floor(), t.longestOpen().Round(time.Millisecond).Seconds()}
	}
}

// Size returns the rows that a table holds.
func (tx *Tx) Size(t *Table) int { return t.index.Len() }

// recentAges holds the age of one draw from each of the latest samples. Samples share the table's lock, so it is atomic.
type recentAges struct {
	count atomic.Uint64
	ring  [2048]atomic.Int64 // an age plus 1, or 0 if unused
}

func (a *recentAges) add(age int64) { a.ring[a.count.Add(1)%uint64(len(a.ring))].Store(age + 1) }

// Inspect returns a view of a table for monitoring, which is valid until End.
func (tx *Tx) Inspect(t *Table) inspect.Table { return inspector{t} }

type inspector struct{ *Table }

func (t inspector) Counts() inspect.Counts {
	oldest, next := t.index.Bounds()
	return inspect.Counts{Oldest: int64(oldest), Appended: int64(next), Sampled: t.sampled.Load()}
}

func (t inspector) Ages() []float64 {
	ages := make([]float64, 0, len(t.ages.ring))
	for i := range t.ages.ring {
		if age := t.ages.ring[i].Load(); age > 0 {
			ages = append(ages, float64(age-1))
		}
	}
	return ages
}

// Priorities picks one row at random from each of n equal parts. An even stride could fall in step with the actors.
func (t inspector) Priorities(n int) []float64 {
	if t.values[column.Priority] == nil {
		return nil
	}
	ready := t.drawable.Len()
	n = min(n, ready)
	slots, values, priorities := make([]rows.Slot, n), make([]float32, n), make([]float64, n)
	random := rand.New(rand.NewPCG(0, 0)) // so that a table at rest always looks the same
	for i := range slots {
		from, to := i*ready/n, (i+1)*ready/n
		slots[i] = rows.Slot(from + random.IntN(to-from))
	}
	t.drawable.Select(0, slots)
	t.values[column.Priority].Get(slots, elem.Bytes(values))
	for i, value := range values {
		priorities[i] = float64(value)
	}
	return priorities
}

func (t inspector) Episodes() *inspect.Episodes {
	if t.follower == nil {
		return nil
	}
	latest := t.follower.Latest()
	episodes := &inspect.Episodes{Latest: make([]inspect.Episode, len(latest)), Whole: t.follower.Whole, Missed: t.follower.Missed}
	for i, e := range latest {
		episodes.Latest[i] = inspect.Episode{LastID: int64(e.Last), Length: e.Length}
		if t.reward >= 0 && !math.IsNaN(e.Return) && !math.IsInf(e.Return, 0) {
			episodes.Latest[i].Return = &latest[i].Return
		}
	}
	return episodes
}
