package buffer

import (
	"math"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// checkLookAhead checks a read that looks at later rows of an episode: one with n_step or future.
func checkLookAhead(definition *schema.Table, p *Params) error {
	e := definition.Episodes
	switch {
	case e == nil:
		return fault.Invalid.Errorf(`n_step and future need a table with "episodes"`)
	case definition.Sequence != nil:
		return fault.Invalid.Errorf("a sequence table takes no n_step or future: its draws are whole windows")
	case p.nStep == 0:
	case len(p.future) > 0:
		return fault.Invalid.Errorf("future does not combine with n_step")
	case *e.Reward == "":
		return fault.Invalid.Errorf(`n_step needs a field "reward", or episodes.reward to name another`)
	case !definition.Fields[*e.Reward].DType.IsFloat():
		return fault.Invalid.Errorf("n_step needs a float reward to hold the discounted sum, and %q is %s", *e.Reward, definition.Fields[*e.Reward].DType)
	case len(e.Next) == 0:
		return fault.Invalid.Errorf("n_step needs fields named next_* or next.*, or listed in episodes.next, to take from the last step")
	}
	for _, name := range p.future {
		if _, ok := definition.Fields[name]; !ok {
			return fault.Invalid.Errorf("future: there is no field %.300q", name)
		}
	}
	return nil
}

// chooseFutures takes the _future columns from a row drawn evenly between each of slots and its segment's last.
func (c *Call) chooseFutures(slots []rows.Slot) error {
	if len(c.Params.future) == 0 {
		return nil
	}
	t := c.table
	futures, err := device.Scratch[rows.Slot](c.work, len(slots))
	if err != nil {
		return err
	}
	key := c.random.Skip(2 * len(slots)) // past the numbers that chose the rows
	for i, slot := range slots {
		_, ahead := t.links.Walk(slot, math.MaxInt64)
		futures[i], _ = t.links.Walk(slot, int(key.Below(i, ahead+1)))
	}
	for field := column.FirstField; t.columns.IsField(field); field++ {
		if i := t.columns.Future(field); c.Out.Has(i) {
			if err := t.storage.Read(&c.tx.Tx, field, futures, c.Out[i].Span); err != nil {
				return err
			}
		}
	}
	return nil
}

// gatherTransitions is gatherRows for the n-step transitions that begin at firsts. The flags and the next fields come from
// each one's last step, and the reward is the discounted sum over its steps, which the table's device adds up.
func (c *Call) gatherTransitions(firsts []rows.Slot) error {
	t, gamma := c.table, c.Params.gamma
	transitions, err := t.links.Transitions(c.work, firsts, c.Params.nStep, gamma, result[float32](c, column.Discount))
	if err != nil {
		return err
	}
	if err := c.choose(ownRow, firsts); err != nil {
		return err
	}
	if err := c.choose(lastStep, transitions.Lasts); err != nil {
		return err
	}
	reward := t.columns.WithRole(column.Reward)
	if !c.Out.Has(reward) || c.sourceOf(reward) != everyStep {
		return c.tx.Gather(t.state)
	}
	// The launch that gathers the other fields also lays the rewards of all steps end to end.
	steps, ends, err := transitions.Steps(c.work)
	if err != nil {
		return err
	}
	rewards, err := t.readField(&c.tx.Tx, reward, steps)
	if err != nil {
		return err
	}
	if err := c.tx.Gather(t.state); err != nil {
		return err
	}
	stream, err := c.work.Stream(rewards.GPU)
	if err != nil {
		return err
	}
	returns := c.Out[reward]
	returns.Shape = c.work.Shape(nil, len(firsts), rewards.Shape[1])
	return stream.Discount(returns, rewards, ends, gamma)
}
