package devicetest

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/replayring/replayring/internal/device"
)

type faultyStream struct {
	dev       *Faulty
	inner     device.Stream
	scratch   []device.Span
	downloads []download
	delivered int // how many downloads a Wait has completed
}

type download struct{ to, from []byte }

func (s *faultyStream) Alloc(size int) (device.Span, error) {
	if err := s.dev.trip(); err != nil {
		return device.Span{}, err
	}
	inner, err := s.inner.Alloc(size)
	poison(inner.Host)
	return s.keep(inner, err)
}

func (s *faultyStream) Upload(data []byte) (device.Span, error) {
	if err := s.dev.trip(); err != nil {
		return device.Span{}, err
	}
	return s.keep(s.inner.Upload(alignedCopy(data)))
}

func (s *faultyStream) keep(inner device.Span, err error) (device.Span, error) {
	span, err := s.dev.wrap(inner, err)
	s.scratch = append(s.scratch, span)
	return span, err
}

func (s *faultyStream) Download(src device.Span) ([]byte, error) {
	if err := s.dev.trip(); err != nil {
		return nil, err
	}
	inner := s.dev.unwrap(src)
	from, err := s.inner.Download(inner)
	if err != nil {
		return nil, err
	}
	if inner.GPU == nil {
		from = slices.Clone(from)
	}
	to := alignedCopy(make([]byte, src.Size))
	poison(to)
	s.downloads = append(s.downloads, download{to, from})

	s.dev.mu.Lock()
	defer s.dev.mu.Unlock()
	s.dev.downloaded += src.Size
	return to, nil
}

func (s *faultyStream) Gather(columns []device.Column) error {
	if err := s.dev.trip(); err != nil {
		return err
	}
	return s.inner.Gather(s.gathered(columns))
}

// gathered unwraps the columns of a gather.
func (s *faultyStream) gathered(columns []device.Column) []device.Column {
	inner := slices.Clone(columns)
	for i, c := range columns {
		inner[i].Ring, inner[i].Batch = s.source(c.Ring), s.dev.unwrap(c.Batch)
	}
	return inner
}

func (s *faultyStream) Draw(d device.Draw) error {
	if err := s.dev.trip(); err != nil {
		return err
	}
	s.dev.draws.Add(1)
	d.Columns, d.Lasts = s.gathered(d.Columns), s.gathered(d.Lasts)
	for _, span := range []*device.Span{&d.IDs, &d.Links, &d.Rewards.Ring, &d.Rewards.Batch, &d.Discounts} {
		*span = s.dev.unwrap(*span)
	}
	return s.inner.Draw(d)
}

func (s *faultyStream) Scatter(columns []device.Column) error {
	if err := s.dev.trip(); err != nil {
		return err
	}
	inner := slices.Clone(columns)
	for i, c := range columns {
		inner[i].Ring, inner[i].Batch = s.dev.unwrap(c.Ring), s.source(c.Batch)
	}
	checkDisjoint(columns)
	return s.inner.Scatter(inner)
}

func (s *faultyStream) Match(frames device.Frames, matches []int16) error {
	if err := s.dev.trip(); err != nil {
		return err
	}
	frames.Ring, frames.Stacks = s.dev.unwrap(frames.Ring), slices.Clone(frames.Stacks)
	for i, stack := range frames.Stacks {
		frames.Stacks[i] = s.dev.unwrap(stack)
	}
	return s.inner.Match(frames, matches)
}

func (s *faultyStream) Transpose(out device.Span, in device.Array) error {
	if err := s.dev.trip(); err != nil {
		return err
	}
	return s.inner.Transpose(s.dev.unwrap(out), s.array(in))
}

func (s *faultyStream) Convert(conversions []device.Conversion, misfit device.Span) error {
	if err := s.dev.trip(); err != nil {
		return err
	}
	inner := make([]device.Conversion, len(conversions))
	for i, c := range conversions {
		inner[i] = device.Conversion{Out: s.array(c.Out), In: s.array(c.In)}
	}
	return s.inner.Convert(inner, s.dev.unwrap(misfit))
}

func (s *faultyStream) Discount(out, in device.Array, ends []int, gamma float64) error {
	if err := s.dev.trip(); err != nil {
		return err
	}
	return s.inner.Discount(s.array(out), s.array(in), ends, gamma)
}

func (s *faultyStream) Map(op device.Op, out device.Array, in ...device.Array) error {
	if err := s.dev.trip(); err != nil {
		return err
	}
	inputs := make([]device.Array, len(in))
	for i := range in {
		inputs[i] = s.array(in[i])
	}
	return s.inner.Map(op, s.array(out), inputs...)
}

func (s *faultyStream) Reduce(op device.Op, out, in device.Array) error {
	if err := s.dev.trip(); err != nil {
		return err
	}
	return s.inner.Reduce(op, s.array(out), s.array(in))
}

func (s *faultyStream) MatMul(out, a, b device.Array, deadline time.Time) error {
	if err := s.dev.trip(); err != nil {
		return err
	}
	return s.inner.MatMul(s.array(out), s.array(a), s.array(b), deadline)
}

func (s *faultyStream) Wait() error {
	if err := cmp.Or(s.inner.Wait(), s.dev.Err()); err != nil {
		return err
	}
	for _, d := range s.downloads[s.delivered:] {
		copy(d.to, d.from)
	}
	s.delivered = len(s.downloads)
	return nil
}

func (s *faultyStream) Close() {
	s.inner.Close()
	for _, span := range s.scratch {
		s.dev.forget(span)
	}
	for _, d := range s.downloads {
		poison(d.to)
	}
	*s = faultyStream{} // any further call panics
}

// source unwraps the span that a move reads, which may be host memory.
func (s *faultyStream) source(span device.Span) device.Span {
	if span.GPU == nil {
		return span
	}
	return s.dev.unwrap(span)
}

func (s *faultyStream) array(a device.Array) device.Array {
	inner := s.dev.unwrap(a.Span)
	if a.Size > 0 && a.Address%uint64(a.DType.Size()) != 0 {
		panic(fmt.Sprintf("devicetest: an array of %s is misaligned", a.DType))
	}
	a.Span = inner
	return a
}

// checkDisjoint panics if scattering columns would write a byte twice, which on a GPU is a race.
func checkDisjoint(columns []device.Column) {
	type write struct{ from, to uint64 }
	var writes []write
	for _, c := range columns {
		add := func(slot int32, size int) {
			if slot >= 0 && size > 0 {
				from := c.Ring.Address + uint64(slot)*uint64(c.Stride)
				writes = append(writes, write{from, from + uint64(size)})
			}
		}
		for _, slot := range c.Slots {
			add(slot, c.Width)
		}
		for _, e := range c.Extents {
			add(e.Slot, int(e.Count)*c.Width)
		}
	}
	slices.SortFunc(writes, func(a, b write) int { return cmp.Compare(a.from, b.from) })
	for i := 1; i < len(writes); i++ {
		if writes[i].from < writes[i-1].to {
			panic("devicetest: one Scatter writes a byte twice")
		}
	}
}
