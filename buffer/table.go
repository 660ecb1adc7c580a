package buffer

import (
	"errors"
	"math"
	"slices"
	"sync/atomic"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/episode"
	"github.com/replayring/replayring/buffer/internal/group"
	"github.com/replayring/replayring/buffer/internal/late"
	"github.com/replayring/replayring/buffer/internal/limiter"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/sampler"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/buffer/internal/storage"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Table is rows with a way to draw from them. It is made of an index, storage, parts, a sampler and gates,
// which all declare their state in the table's set. Rows come and go only by insert and drop.
type Table struct {
	resource
	definition *schema.Table // its min_size and rate_limit may be out of date
	columns    *column.List
	drawsOnGPU bool // whether a GPU may make its draws
	consumes   bool // whether a draw takes its row out

	index     rows.Index
	ring      *rows.Ring // the index is one of these two, and the other is nil
	pool      *rows.Pool
	eviction  rows.Eviction // nil for a ring
	slots     *state.Domain
	storage   *storage.Storage
	parts     []rows.Part
	keepers   []rows.Keeper                  // all that keeps state about rows, each after what it depends on
	values    [column.FirstField]rows.Values // the part that keeps a column, if any does
	links     *episode.Links                 // one of the parts; nil without episodes and frames
	priority  *sampler.Priorities            // one of the parts; nil unless rows have a _priority
	gpuLinks  *state.Mirror                  // nil unless a GPU may follow the links itself
	late      *late.Fields                   // one of the parts; nil without late fields
	groups    *group.Groups                  // one of the parts; nil without groups
	consumers []*consumer.Consumer           // in the order of their names
	holding   []*consumer.Consumer           // those that make appends wait
	readiness *readiness                     // the last of the parts; nil without late fields, consumers and groups
	drawable  rows.Set                       // the rows that a draw can start at
	sampler   sampler.Sampler
	gates     []limiter.Gate
	minimum   *limiter.Minimum // these two are among the gates
	rate      *limiter.Rate

	sampled atomic.Int64
	ages    recentAges
	dropped *state.Cell[Dropped]
	altered *state.Cell[int64] // how often it has been altered in place

	follower *episode.Follower // nil unless episodes can end
	reward   int               // the column that it adds up, or -1
}

// NewTable reserves all the memory that the table's rows will need.
func NewTable(home Home, definition *schema.Table) (*Table, error) {
	t := &Table{definition: definition, columns: column.NewList(definition), consumes: definition.Sampler.Consumes(), drawsOnGPU: mayDrawOnGPU(definition)}
	t.init("table", home, effect.TableCounters)
	s := t.state
	// A sample that is not journaled is never refused, so this count may pass the largest that can be stored.
	// A dump may hold a later count than the log that follows it.
	s.Counter(effect.Draws, func() uint64 { return uint64(min(t.sampled.Load(), largestCount)) },
		func(count uint64) { t.sampled.Store(max(t.sampled.Load(), int64(count))) })
	t.altered, t.dropped = state.NewCell[int64](s, "_altered"), state.NewCell[Dropped](s, "_dropped")
	t.timelines.altered = t.altered

	if definition.IsPool() {
		t.pool = rows.NewPool(s, definition.Capacity)
		t.index, t.slots = t.pool, t.pool.Domain
	} else {
		t.ring = rows.NewRing(s, definition.Capacity)
		t.index, t.slots = t.ring, t.ring.Domain
	}
	t.drawable, t.keepers = t.index, []rows.Keeper{t.index}
	if t.storage = storage.New(s, t.slots, t.ring, definition, t.columns, home.log()); t.storage.Frames != nil {
		t.keepers = append(t.keepers, t.storage.Frames)
	}
	for _, axis := range t.storage.Axes {
		t.keepers = append(t.keepers, axis)
	}
	if definition.Episodes != nil || definition.Frames != nil {
		t.links = episode.New(s, t.ring, definition, t.columns)
		t.parts, t.values[column.Stream], t.drawable = append(t.parts, t.links), t.links, t.links.Drawable()
		t.follow()
		t.mirrorLinks()
	}
	if definition.Episodes != nil {
		t.values[column.Position], t.values[column.Gap] = t.links.Positions(), t.links.Gaps()
	}
	if definition.HasPriorities() {
		t.priority = sampler.NewPriorities(s, t.slots, t.index)
		t.parts, t.values[column.Priority] = append(t.parts, t.priority), t.priority
	}
	if t.pool != nil {
		t.eviction = rows.NewEviction(definition.Evict, rows.EvictionConfig{State: s, Pool: t.pool, Priorities: t.priority})
	}
	t.addRolloutParts()
	for _, part := range t.parts {
		t.keepers = append(t.keepers, part)
	}
	t.sampler = sampler.New(sampler.Config{Definition: definition, State: s, Drawable: t.drawable, Priorities: t.priority})

	t.minimum = limiter.NewMinimum(s, definition, t.drawable, func() bool { return t.sampler.Mass(t.among(0)) > 0 })
	t.rate = limiter.NewRate(s, definition.RateLimit, t.minimum)
	if t.gates = []limiter.Gate{t.minimumGate(), t.rate}; t.consumes {
		t.gates = append(t.gates, limiter.Queue{Index: t.index, Capacity: definition.Capacity})
	}
	return t, t.reserve()
}

// among returns the drawable rows that lie in some of the newest rows, or in all of them if that is 0.
func (t *Table) among(newest int) sampler.Among {
	if newest == 0 || newest >= t.index.Len() {
		return sampler.Among{Count: t.drawable.Len()}
	}
	first := t.drawable.Before(t.index.At(t.index.Len() - newest))
	return sampler.Among{First: first, Count: t.drawable.Len() - first}
}

func (t *Table) blocksWriters() bool { return slices.ContainsFunc(t.gates, limiter.Gate.BlocksWriters) }

// insert adds a checked batch of n rows, and evicts those that must make way.
// The result is what appending each row alone would give. It fails with a *heldRow if a row that must make way may not.
// Offline rows add nothing to the rate limit's balance.
func (t *Table) insert(tx *state.Tx, in Batch, n int, offline bool) error {
	if err := tx.Work.Charge(n * t.slots.UndoBytes()); err != nil {
		return err
	}
	slots, err := device.Scratch[rows.Slot](tx.Work, n)
	if err != nil {
		return err
	}
	if t.index.Place(slots); t.pool != nil {
		return t.insertInPool(tx, in, slots, offline)
	}
	sharer, err := t.readAhead(tx, in, n)
	if err != nil {
		return err
	}

	// Rows go in by chunks: first a chunk's evictions, then its rows. Most batches are one chunk.
	earning := 0
	_, firstNew := t.index.Bounds()
	for from, count := 0, 0; from < n; from += count {
		var earns bool
		if earns, count = t.rate.Earns(min(n-from, t.definition.Capacity)); sharer != nil || t.late != nil && t.rate.BlocksWriters() {
			count = 1 // what a row shares, displaces or earns depends on what the row before it displaced
		} else if t.links != nil {
			count = t.links.Together(slots[from : from+count])
		}
		if t.groups != nil { // a row may seal a group whose row the next one evicts
			count = min(count, max(1, t.ring.Free()))
		}
		if earns && !offline {
			earning += count
		}
		chunk := slots[from : from+count]
		err := t.makeWay(t.ring.Taken(chunk), rows.Overwritten, firstNew)
		if err == nil && sharer != nil {
			err = t.makeWayBelow(sharer.Place(from, chunk[0]), firstNew)
		}
		if err != nil {
			return err
		}
		t.index.Insert(chunk)
		for _, part := range t.parts {
			part.Added(in, from, chunk)
		}
	}
	t.rate.Appended(earning)

	if sharer != nil {
		if err := sharer.Write(tx); err != nil {
			return err
		}
	}
	oldest, next := t.index.Bounds()
	rows.Fill(slots[:max(0, n-int(next-oldest))], rows.None) // rows that their own batch has evicted
	return t.storage.Write(tx, in, slots)
}

// readAhead gets from the device what insert must know of a batch: where episodes end, and which frames are equal.
// The sharer is nil for a table without side rings.
func (t *Table) readAhead(tx *state.Tx, in Batch, n int) (sharer storage.Sharer, err error) {
	frames, writes := t.storage.Frames, n
	for _, axis := range t.storage.Axes { // a batch counts for the largest share that it takes of any ring
		writes = max(writes, (stepsIn(in, axis)*t.definition.Capacity+axis.Capacity-1)/axis.Capacity)
	}
	if frames != nil { // the match must see the frames that the transaction has written so far
		writes = state.AnySlots
	}
	if err := t.state.BeforeWrite(tx, writes, t.definition.Capacity); err != nil || t.links == nil {
		return t.storage.WithAxes(nil, in), err
	}
	err = t.links.ReadBatch(tx.Work, in, n, func() (err error) {
		if frames != nil {
			sharer, err = frames.Match(tx.Work, in, n, t.links)
		}
		return err
	})
	return t.storage.WithAxes(sharer, in), err
}

func (t *Table) evictBelow(id rows.ID) {
	for slots := t.ring.Older(id); len(slots) > 0; slots = t.ring.Older(id) {
		t.drop(slots, rows.Evicted)
	}
}

// drop takes rows out, which are given oldest first.
func (t *Table) drop(slots []rows.Slot, why rows.Reason) {
	if len(slots) > 0 {
		for _, part := range t.parts {
			part.Removed(slots, why)
		}
		t.index.Delete(slots, why)
	}
}

// readField returns scratch memory that the next gather fills with one field of some rows, each row flattened.
func (t *Table) readField(tx *state.Tx, field int, slots []rows.Slot) (device.Array, error) {
	spec := t.columns.All[field].Spec
	size, _ := spec.Size()
	values, err := tx.Work.Array(t.storage.GPU(), spec.DType, tx.Work.Shape(nil, len(slots), size/spec.DType.Size()))
	if err != nil {
		return values, err
	}
	return values, t.storage.Read(tx, field, slots, values.Span)
}

// Tune gives a table the min_size and rate_limit of a definition. A new rate limit starts from a balance of 0.
func (tx *Tx) Tune(t *Table, definition *schema.Table) {
	if t.minimum.Tune(definition.MinSize); t.rate.Tune(definition.RateLimit) {
		t.rate.Reset()
	}
}

// rebuild works out all that is not stored from the rows that the index holds.
func (t *Table) rebuild() error {
	for _, keeper := range t.keepers {
		if err := keeper.Rebuild(); err != nil {
			return t.wrap(err)
		}
	}
	t.state.Rebuild()
	return t.wrap(t.dropped.Get().check())
}

// Replay implements Resource. The table is of no use until Resume.
func (t *Table) Replay(work *device.Work, change effect.Change) error {
	c, span := change.Counters, uint64(t.definition.Capacity)
	if t.pool != nil { // its ids may lie any distance apart
		span = largestCount
	}
	if len(c) != effect.TableCounters || overcounted(c) || c[effect.NextID]-c[effect.OldestID] > span {
		return t.wrap(fault.Malformed.Errorf("counters %v do not fit a capacity of %d", c, t.definition.Capacity))
	}
	balance, priority := math.Float64frombits(c[effect.Balance]), float32(math.Float64frombits(c[effect.LargestPriority]))
	if math.IsNaN(balance) || math.IsInf(balance, 0) || !sampler.ValidPriority(priority) {
		return t.wrap(fault.Malformed.Errorf("the balance is %v and the largest priority %v", balance, priority))
	}
	return t.wrap(t.state.Replay(work, change))
}

// Resume ends a replay. It takes the min_size and rate_limit of the latest definition.
func (t *Table) Resume(latest *schema.Table) error {
	return t.state.Untracked(func() error {
		t.minimum.Tune(latest.MinSize)
		t.rate.Tune(latest.RateLimit)
		_, next := t.index.Bounds()
		t.timelines.resume(int64(next))
		err := t.rebuild()
		t.followReplay()
		t.setAlarm()
		return err
	})
}

// Check implements Resource.
func (t *Table) Check() error {
	err := errors.Join(t.state.Check(), t.sampler.Check())
	if t.eviction != nil {
		err = errors.Join(err, t.eviction.Check())
	}
	for _, keeper := range t.keepers {
		err = errors.Join(err, keeper.Check())
	}
	for _, gate := range t.gates {
		err = errors.Join(err, gate.Check())
	}
	return t.wrap(err)
}
