package devicetest

import (
	"fmt"
	"math"
	"math/big"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/tensor"
)

// drawCase is a draw being put together, with what the model expects of it.
type drawCase struct {
	*rig
	device.Draw
	ranks, firsts []int
	outputs       []drawOutput
}

// drawOutput is a span that a draw fills, with a margin on each side that it must leave alone.
type drawOutput struct {
	name string
	span device.Span
	want []byte
}

func (r *rig) newDraw(rows, count, capacity int) *drawCase {
	c := &drawCase{rig: r, Draw: device.Draw{
		Rows: rows, Key: random.Key(r.random.Uint64()),
		Count: count, First: pick(r, 0, capacity-1, r.random.IntN(capacity)), Capacity: capacity, FirstID: r.random.Int64N(1 << 62),
	}}
	for i := range rows {
		product := new(big.Int).SetUint64(c.Key.Number(i))
		rank := int(product.Mul(product, big.NewInt(int64(count))).Rsh(product, 64).Int64())
		c.ranks, c.firsts = append(c.ranks, rank), append(c.firsts, (c.First+rank)%capacity)
	}
	return c
}

// output returns a span that should come to hold want.
func (c *drawCase) output(name string, want []byte) device.Span {
	const margin = 16
	before := c.noise(len(want) + 2*margin)
	span := c.upload(before)
	copy(before[margin:], want)
	c.outputs = append(c.outputs, drawOutput{name, span, before})
	return span.Slice(margin, margin+len(want))
}

func (c *drawCase) wantIDs() {
	var ids []int64
	for _, rank := range c.ranks {
		ids = append(ids, c.FirstID+int64(rank))
	}
	c.IDs = c.output("the ids", elem.Bytes(ids))
}

// column returns a column of a new ring, which should get some slots. The ring may be in host memory.
func (c *drawCase) column(slots []int, stride, width int) device.Column {
	ring := c.noise((c.Capacity-1)*stride + width)
	var want []byte
	for _, slot := range slots {
		want = append(want, ring[slot*stride:][:width]...)
	}
	column := device.Column{Ring: device.HostSpan(ring), Stride: stride, Width: width, Batch: c.output(fmt.Sprint("a column of width ", width), want)}
	if stride > 0 {
		column.Ring = c.upload(ring)
	}
	return column
}

func (c *drawCase) check() {
	c.Helper()
	c.must(c.stream.Draw(c.Draw))
	for _, out := range c.outputs {
		c.same(fmt.Sprintf("%s, of %d rows among %d with %d steps", out.name, c.Rows, c.Count, c.Steps), c.read(out.span), out.want)
	}
	c.reopen()
}

func drawMatchesModel(r *rig) {
	for _, rows := range []int{0, 1, 33, 3000} {
		for _, capacity := range []int{1, 7, 1000} {
			c := r.newDraw(rows, 1+r.random.IntN(capacity), capacity)
			for _, width := range []int{1, 6, 20, 24, 48, 49} {
				c.Columns = append(c.Columns, c.column(c.firsts, width+pick(r, 0, width), width))
			}
			listed := c.column([]int{capacity - 1, 0}, 8, 8)
			listed.Slots = []int32{int32(capacity - 1), 0}
			ragged := c.column([]int{capacity - 1, 0}, 4, 4)
			ragged.Extents = []device.Extent{{Slot: int32(capacity - 1), Count: 1}, {Count: 1}}
			if c.Columns = append(c.Columns, listed, ragged, c.column(c.firsts, 0, 4)); capacity != 7 {
				c.wantIDs()
			}
			c.check()
		}
	}
}

// With no column, a ring takes no memory, and so can be as large as a slot allows.
func drawReachesEverySlot(r *rig) {
	for _, count := range []int{1<<31 - 1, 1<<30 + 12345} {
		c := r.newDraw(20_000, count, 1<<31-1)
		c.wantIDs()
		c.Columns = append(c.Columns, c.column(c.firsts, 0, 2))
		c.check()
	}
	r.newDraw(5, 1, 1).check()
}

func drawFollowsLinks(r *rig) {
	for _, dtype := range []tensor.DType{tensor.Float16, tensor.BFloat16, tensor.Float32, tensor.Float64} {
		for _, size := range []struct{ rows, steps, width int }{{0, 3, 1}, {1, 1, 1}, {2000, 3, 1}, {70, 5, 0}, {90, device.MaxSteps, 3}} {
			c := r.newDraw(size.rows, 150, 200)
			links := make([]int32, c.Capacity)
			for slot := range links {
				if links[slot] = r.random.Int32N(int32(c.Capacity)); r.random.IntN(2*size.steps) == 0 {
					links[slot] = pick[int32](r, device.NoStep, device.Terminal)
				}
			}
			c.Steps, c.Gamma, c.Links = size.steps, pick(r, 0, 0.5, 0.99, 0.99, 1), r.upload(elem.Bytes(links))
			c.wantTransitions(links, filled(dtype, []int{c.Capacity, 2 * size.width}, r.plainValue))
			c.check()
		}
	}
}

// wantTransitions adds their outputs. The reward is the first half of each row of a ring.
func (c *drawCase) wantTransitions(links []int32, ring array) {
	width, size := ring.shape[1]/2, ring.dtype.Size()
	var lasts []int
	var discounts []float32
	var returns []byte
	for _, first := range c.firsts {
		steps := []int{first}
		for next := links[first]; next >= 0 && len(steps) < c.Steps; next = links[next] {
			steps = append(steps, int(next))
		}
		last, discount := steps[len(steps)-1], math.Pow(c.Gamma, float64(len(steps)))
		if links[last] == device.Terminal {
			discount = 0
		}
		lasts, discounts = append(lasts, last), append(discounts, float32(discount))
		for element := range width {
			sum, factor := 0.0, 1.0
			for _, slot := range steps {
				sum, factor = sum+float64(factor*ring.at(slot, element).float()), factor*c.Gamma
			}
			returns = slices.Concat(returns, elem.Bytes([]uint64{rounded(ring.dtype, sum).bits})[:size])
		}
	}
	c.Columns, c.Lasts = []device.Column{c.column(c.firsts, 12, 8)}, []device.Column{c.column(lasts, 32, 32), c.column(lasts, 3, 1)}
	c.Rewards = device.Column{Ring: c.input(ring).Span, Stride: 2 * width * size, Width: width * size, Batch: c.output("the returns", returns)}
	if c.RewardDType = ring.dtype; ring.dtype != tensor.Float16 {
		c.Discounts = c.output("the discounts", elem.Bytes(discounts))
	}
}
