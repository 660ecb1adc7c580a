package buffer

import (
	"math"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
)

// checkLookAhead checks a draw that looks at later rows of an episode: n_step or future.
func (t *Table) checkLookAhead(d *Draw) error {
	e := t.definition.Episodes
	switch {
	case e == nil:
		return t.errorf(fault.Invalid, `n_step and future need a table with "episodes"`)
	case t.definition.Sequence != nil:
		return t.errorf(fault.Invalid, "a sequence table takes no n_step or future: its draws are whole windows")
	case d.Steps == 0:
	case len(d.Future) > 0:
		return t.errorf(fault.Invalid, "future does not combine with n_step")
	case *e.Reward == "":
		return t.errorf(fault.Invalid, `n_step needs a field "reward", or episodes.reward to name another`)
	case !t.definition.Fields[*e.Reward].DType.IsFloat():
		return t.errorf(fault.Invalid, "n_step needs a float reward to hold the discounted sum, and %q is %s",
			*e.Reward, t.definition.Fields[*e.Reward].DType)
	case len(e.Next) == 0:
		return t.errorf(fault.Invalid, "n_step needs fields named next_* or next.*, or listed in episodes.next, to take from the last step")
	}
	for _, name := range d.Future {
		if _, ok := t.definition.Fields[name]; !ok {
			return t.errorf(fault.Invalid, "future: there is no field %.300q", name)
		}
	}
	return nil
}

func (tx *Tx) gatherFutures(t *Table, out Batch, slots []int32, random *source) error {
	futures, err := device.Scratch[int32](tx.Work, len(slots))
	if err != nil {
		return err
	}
	s := t.streams
	for i, slot := range slots {
		rows := s.steps(slot, s.walk(slot, math.MaxInt64))
		futures[i] = s.walk(slot, int64(random.below(rows)))
	}
	return tx.gather(t, out, slots, futures)
}

// steps counts the rows of a run from first to last, both included.
func (s *streams) steps(first, last int32) int { return int(s.rows[last].step-s.rows[first].step) + 1 }

func fromFirstStep(r role) bool { return r == 0 }
func fromLastStep(r role) bool  { return r != 0 && r&isReward == 0 }

// gatherSteps gives n-step transitions that begin at firsts.
func (tx *Tx) gatherSteps(t *Table, c *Call, firsts []int32) error {
	lasts, err := device.Scratch[int32](tx.Work, len(firsts))
	if err != nil {
		return err
	}
	s, discounts := t.streams, elem.View[float32](c.Out[colDiscount].Host)
	for i, first := range firsts {
		lasts[i] = s.walk(first, int64(c.Draw.Steps-1))
	}
	for i := range discounts {
		if discounts[i] = 0; s.rows[lasts[i]].marks&terminated == 0 {
			discounts[i] = float32(math.Pow(c.Draw.Gamma, float64(s.steps(firsts[i], lasts[i]))))
		}
	}
	if err := tx.addFields(t, c.Out[firstField:], firsts, fromFirstStep); err != nil {
		return err
	}
	if err := tx.addFields(t, c.Out[firstField:], lasts, fromLastStep); err != nil {
		return err
	}
	reward := &t.fields[slices.IndexFunc(t.fields, func(f field) bool { return f.role&isReward != 0 })]
	if !present(c.Out[reward.column]) {
		return tx.launch(t)
	}
	rewards, ends, err := tx.addRewards(t, reward, firsts, lasts)
	if err != nil {
		return err
	}
	if err := tx.launch(t); err != nil {
		return err
	}
	stream, err := tx.Work.Stream(rewards.GPU)
	if err != nil {
		return err
	}
	returns := c.Out[reward.column]
	returns.Shape = tx.Work.Shape(nil, len(firsts), rewards.Shape[1])
	return stream.Discount(returns, rewards, ends, c.Draw.Gamma)
}

// addRewards adds to the next launch the reward of every step of every transition, end to end.
// It returns them, and where each transition's steps end.
func (tx *Tx) addRewards(t *Table, reward *field, firsts, lasts []int32) (rewards device.Array, ends []int, err error) {
	if ends, err = device.Scratch[int](tx.Work, len(firsts)); err != nil {
		return rewards, nil, err
	}
	s, total := t.streams, 0
	for i := range firsts {
		total += s.steps(firsts[i], lasts[i])
		ends[i] = total
	}
	slots, err := device.Scratch[int32](tx.Work, total)
	if err != nil {
		return rewards, nil, err
	}
	slots = slots[:0]
	for i, slot := range firsts {
		for slots = append(slots, slot); slot != lasts[i]; slots = append(slots, slot) {
			slot = s.next[slot]
		}
	}
	dtype := t.columns[reward.column].DType
	rewards, err = tx.Work.Array(t.ring.GPU, dtype, tx.Work.Shape(nil, total, reward.width/dtype.Size()))
	tx.columns = append(tx.columns, t.ringColumn(reward, slots, rewards.Span))
	return rewards, ends, err
}
