package buffer

import (
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

func (tx *Tx) sample(t *Table, c *Call, lead []int) error {
	d := &c.Draw
	p, err := tx.admitSample(t, d)
	if err != nil {
		return err
	}
	if err := tx.allocResults(t, c, lead); err != nil {
		return err
	}
	t.giveTotals(c.Out, p)
	if d.N == 0 {
		return tx.launch(t)
	}
	starts, err := device.Scratch[int32](tx.Work, d.N)
	if err != nil {
		return err
	}
	var random source
	random.seed(d.Seed)
	if err := t.drawSlots(tx.Work, d, p, &random, starts); err != nil {
		return err
	}
	t.weights(d, p, starts, elem.View[float32](c.Out[colProbability].Host), elem.View[float32](c.Out[colWeight].Host))

	slots := starts
	if len(lead) == 2 {
		if slots, err = t.streams.windows(tx.Work, starts); err != nil {
			return err
		}
	}
	t.giveIDs(c.Out, slots) // before the launch, which may carry them to a GPU
	switch {
	case d.Steps > 0:
		err = tx.gatherSteps(t, c, slots)
	case len(d.Future) > 0:
		err = tx.gatherFutures(t, c.Out, slots, &random)
	default:
		err = tx.gather(t, c.Out, slots, nil)
	}
	if err != nil {
		return err
	}
	tx.countDraws(t, starts)
	return nil
}

func (tx *Tx) admitSample(t *Table, d *Draw) (population, error) {
	p := t.population(d.Newest)
	if d.N == 0 {
		return p, nil
	}
	if t.limited() {
		if err := t.checkUnderLimit(d); err != nil {
			return p, err
		}
	}
	if err := tx.admitDraws(t, d); err != nil {
		return p, err
	}
	if p.size == 0 || d.Distinct && p.size < d.N {
		return p, t.errorf(fault.NotReady, "only %d windows start in the newest %d rows", p.size, d.Newest)
	}
	return p, nil
}

func (tx *Tx) countDraws(t *Table, slots []int32) {
	if last := len(tx.draws) - 1; last >= 0 && tx.draws[last].table == t {
		tx.draws[last].n += len(slots)
	} else {
		tx.draws = append(tx.draws, drawCount{t, len(slots), t.ageOfAny(slots)})
	}
	switch {
	case t.limited():
		t.balance -= float64(len(slots))
	case t.queue && t.streams == nil:
		t.oldest += rowID(len(slots))
	case t.queue:
		for _, slot := range slots {
			t.evict(slot)
		}
	}
}

// giveTotals lets a client weigh this table against its other shards.
func (t *Table) giveTotals(out Batch, p population) {
	mass, least := float64(p.size), 1.0
	if !t.drawable() {
		mass = 0
	} else if t.prioritized {
		mass = t.tree.Total()
	}
	if t.prioritized && present(out[colLeast]) {
		least = t.tree.Least()
	}
	fill(elem.View[int64](out[colReady].Host), int64(t.ready()))
	fill(elem.View[float64](out[colMass].Host), mass)
	fill(elem.View[float64](out[colLeast].Host), least)
}

func (t *Table) giveIDs(out Batch, slots []int32) {
	at, ids := t.cursor(), elem.View[rowID](out[colID].Host)
	for i := range ids {
		if ids[i] = -1; slots[i] >= 0 {
			ids[i] = at.id(slots[i])
		}
	}
	giveFound(out[colMask], slots)
}

func giveFound(out device.Array, slots []int32) {
	found := elem.View[bool](out.Host)
	for i := range found {
		found[i] = slots[i] >= 0
	}
}

// windows returns the slots of the windows that begin at starts, with -1 for padding.
func (s *streams) windows(work *device.Work, starts []int32) ([]int32, error) {
	length := s.sequence.Length
	slots, err := device.Scratch[int32](work, len(starts)*length)
	if err != nil {
		return nil, err
	}
	for i, start := range starts {
		slots[i*length] = start
	}
	// All windows take each step together, so that their cache misses overlap.
	for step := 1; step < length; step++ {
		for i := step; i < len(slots); i += length {
			if slots[i] = -1; slots[i-1] >= 0 {
				slots[i] = s.next[slots[i-1]]
			}
		}
	}
	return slots, nil
}

// gather fills, in one launch, each field that out holds from slots, and each _future field from futures.
func (tx *Tx) gather(t *Table, out Batch, slots, futures []int32) error {
	if err := tx.addFields(t, out[firstField:], slots, anyField); err != nil {
		return err
	}
	if futures != nil {
		if err := tx.addFields(t, out[firstField+len(t.fields):], futures, anyField); err != nil {
			return err
		}
	}
	return tx.launch(t)
}

func anyField(role) bool { return true }

// addFields adds to the next launch the fields with a chosen role that out, which is by field, holds.
func (tx *Tx) addFields(t *Table, out Batch, slots []int32, chosen func(role) bool) error {
	for i := range t.fields {
		switch f := &t.fields[i]; {
		case !present(out[i]) || !chosen(f.role):
		case f.stack < 0:
			tx.columns = append(tx.columns, t.ringColumn(f, slots, out[i].Span))
		default:
			column, err := t.frames.stacks(tx.Work, f.stack, slots, out[i].Span)
			if err != nil {
				return err
			}
			tx.columns = append(tx.columns, column)
		}
	}
	return nil
}

// launch gathers the added columns, which see the transaction's own writes.
func (tx *Tx) launch(t *Table) error {
	columns := tx.columns
	if tx.columns = tx.columns[:0]; len(columns) == 0 {
		return nil
	}
	if err := t.writes.flush(tx.Work); err != nil {
		return err
	}
	return tx.Work.Gather(columns)
}
