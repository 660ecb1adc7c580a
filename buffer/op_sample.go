package buffer

import (
	"cmp"
	"errors"
	"math"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/limiter"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/sampler"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/internal/schema"
)

// sample draws rows or windows. It may carry an update of earlier draws, which saves a request.
var sample = &Op{
	Name: "sample", Access: Draws, Right: access.Read,
	Params: withReadParams(ParamSet{
		Required: "n",
		Defaults: Params{sampler: sampler.Params{Beta: 0.4}},
		ByName: map[string]Param{
			"n":         intParam(func(p *Params) *int { return &p.n }, 0, math.MaxInt32, -1),
			"newest":    intParam(func(p *Params) *int { return &p.sampler.Newest }, 1, math.MaxInt64, math.MaxInt64),
			"beta":      floatParam(func(p *Params) *float64 { return &p.sampler.Beta }, math.MaxFloat32),
			"seed":      {Parse: parseSeed, Operand: IntegerOperand},
			"normalize": {Parse: parseNormalize},
			"replace":   {Parse: parseReplace},
			"dequeue":   {Parse: parseDequeue},
			"totals":    {Parse: func(p *Params, text string) error { return parseBool(&p.totals, text) }},
			"future":    {Parse: func(p *Params, text string) error { p.future = strings.Split(text, ","); return nil }, IsList: true},
		},
	}),
	takes: takesIDs | takesFields | takesSettable, carries: update,
	check: checkSample,
	gives: giveSample,
	run:   runSample,
}

func parseSeed(p *Params, text string) (err error) {
	p.seeded = true
	if p.seed, err = strconv.ParseUint(text, 10, 64); err == nil {
		return nil
	}
	signed, err := schema.ParseInt(text)
	if p.seed = uint64(signed); err != nil {
		return errors.New("want a whole number that fits 64 bits")
	}
	return nil
}

func parseNormalize(p *Params, text string) error {
	i := slices.Index([]string{sampler.ByBatch: "batch", sampler.ByTable: "table", sampler.ByNothing: "none"}, text)
	if p.sampler.Normalize = sampler.Normalize(i); i < 0 {
		return errors.New("want batch, table or none")
	}
	return nil
}

func parseReplace(p *Params, text string) error {
	err := parseBool(&p.sampler.Distinct, text)
	p.sampler.Distinct = !p.sampler.Distinct
	return err
}

func parseDequeue(p *Params, text string) error {
	err := parseBool(&p.leaves, text)
	p.leaves = !p.leaves
	return err
}

func checkSample(c *Call) error {
	t, p, sequence := c.table, c.Params, c.table.definition.Sequence
	if c.batchShape = c.work.Shape(nil, p.n); sequence != nil {
		c.batchShape = c.work.Shape(c.batchShape, sequence.Length)
	}
	if err := t.sampler.Validate(&p.sampler); err != nil {
		return err
	}
	switch distinct, newest := p.sampler.Distinct, p.sampler.Newest; {
	case p.leaves && t.consumes:
		return fault.Conflict.Errorf("it is a fifo queue, and this sample must take no row out; if the table was made anew, open it again")
	case (distinct || t.consumes) && p.n > t.definition.MostReady():
		return fault.Invalid.Errorf("n is %d, and at capacity %d it can never have more than %d distinct %s",
			p.n, t.definition.Capacity, t.definition.MostReady(), t.definition.Unit())
	case distinct && newest > 0 && p.n > newest:
		return fault.Invalid.Errorf("%d distinct rows cannot come from the newest %d", p.n, newest)
	case sequence != nil && sequence.Ends != schema.Pad && newest > 0 && newest < sequence.Length:
		return fault.Invalid.Errorf("the newest %d rows cannot hold a window of %d", newest, sequence.Length)
	}
	return c.checkRead()
}

func giveSample(c *Call) {
	p, draws := c.Params, c.batchShape[:1]
	c.give(column.ID, c.batchShape)
	c.give(column.Probability, draws)
	c.give(column.Weight, draws)
	c.giveRead()
	if len(c.batchShape) == 2 {
		c.give(column.Mask, c.batchShape)
	}
	if p.totals {
		c.give(column.Ready, nil)
		c.give(column.Mass, nil)
	}
	if p.totals && p.sampler.Normalize == sampler.ByTable {
		c.give(column.Least, nil)
	}
}

func runSample(c *Call) (err error) {
	t, p := c.table, c.Params
	among := t.among(p.sampler.Newest)
	if err := c.admitDraws(among); err != nil {
		return cmp.Or(c.declare(), err) // no wait would make the reply fit
	}
	c.drawsOnGPU, c.random = c.canDrawOnGPU(), p.key()
	var drawn draws
	if len(t.storage.Axes) > 0 && p.n > 0 {
		if drawn, err = c.measureSample(among); err != nil {
			return err
		}
	}
	if err := c.allocate(c.Into); err != nil {
		return err
	}
	if p.totals {
		c.fillTotals(among)
	}
	if p.n == 0 {
		return c.tx.Gather(t.state)
	}
	if c.drawsOnGPU {
		return c.drawOnGPU(among)
	}
	probabilities, weights := result[float32](c, column.Probability), result[float32](c, column.Weight)
	if drawn.Slots != nil {
		copy(probabilities, drawn.Probabilities)
		copy(weights, drawn.Weights)
	} else if drawn, err = c.drawOnHost(among, probabilities, weights); err != nil {
		return err
	}
	return c.giveDraws(drawn.rows, drawn.Slots)
}

// key returns the random numbers of the call's seed, or new ones.
func (p *Params) key() random.Key {
	if p.seeded {
		return random.New(p.seed)
	}
	return random.New(rand.Uint64())
}

// draws are what the sampler has chosen, with the slots of all the rows of those draws.
type draws struct {
	sampler.Drawn
	rows []rows.Slot
}

// drawOnHost has the sampler choose the rows.
func (c *Call) drawOnHost(among sampler.Among, probabilities, weights []float32) (d draws, err error) {
	d.Probabilities, d.Weights = probabilities, weights
	if d.Slots, err = device.Scratch[rows.Slot](c.work, c.Params.n); err != nil {
		return d, err
	}
	if err := c.table.sampler.Draw(c.work, &c.Params.sampler, among, c.random, d.Drawn); err != nil {
		return d, err
	}
	d.rows, err = c.rowsOfDraws(d.Slots)
	return d, err
}

// measureSample makes the draws before the results have their memory. A GPU that draws for itself will make the same.
func (c *Call) measureSample(among sampler.Among) (d draws, err error) {
	if err := c.declare(); err != nil { // first, since n may be far too many
		return d, err
	}
	n := c.Params.n
	numbers, err := device.Scratch[float32](c.work, 2*n)
	if err != nil {
		return d, err
	}
	if d, err = c.drawOnHost(among, numbers[:n], numbers[n:]); err != nil {
		return d, err
	}
	return d, c.measure(d.rows)
}

// giveDraws gives the device the slots of some draws, counts them, and takes them out of a queue.
func (c *Call) giveDraws(slots, starts []rows.Slot) error {
	t, p := c.table, c.Params
	if err := c.gatherDraws(slots, starts); err != nil {
		return err
	}
	if c.countDraws(t.index.ID(starts[rand.IntN(p.n)])); !t.consumes {
		return nil
	}
	if c.tx.unrepeatable = true; t.late != nil { // older rows may lack a field, and stay
		return c.tx.removeRows(t, starts, noLoss)
	}
	t.drop(starts, rows.Evicted)
	return nil
}

// admitDraws returns fault.NotReady unless the draws can be made now. No draws always can.
func (c *Call) admitDraws(among sampler.Among) error {
	n, p := c.Params.n, &c.Params.sampler
	if n == 0 {
		return nil
	}
	if err := c.admit(limiter.Request{Side: limiter.Drawing, N: n, Distinct: p.Distinct || c.table.consumes, Newest: p.Newest > 0}); err != nil {
		return err
	}
	if among.Count == 0 || p.Distinct && among.Count < n {
		c.tx.starved = &c.table.resource
		return c.table.wrap(fault.NotReady.Errorf("only %d %s are ready in the newest %d rows%s",
			among.Count, c.table.definition.Unit(), p.Newest, c.table.lateShortage()))
	}
	return nil
}

// fillTotals lets a client weigh this table against its other shards. A table that is not ready has no mass.
func (c *Call) fillTotals(among sampler.Among) {
	t, mass := c.table, 0.0
	if t.minimum.Met() {
		mass = t.sampler.Mass(among)
	}
	rows.Fill(result[int64](c, column.Ready), int64(t.drawable.Len()))
	rows.Fill(result[float64](c, column.Mass), mass)
	if c.Out.Has(column.Least) { // only if asked: the first time, it visits every row
		rows.Fill(result[float64](c, column.Least), t.sampler.Least())
	}
}

// rowsOfDraws returns the slots of all the rows of the draws that begin at starts.
func (c *Call) rowsOfDraws(starts []rows.Slot) ([]rows.Slot, error) {
	if len(c.batchShape) == 2 {
		return c.table.links.Windows(c.work, starts)
	}
	return starts, nil
}

// gatherDraws fills in the ids and the fields of some draws, given all their rows and the first of each.
func (c *Call) gatherDraws(slots, starts []rows.Slot) error {
	c.table.index.IDs(slots, result[rows.ID](c, column.ID))
	c.fillHeld(column.Mask, slots)
	return c.read(slots, starts)
}

// countDraws tells the rate limit of the draws, and notes them for the commit, with the age of one.
// The caller picks that one at random, since a queue's are in order.
func (c *Call) countDraws(one rows.ID) {
	t, tx, n := c.table, c.tx, c.Params.n
	t.rate.Drew(n)
	if last := len(tx.draws) - 1; last >= 0 && tx.draws[last].table == t {
		tx.draws[last].n += n
		return
	}
	_, next := t.index.Bounds()
	tx.draws = append(tx.draws, drawCount{t, n, int64(next - 1 - one)})
}
