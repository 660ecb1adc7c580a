package schema

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/replayring/replayring/internal/fault"
)

// Consumer is a named reader that gets every row, window or group.
type Consumer struct {
	Needs    []string `json:"needs"` // late fields
	Passes   *int     `json:"passes"`
	Order    string   `json:"order"`
	Lease    Duration `json:"lease,omitzero"`
	Attempts *int     `json:"attempts,omitzero"` // nil without a lease
	Hold     *bool    `json:"hold"`
	By       string   `json:"by"`
	Stride   *int     `json:"stride,omitzero"` // nil unless the table has windows
}

// The values of a consumer's "order", beside Oldest and Random, and of its "by".
const (
	Newest     = "newest"
	ByPriority = "priority"

	ByRow   = "row"
	ByGroup = "group"
)

var orders = []string{Oldest, Newest, Random, ByPriority}

const maxConsumers = 64

// ConsumerNames returns the names of the consumers in order.
func (t *Table) ConsumerNames() []string { return slices.Sorted(maps.Keys(t.Consumers)) }

// Holds reports whether any consumer makes appends wait.
func (t *Table) Holds() bool {
	return slices.ContainsFunc(t.ConsumerNames(), func(name string) bool { return *t.Consumers[name].Hold })
}

func (t *Table) completeConsumers() error {
	switch {
	case len(t.Consumers) == 0:
		t.Consumers = nil
	case len(t.Consumers) > maxConsumers:
		return fault.TooLarge.Errorf("%d consumers, and the limit is %d", len(t.Consumers), maxConsumers)
	case t.Sampler.Consumes():
		return fault.Invalid.Errorf("a fifo queue takes no consumers: its samples take rows out; use a uniform table, on which a consumer gets each row in order")
	}
	for _, name := range t.ConsumerNames() {
		if err := CheckName("consumer", name); err != nil {
			return err
		}
		c := t.Consumers[name]
		if err := cmp.Or(c.complete(), c.completeNeeds(t), c.completeStride(t.Sequence), c.checkIn(t)); err != nil {
			return fmt.Errorf("consumers.%s.%w", name, err)
		}
		t.Consumers[name] = c
	}
	return nil
}

// complete and the other methods of Consumer begin their errors with a key.
func (c *Consumer) complete() error {
	fill(&c.Passes, 1)
	fill(&c.Hold, true)
	c.Order, c.By = cmp.Or(c.Order, Oldest), cmp.Or(c.By, ByRow)
	if c.Lease > 0 {
		fill(&c.Attempts, 3)
	}
	switch {
	case *c.Passes < 1 || *c.Passes > math.MaxInt32:
		return fault.Invalid.Errorf("passes is %d, want 1 to %d", *c.Passes, math.MaxInt32)
	case !slices.Contains(orders, c.Order):
		return fault.Invalid.Errorf("order is %.300q, want %s", c.Order, fault.List(orders, "or"))
	case c.By != ByRow && c.By != ByGroup:
		return fault.Invalid.Errorf("by is %.300q, want row or group", c.By)
	case c.Attempts != nil && c.Lease == 0:
		return fault.Invalid.Errorf(`attempts does nothing without a "lease": a row is then finished by being given out`)
	case c.Attempts != nil && (*c.Attempts < 1 || *c.Attempts > math.MaxInt32):
		return fault.Invalid.Errorf("attempts is %d, want 1 to %d", *c.Attempts, math.MaxInt32)
	}
	return nil
}

func (c *Consumer) completeNeeds(t *Table) error {
	if c.Needs == nil {
		c.Needs = t.LateNames()
	}
	if err := t.checkListed("needs", c.Needs); err != nil {
		return err
	}
	for _, name := range c.Needs {
		if !t.Fields[name].Late {
			return fault.Invalid.Errorf(`needs: field %q is not late, so every row has it; give it "late": true, or leave it out here`, name)
		}
	}
	return nil
}

func (c *Consumer) completeStride(s *Sequence) error {
	if s == nil && c.Stride != nil {
		return fault.Invalid.Errorf(`stride needs a table with "sequence"`)
	}
	if s == nil {
		return nil
	}
	if fill(&c.Stride, *s.Stride); *c.Stride < 1 || *c.Stride%*s.Stride != 0 {
		return fault.Invalid.Errorf("stride is %d, want a multiple of the table's, %d", *c.Stride, *s.Stride)
	}
	return nil
}

func (c *Consumer) checkIn(t *Table) error {
	switch {
	case c.By == ByGroup && t.Groups == nil:
		return fault.Invalid.Errorf(`by is "group", and the table has no "groups"`)
	case *c.Hold && t.IsPool():
		return fault.Invalid.Errorf(`hold must be false with evict %q: any row may make way, even one of the batch that is being appended`, t.Evict)
	case c.Order == ByPriority && !t.HasPriorities():
		return fault.Invalid.Errorf(`order is "priority", which needs a prioritized table, and this one is %s`, t.Sampler.Kind)
	}
	return nil
}
