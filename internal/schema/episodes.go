package schema

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"github.com/replayring/replayring/internal/fault"
)

// Episodes names the fields that hold a row's reward, its end flags and its next observation.
// A name that is left out takes its default, and an empty one means that there is no such field.
type Episodes struct {
	Reward     *string  `json:"reward"`
	Terminated *string  `json:"terminated"`
	Truncated  *string  `json:"truncated"`
	Next       []string `json:"next"`
}

// The values of Sequence.Ends, which says what a window does at the end of an episode.
const (
	Stop  = "stop"
	Pad   = "pad"
	Cross = "cross"
)

// Sequence makes each draw a window: Length consecutive rows of one stream.
type Sequence struct {
	Length int    `json:"length"`
	Stride *int   `json:"stride"`
	Ends   string `json:"ends"`
}

// Frames names fields that are stacks of frames, such as the last four screens. A repeated frame is stored once.
type Frames struct {
	Fields   []string `json:"fields"`
	Stack    int      `json:"stack"`
	Capacity *int     `json:"capacity"`
}

// maxRowFrames bounds the work of an append, which compares each frame of a row with the others.
const maxRowFrames = 256

// completeEpisodes fills in the defaults of t.Episodes and checks it. The other complete methods do so for their parts.
func (t *Table) completeEpisodes() error {
	e := t.Episodes
	if e == nil {
		return nil
	}
	if _, ok := t.Fields["reward"]; ok {
		fill(&e.Reward, "reward")
	}
	fill(&e.Reward, "")
	fill(&e.Terminated, "terminated")
	fill(&e.Truncated, "truncated")
	if e.Next == nil {
		e.Next = slices.DeleteFunc(t.FieldNames(), func(name string) bool {
			return !strings.HasPrefix(name, "next_") && !strings.HasPrefix(name, "next.")
		})
	}
	if *e.Reward != "" {
		if err := t.checkListed("episodes.reward", []string{*e.Reward}); err != nil {
			return err
		}
	}
	return cmp.Or(t.checkFlag("terminated", *e.Terminated), t.checkFlag("truncated", *e.Truncated), t.checkListed("episodes.next", e.Next))
}

// checkFlag checks that a name is empty, or is that of a field with one element.
func (t *Table) checkFlag(key, name string) error {
	spec, ok := t.Fields[name]
	if !ok && name != "" {
		return fault.Invalid.Errorf(`episodes.%s: there is no field %q; name the field that holds this flag, or "" if none does`, key, name)
	}
	if size, _ := spec.Size(); size != spec.DType.Size() {
		return fault.Invalid.Errorf("episodes.%s: field %q has shape %v, want one value", key, name, spec.Shape)
	}
	return nil
}

// checkListed checks that each name is a field and is listed once. It sorts the list, so that definitions which
// differ only in its order are equal.
func (t *Table) checkListed(key string, names []string) error {
	slices.Sort(names)
	for i, name := range names {
		if _, ok := t.Fields[name]; !ok {
			return fault.Invalid.Errorf("%s: there is no field %q", key, name)
		}
		if i > 0 && name == names[i-1] {
			return fault.Invalid.Errorf("%s: %q is listed twice", key, name)
		}
	}
	return nil
}

func (t *Table) completeSequence() error {
	s := t.Sequence
	if s == nil {
		return nil
	}
	fill(&s.Stride, 1)
	if s.Ends == "" && *s.Stride == 1 {
		s.Ends = Stop
	}
	switch {
	case t.Episodes == nil:
		return fault.Invalid.Errorf(`sequence needs "episodes" beside it, to know which rows follow each other`)
	case s.Length < 1 || s.Length > t.Capacity:
		return fault.Invalid.Errorf("sequence.length is %d, want 1 to the capacity, %d", s.Length, t.Capacity)
	case *s.Stride < 1:
		return fault.Invalid.Errorf("sequence.stride is %d, want 1 or more", *s.Stride)
	case s.Ends == "":
		return fault.Invalid.Errorf(`a sequence.stride above 1 needs sequence.ends spelled out, ` +
			`because "stop" then never draws the last steps of most episodes; "pad" and "cross" do`)
	case s.Ends != Stop && s.Ends != Pad && s.Ends != Cross:
		return fault.Invalid.Errorf("sequence.ends is %q, want stop, pad or cross", s.Ends)
	}
	return nil
}

func (t *Table) completeFrames() error {
	f := t.Frames
	if f == nil {
		return nil
	}
	if len(f.Fields) == 0 {
		return fault.Invalid.Errorf("frames.fields is missing or empty")
	}
	if err := t.checkListed("frames.fields", f.Fields); err != nil {
		return err
	}
	first := t.Fields[f.Fields[0]]
	for _, name := range f.Fields {
		if spec := t.Fields[name]; spec.DType != first.DType || !slices.Equal(spec.Shape, first.Shape) {
			return fault.Invalid.Errorf("frames.fields: %q is %s %v and %q is %s %v, want one dtype and shape",
				f.Fields[0], first.DType, first.Shape, name, spec.DType, spec.Shape)
		}
		if e := t.Episodes; e != nil && (name == *e.Reward || name == *e.Terminated || name == *e.Truncated) {
			return fault.Invalid.Errorf("frames.fields: %q is the episodes' reward or flag", name)
		}
		if t.Fields[name].Default != nil {
			return fault.Invalid.Errorf("frames.fields: %q has a default, but the fields that share frames must be appended together", name)
		}
	}
	if f.Stack != 1 && (len(first.Shape) == 0 || first.Shape[0] != f.Stack) {
		return fault.Invalid.Errorf("frames.stack is %d, want 1 or the first length of %q, whose shape is %v", f.Stack, f.Fields[0], first.Shape)
	}
	if f.Stack*len(f.Fields) > maxRowFrames {
		return fault.Invalid.Errorf("frames: a row has %d frames, and the most is %d", f.Stack*len(f.Fields), maxRowFrames)
	}
	least := f.leastCapacity()
	fill(&f.Capacity, max(least, t.Capacity+t.Capacity/10))
	if *f.Capacity < least || *f.Capacity > maxSlots {
		return fault.Invalid.Errorf("frames.capacity is %d, want %d (the frames of two rows) to %d", *f.Capacity, least, maxSlots)
	}
	return nil
}

func (f *Frames) leastCapacity() int { return 2 * f.Stack * len(f.Fields) }

// Resize changes the capacity of a parsed table, and its room for frames in proportion.
func (t *Table) Resize(capacity int) {
	if f := t.Frames; f != nil {
		scaled := math.Ceil(float64(*f.Capacity) * float64(capacity) / float64(t.Capacity))
		f.Capacity = new(max(f.leastCapacity(), int(min(scaled, maxSlots))))
	}
	t.Capacity = capacity
}

// MaxPosition is the largest _position that a row may be given. It keeps a segment's count far from overflow.
const MaxPosition = 1 << 61
