package device

import (
	"cmp"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/tensor"
)

// selfChecks are small pieces of work whose results are the same on every device, bit for bit.
// Each queues its work, and returns the span with the result.
var selfChecks = []struct {
	name string
	run  func(p *probe) (Span, error)
}{
	{"gather", func(p *probe) (Span, error) {
		columns, _, batches := p.columns()
		return batches, p.Gather(columns)
	}},
	{"scatter", func(p *probe) (Span, error) {
		columns, ring, _ := p.columns()
		return ring, p.Scatter(columns)
	}},
	{"a scatter of picked rows", func(p *probe) (Span, error) {
		columns, ring, _ := p.columns()
		for i := range columns {
			columns[i].Slots, columns[i].Picks, columns[i].Bools = []int32{5, 0, 9}, []int32{40, 2, 7}, i == 1
		}
		return ring, p.Scatter(columns)
	}},
	{"a gather of extents", func(p *probe) (Span, error) {
		columns, _, batches := p.extents()
		return batches, p.Gather(columns)
	}},
	{"a scatter of extents", func(p *probe) (Span, error) {
		columns, rings, _ := p.extents()
		return rings, p.Scatter(columns)
	}},
	{"a draw", func(p *probe) (Span, error) {
		draw, outputs := p.draw()
		return outputs, p.Draw(draw)
	}},
	{"a draw of n-step transitions", func(p *probe) (Span, error) {
		draw, outputs := p.draw()
		p.addTransitions(&draw, outputs)
		return outputs, p.Draw(draw)
	}},
	{"a comparison of frames", func(p *probe) (Span, error) {
		const rows, depth, width = 6, 4, 48
		stacks, matches := make([]byte, rows*depth*width), make([]int16, rows*depth)
		for frame := range slices.Chunk(stacks, width) {
			frame[16*p.random.IntN(3)] = byte(p.random.IntN(3))
		}
		frames := Frames{Width: width, Depth: depth, Stacks: []Span{p.upload(stacks)}, Previous: []int32{-1, 0, 1, -1, 2, 3}}
		err := p.Match(frames, matches)
		return p.upload(elem.Bytes(matches)), err
	}},
	{"a conversion", func(p *probe) (Span, error) {
		out := p.bits(tensor.BFloat16, 300)
		return out.Span, p.Convert([]Conversion{{Out: out, In: p.bits(tensor.Int64, 300)}}, Span{})
	}},
	{"a discounted sum", func(p *probe) (Span, error) {
		out := p.floats(3, 20)
		return out.Span, p.Discount(out, p.floats(9, 20), []int{1, 4, 9}, 0.99)
	}},
	{"a broadcast division", func(p *probe) (Span, error) {
		out := p.floats(9, 37)
		return out.Span, p.Map(Div, out, p.floats(9, 1), p.floats(37))
	}},
	{"a transposition", func(p *probe) (Span, error) {
		out := p.bits(tensor.Uint8, 2, 37, 4, 3)
		return out.Span, p.Transpose(out.Span, p.bits(tensor.Uint8, 2, 4, 37, 3))
	}},
	{"a cast", func(p *probe) (Span, error) {
		out := p.bits(tensor.Float16, 300)
		return out.Span, p.Map(Cast, out, p.floats(300))
	}},
	{"a sum", func(p *probe) (Span, error) {
		out := p.bits(tensor.Int64, 2, 3)
		return out.Span, p.Reduce(Add, out, p.bits(tensor.Int64, 2, 150, 3))
	}},
	{"a product of matrices", func(p *probe) (Span, error) {
		out := p.bits(tensor.Int32, 5, 7)
		return out.Span, p.MatMul(out, p.bits(tensor.Int32, 5, 11), p.bits(tensor.Int32, 11, 7), time.Time{})
	}},
}

// SelfCheck does a little of each kind of work on dev and on reference, and fails if the results differ.
// It reserves nothing.
func SelfCheck(dev, reference Device) error {
	want, err := runSelfChecks(reference)
	if err != nil {
		return err
	}
	got, err := runSelfChecks(dev)
	if err != nil {
		return err
	}
	for i, check := range selfChecks {
		for at := range want[i] {
			if got[i][at] != want[i][at] {
				return &Disagreement{Work: check.name, Offset: at, Got: got[i][at], Want: want[i][at]}
			}
		}
	}
	return nil
}

// Disagreement is the first wrong byte that SelfCheck found.
type Disagreement struct {
	Work      string
	Offset    int
	Got, Want byte
}

func (d *Disagreement) Error() string {
	return fmt.Sprintf("byte %d of the result of %s is %#02x, want %#02x", d.Offset, d.Work, d.Got, d.Want)
}

// runSelfChecks returns the result of each check on dev.
func runSelfChecks(dev Device) ([][]byte, error) {
	stream, err := dev.Open()
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	p := &probe{Stream: stream, random: rand.New(rand.NewPCG(1, 2))}
	downloads := make([][]byte, len(selfChecks))
	for i, check := range selfChecks {
		result, err := check.run(p)
		if err = cmp.Or(p.err, err); err == nil {
			downloads[i], err = stream.Download(result)
		}
		if err != nil {
			return nil, fmt.Errorf("checking %s: %w", check.name, err)
		}
	}
	if err := stream.Wait(); err != nil {
		return nil, err
	}
	for i, data := range downloads {
		downloads[i] = slices.Clone(data) // closing the stream frees the original
	}
	return downloads, nil
}

// probe is a stream that also makes random inputs. Its seed is fixed, so every device gets the same ones.
type probe struct {
	Stream
	random *rand.Rand
	err    error // of a failed upload. It is reported in place of the errors that it then causes
}

func (p *probe) upload(data []byte) Span {
	span, err := p.Upload(data)
	if err != nil {
		p.err = err
		return HostSpan(data) // of the right size, so that the check goes on to report p.err
	}
	return span
}

// bytes returns size random bytes.
func (p *probe) bytes(size int) Span {
	words := make([]uint64, (size+7)/8)
	for i := range words {
		words[i] = p.random.Uint64()
	}
	return p.upload(elem.Bytes(words)[:size])
}

// bits returns an array of random bits.
func (p *probe) bits(dtype tensor.DType, shape ...int) Array {
	size, _ := tensor.Spec{DType: dtype, Shape: shape}.Size()
	return Array{DType: dtype, Shape: shape, Span: p.bytes(size)}
}

// floats returns a float32 array of finite values that are not zero, since devices may differ in a NaN's payload.
func (p *probe) floats(shape ...int) Array {
	size, _ := tensor.Spec{DType: tensor.Float32, Shape: shape}.Size()
	values := make([]float32, size/4)
	for i := range values {
		values[i] = float32(math.Copysign(0.01+100*p.random.Float64(), p.random.NormFloat64()))
	}
	return Array{DType: tensor.Float32, Shape: shape, Span: p.upload(elem.Bytes(values))}
}

// columns returns a ring with a field for each size of access, and the batches of its fields in one span.
func (p *probe) columns() (columns []Column, ring, batches Span) {
	const capacity, rows, stride = 64, 48, 96
	slots := make([]int32, rows)
	for i, slot := range p.random.Perm(capacity)[:rows] {
		slots[i] = int32(slot)
	}
	slots[rows/2] = -1
	ring, batches = p.bytes(capacity*stride), p.bytes(rows*stride)
	offset := 0
	for _, width := range []int{48, 24, 12, 6, 3} {
		columns = append(columns, Column{
			Ring: ring.Slice(offset, ring.Size), Stride: stride, Width: width,
			Slots: slots, Batch: batches.Slice(rows*offset, rows*(offset+width)),
		})
		offset += width
	}
	return columns, ring, batches
}

// extents is like columns, but each field has a ring of its own, and they share some extents.
func (p *probe) extents() (columns []Column, rings, batches Span) {
	const capacity, rows, stride = 96, 80, 23
	extents := []Extent{{50, 41}, {7, 0}, {-1, 5}, {3, 1}, {10, 33}}
	rings, batches = p.bytes(capacity*stride), p.bytes(rows*stride)
	offset := 0
	for _, width := range []int{16, 4, 3} {
		columns = append(columns, Column{
			Ring: rings.Slice(capacity*offset, capacity*(offset+width)), Stride: width, Width: width,
			Extents: extents, Batch: batches.Slice(rows*offset, rows*(offset+width)),
		})
		offset += width
	}
	return columns, rings, batches
}

// draw returns a draw of one field, and a span with 24 bytes for each row. The ids and the field take the first half.
func (p *probe) draw() (_ Draw, outputs Span) {
	const capacity, rows = 64, 40
	outputs = p.bytes(24 * rows)
	return Draw{
		Rows: rows, Key: random.New(1), Count: 50, First: 30, Capacity: capacity, FirstID: 1 << 40, IDs: outputs.Slice(0, 8*rows),
		Columns: []Column{{Ring: p.floats(capacity).Span, Stride: 4, Width: 4, Batch: outputs.Slice(8*rows, 12*rows)}},
	}, outputs
}

// addTransitions makes that field the reward of 3-step transitions, which fill the second half.
func (p *probe) addTransitions(d *Draw, outputs Span) {
	links := make([]int32, d.Capacity)
	for i := range links {
		links[i] = max(Terminal, int32(p.random.IntN(d.Capacity)-8))
	}
	last, rewards := d.Columns[0], d.Columns[0]
	last.Batch, rewards.Batch = outputs.Slice(12*d.Rows, 16*d.Rows), outputs.Slice(16*d.Rows, 20*d.Rows)
	d.Transitions = Transitions{
		Steps: 3, Gamma: 0.99, Links: p.upload(elem.Bytes(links)), Lasts: []Column{last},
		Rewards: rewards, RewardDType: tensor.Float32, Discounts: outputs.Slice(20*d.Rows, 24*d.Rows),
	}
}
