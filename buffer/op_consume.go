package buffer

import (
	"errors"
	"iter"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/limiter"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/storage"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// consume gives a consumer its next rows, windows or groups. It removes nothing, and counts as no draw.
var consume = &Op{
	Name: "consume", Access: Write, Right: access.Change,
	Params: withReadParams(ParamSet{
		Required: "n",
		Defaults: Params{atLeast: -1},
		ByName: map[string]Param{
			"consumer": consumerParam,
			"n":        intParam(func(p *Params) *int { return &p.n }, 0, math.MaxInt32, -1),
			"at_least": intParam(func(p *Params) *int { return &p.atLeast }, 0, math.MaxInt32, 0),
			"budget":   {Parse: parseBudget},
			"seed":     {Parse: parseSeed, Operand: IntegerOperand},
		},
	}),
	check: checkConsume,
	gives: func(c *Call) {
		c.give(column.ID, c.batchShape)
		if c.giveRead(); len(c.batchShape) == 2 {
			c.give(column.Mask, c.batchShape)
		}
		if c.consumer.Leases() {
			c.give(column.Lease, c.batchShape[:1])
		}
	},
	run: runConsume,
}

var consumerParam = Param{Parse: func(p *Params, text string) error { p.consumer = text; return nil }}

// budget bounds the sum of a batch's lengths on one axis. The zero value is no bound.
type budget struct {
	axis  string
	steps int
}

func parseBudget(p *Params, text string) (err error) {
	axis, steps, _ := strings.Cut(text, ":")
	p.budget.axis = strings.TrimSpace(axis)
	if p.budget.steps, err = schema.ParseInt(strings.TrimSpace(steps)); err != nil || p.budget.axis == "" || p.budget.steps < 1 {
		return errors.New("want AXIS:STEPS with 1 or more steps, such as tokens:16384")
	}
	return nil
}

// findConsumer sets the call's consumer.
func (c *Call) findConsumer() error {
	t, name := c.table, c.Params.consumer
	i := slices.IndexFunc(t.consumers, func(known *consumer.Consumer) bool { return known.Name == name })
	switch {
	case i >= 0:
		c.consumer = t.consumers[i]
		return nil
	case len(t.consumers) == 0:
		return fault.Invalid.Errorf(`%s needs a table with "consumers"`, c.Op.Name)
	case name == "":
		return fault.Invalid.Errorf(`%s needs the parameter "consumer"; the consumers are %s`, c.Op.Name, fault.List(t.definition.ConsumerNames(), "and"))
	}
	return fault.Invalid.Errorf("there is no consumer %.300q, only %s", name, fault.List(t.definition.ConsumerNames(), "and"))
}

// need returns how many units must be available.
func (p *Params) need() int {
	if p.atLeast >= 0 {
		return p.atLeast
	}
	return p.n
}

func checkConsume(c *Call) error {
	t, p := c.table, c.Params
	if err := c.findConsumer(); err != nil {
		return err
	}
	if c.batchShape = c.work.Shape(nil, -1); t.definition.Sequence != nil { // how many there are is known only at run time
		c.batchShape = c.work.Shape(c.batchShape, t.definition.Sequence.Length)
	}
	axis, known := t.definition.Ragged[p.budget.axis]
	switch most, bound := t.mostUnits(c.consumer); {
	case p.budget.axis != "" && !known:
		return fault.Invalid.Errorf("budget: there is no axis %.300q; the axes are: %.1000s", p.budget.axis, strings.Join(t.definition.AxisNames(), ", "))
	case p.n >= 0 && p.atLeast > p.n:
		return fault.Invalid.Errorf("at_least is %d, want at most n, which is %d", p.atLeast, p.n)
	case p.need() > most && (!known || p.budget.steps > *axis.Capacity): // a budget that can be filled may end the wait
		return fault.Invalid.Errorf("at_least, which is n unless it is given, is %d, and at %s consumer %q can never have more than %s",
			p.need(), bound, c.consumer.Name, counted(most, t.unitName(c.consumer)))
	}
	return c.checkRead()
}

// mostUnits returns how many units can be available to a consumer at once, and the setting that says so.
func (t *Table) mostUnits(c *consumer.Consumer) (most int, bound string) {
	definition, groups := *t.definition, t.definition.Groups
	if s := definition.Sequence; s != nil {
		definition.Sequence = &schema.Sequence{Length: s.Length, Stride: c.Definition.Stride, Ends: s.Ends}
		if s.Ends == schema.Stop { // whose bound leaves the stride out
			definition.Sequence.Ends = schema.Cross
		}
	}
	if most, bound = definition.MostReady(), "this capacity"; groups == nil {
		return most, bound
	}
	perGroup := groups.Size
	if isByGroup(c) {
		most, perGroup = most / *groups.Min, 1
	}
	if *c.Definition.Hold && groups.MaxOpen != nil && *groups.MaxOpen*perGroup < most {
		return *groups.MaxOpen * perGroup, "this max_open"
	}
	return most, bound
}

func runConsume(c *Call) error {
	t := c.table
	units, starts, err := c.takeUnits()
	if err != nil {
		return err
	}
	c.batchShape[0] = len(starts)
	slots, err := c.rowsOfDraws(starts)
	if err != nil {
		return err
	}
	if err := c.measure(slots); err != nil {
		return err
	}
	if err := c.allocate(c.Into); err != nil {
		return err
	}
	lease := 1 + rand.Int64N(1<<53-1) // random, so that none comes again after a rewind; and any JSON parser keeps it whole
	rows.Fill(result[int64](c, column.Lease), lease)
	if err := c.gatherDraws(slots, starts); err != nil {
		return err
	}
	c.consumer.Give(units, lease)
	if !c.consumer.Leases() {
		c.tx.unrepeatable = true
		t.progressed(c.consumer, units)
	}
	return nil
}

// progressed tells the groups that a consumer may have finished some units.
func (t *Table) progressed(c *consumer.Consumer, units []rows.Slot) {
	for i := 0; t.groups != nil && i < len(units); i++ {
		if isByGroup(c) {
			t.groups.Changed(units[i])
		} else {
			t.groups.Changed(t.groups.Of(units[i]))
		}
	}
}

// takeUnits sets aside the units that a consume gives, or fails with fault.NotReady. It also returns the first row of each draw:
// the units themselves, or the groups' rows.
func (c *Call) takeUnits() (units, starts []rows.Slot, err error) {
	t, p, from := c.table, c.Params, c.consumer
	available := from.Count(consumer.Available)
	if available < p.need() && p.budget.axis == "" {
		return nil, nil, c.awaitUnits()
	}
	if units, err = device.Scratch[rows.Slot](c.work, min(p.n, available)); err != nil {
		return nil, nil, err
	}
	units, steps, err := c.chooseUnits(units[:0], len(units), available)
	if err != nil {
		return nil, nil, err
	}
	if len(units) < p.need() && steps < p.budget.steps {
		return nil, nil, c.awaitUnits()
	}
	if !isByGroup(from) {
		return units, units, nil
	}
	count := 0
	for _, g := range units {
		count += t.groups.Len(g)
	}
	starts, err = device.Scratch[rows.Slot](c.work, count)
	for i, filled := 0, starts[:0]; i < len(units) && err == nil; i++ {
		filled = slices.AppendSeq(filled, t.groups.Rows(units[i]))
	}
	return units, starts, err
}

// mostPassedOver bounds the suspects that one consume leaves for later ones, and so its time.
const mostPassedOver = 4096

// chooseUnits sets aside up to n of the available units, and appends them to units. It also returns the steps of those, and of any
// that the budget has turned away.
//
// A worker that crashes fails its whole batch. So that one bad unit does not use up the last attempt of others, a batch with a suspect
// has only as many units as the call needs, and a second suspect only if there are too few others.
func (c *Call) chooseUnits(units []rows.Slot, n, available int) (_ []rows.Slot, steps int, err error) {
	p, from := c.Params, c.consumer
	key, need, hasSuspect := p.key(), max(p.need(), 1), false
	var passedOver []rows.Slot
	for len(units) < n && (!hasSuspect || len(units) < need) {
		unit := from.Next(key, len(units)+len(passedOver))
		isSuspect := from.IsSuspect(unit)
		if isSuspect && len(units) >= need {
			break
		}
		passes := isSuspect && hasSuspect && len(passedOver) < min(available-need, mostPassedOver)
		if !passes && p.budget.axis != "" {
			if steps += c.stepsOfUnit(unit); steps > p.budget.steps && len(units) > 0 {
				break
			}
		}
		if err := c.work.Charge(from.Units.UndoBytes()); err != nil {
			return nil, 0, err
		}
		if from.SetAside(unit); passes {
			passedOver = append(passedOver, unit)
		} else {
			units, hasSuspect = append(units, unit), hasSuspect || isSuspect
		}
	}
	for _, unit := range passedOver {
		from.Review(unit)
	}
	return units, steps, nil
}

// stepsOfUnit returns what a unit counts against the call's budget.
func (c *Call) stepsOfUnit(unit rows.Slot) (steps int) {
	t := c.table
	axis := t.storage.Axes[slices.IndexFunc(t.storage.Axes, func(a *storage.Axis) bool { return a.Name == c.Params.budget.axis })]
	for row := range t.rowsOfUnit(c.consumer, unit) {
		if c.sourceOf(axis.Length) == lastStep {
			row, _ = t.links.Walk(row, c.Params.nStep-1)
		}
		steps += axis.Len(row)
	}
	return steps
}

// rowsOfUnit yields the rows of a consumer's group, window or row.
func (t *Table) rowsOfUnit(c *consumer.Consumer, unit rows.Slot) iter.Seq[rows.Slot] {
	switch {
	case isByGroup(c):
		return t.groups.Rows(unit)
	case t.definition.Sequence != nil:
		return t.links.Window(unit)
	}
	return func(yield func(rows.Slot) bool) { yield(unit) }
}

// awaitUnits has the call wait. Its transaction is about to be undone, so it also needs the units that earlier nodes have taken,
// and not those that they have brought.
func (c *Call) awaitUnits() error {
	t, need, from := c.table, c.Params.need(), c.consumer
	leased := from.Gained(consumer.Leased)
	gained := from.Gained(consumer.Lacking) + from.Gained(consumer.Available) + min(leased, 0)
	wanted := blockage{need: need - gained, eager: c.followsChange || c.Params.budget.axis != "", consumer: from, budget: c.Params.budget, acked: max(-leased, 0)}
	return c.holdBack(limiter.Request{Side: limiter.Consuming, N: need}, wanted, t.consumeLack(c.consumer, need))
}
