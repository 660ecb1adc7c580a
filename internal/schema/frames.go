package schema

import (
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Frames lists a table's groups of stacked fields. In JSON, an object stands for a list of one.
type Frames []FrameGroup

// FrameGroup names fields that are stacks of frames, such as the last four screens. They share a ring,
// in which a repeated frame is stored once.
type FrameGroup struct {
	Fields   []string `json:"fields"`
	Stack    int      `json:"stack"`
	Axis     int      `json:"axis,omitzero"` // along which the frames are joined: 0, or LastAxis
	Capacity *int     `json:"capacity"`

	defaulted bool // the definition left Capacity out
}

// LastAxis is the Axis of stacks such as [height, width, frames].
const LastAxis = -1

// maxRowFrames bounds the work of an append, which compares each frame of a row with the others of its group.
const maxRowFrames = 256

// UnmarshalJSONFrom reads a list of groups, or one group.
func (f *Frames) UnmarshalJSONFrom(decoder *jsontext.Decoder) error {
	if kind := decoder.PeekKind(); kind == '[' || kind == 'n' {
		return json.UnmarshalDecode(decoder, (*[]FrameGroup)(f))
	}
	*f = make(Frames, 1)
	return json.UnmarshalDecode(decoder, &(*f)[0])
}

// MarshalJSONTo writes a single group as an object.
func (f Frames) MarshalJSONTo(encoder *jsontext.Encoder) error {
	if len(f) == 1 {
		return json.MarshalEncode(encoder, f[0])
	}
	return json.MarshalEncode(encoder, []FrameGroup(f))
}

// Key returns the place of a group in the definition, for messages.
func (f Frames) Key(group int) string {
	if len(f) == 1 {
		return "frames"
	}
	return fmt.Sprint("frames.", group)
}

// Suffix ends the names of a group's tensors and stored columns. The first group's is empty.
// The others' name a field and not a number, so that a tensor never reaches another group after a table is altered.
func (f Frames) Suffix(group int) string {
	if group == 0 {
		return ""
	}
	return "." + f[group].Fields[0]
}

// PerRow returns how many frames a row has in the group.
func (g *FrameGroup) PerRow() int { return g.Stack * len(g.Fields) }

// Frame returns the spec of one frame of a stacked field. The stacks' axis is left out if a frame has only one plane.
func (g *FrameGroup) Frame(field tensor.Spec) tensor.Spec {
	if g.Stack == 1 {
		return field
	}
	axis := g.axisOf(field)
	field.Shape = slices.Clone(field.Shape)
	if field.Shape[axis] /= g.Stack; field.Shape[axis] == 1 {
		field.Shape = slices.Delete(field.Shape, axis, axis+1)
	}
	return field
}

func (g *FrameGroup) axisOf(field tensor.Spec) int {
	if g.Axis == LastAxis {
		return len(field.Shape) - 1
	}
	return 0
}

func (t *Table) completeFrames() error {
	if len(t.Frames) == 0 {
		t.Frames = nil
	}
	groupOf := map[string]int{}
	for i := range t.Frames {
		g, key := &t.Frames[i], t.Frames.Key(i)
		if err := t.checkStackedFields(g, key); err != nil {
			return err
		}
		for _, name := range g.Fields {
			if other, taken := groupOf[name]; taken {
				return fault.Invalid.Errorf("%s.fields: %q is also in %s, and a field can be in only one group", key, name, t.Frames.Key(other))
			}
			groupOf[name] = i
		}
		if err := g.checkStack(t.Fields[g.Fields[0]].Spec, key); err != nil {
			return err
		}
		g.defaulted = g.Capacity == nil
		fill(&g.Capacity, g.defaultCapacity(t.Capacity))
		if least := g.leastCapacity(); *g.Capacity < least || *g.Capacity > maxSlots {
			return fault.Invalid.Errorf("%s.capacity is %d, want %d (the frames of two rows) to %d", key, *g.Capacity, least, maxSlots)
		}
	}
	return nil
}

func (t *Table) checkStackedFields(g *FrameGroup, key string) error {
	if len(g.Fields) == 0 {
		return fault.Invalid.Errorf("%s.fields is missing or empty", key)
	}
	if err := t.checkListed(key+".fields", g.Fields); err != nil {
		return err
	}
	first := t.Fields[g.Fields[0]]
	for _, name := range g.Fields {
		if spec := t.Fields[name]; spec.DType != first.DType || !slices.Equal(spec.Shape, first.Shape) {
			return fault.Invalid.Errorf("%s.fields: %q is %s %v and %q is %s %v, want one dtype and shape, or a list with a group for each",
				key, g.Fields[0], first.DType, first.Shape, name, spec.DType, spec.Shape)
		}
		if e := t.Episodes; e != nil && (name == *e.Reward || name == *e.Terminated || name == *e.Truncated) {
			return fault.Invalid.Errorf("%s.fields: %q is the episodes' reward or flag", key, name)
		}
		if t.Fields[name].Default != nil {
			return fault.Invalid.Errorf("%s.fields: %q has a default, but the fields that share frames must be appended together", key, name)
		}
	}
	return nil
}

func (g *FrameGroup) checkStack(field tensor.Spec, key string) error {
	end, known := map[int]string{0: "first", LastAxis: "last"}[g.Axis]
	switch {
	case !known:
		return fault.Invalid.Errorf("%s.axis is %d, want 0 for the first axis or -1 for the last", key, g.Axis)
	case g.Stack != 1 && (g.Stack < 1 || len(field.Shape) == 0 || field.Shape[g.axisOf(field)]%g.Stack != 0):
		return fault.Invalid.Errorf("%s.stack is %d, want 1 or a number that divides the %s length of %q, whose shape is %v",
			key, g.Stack, end, g.Fields[0], field.Shape)
	case g.PerRow() > maxRowFrames:
		return fault.Invalid.Errorf("%s: a row has %d frames, and the most is %d", key, g.PerRow(), maxRowFrames)
	}
	return nil
}

func (g *FrameGroup) leastCapacity() int { return 2 * g.PerRow() }

// cameras returns how many new frames a row is expected to have.
// A field with "next" in its name repeats another field's frames, and so is no camera.
func (g *FrameGroup) cameras() (count int) {
	for _, name := range g.Fields {
		if !strings.Contains(name, "next") {
			count++
		}
	}
	return max(count, 1)
}

// defaultCapacity has room for one new frame a row from each camera, and a tenth more for the starts of episodes.
func (g *FrameGroup) defaultCapacity(rows int) int {
	return min(g.cameras()*max(g.leastCapacity(), rows+rows/10), maxSlots)
}

// Reach returns the age, in frames stored since, at which a ring of some capacity no longer shares a frame, while some
// streams take turns. Without that, a still image would tie the newest rows to the frame that is next to be overwritten.
//
// It is a sixteenth of the ring, and up to a quarter of a small one. Many streams raise it to twice what the others store
// while a frame slides through a stack, but not so far that sharing would hold fewer rows than storing each row's frames.
// A row's own new frames must never overwrite the ones that it shares.
func (g *FrameGroup) Reach(capacity, streams int) int {
	perRow := g.PerRow()
	forTurns := min(2*(streams-1)*g.Stack*g.cameras(), capacity-capacity/(g.Stack+1))
	return min(capacity-perRow, max(capacity/16, min(capacity/4, 256*perRow), perRow, forTurns))
}

// WithRingsOf returns a copy of t in which each group that left its capacity out has that of the stored table's group.
// So a definition goes on matching a table that was made with another default, or whose ring was given a size.
func (t *Table) WithRingsOf(stored *Table) *Table {
	matched := *t
	matched.Frames = slices.Clone(t.Frames)
	for i := range min(len(t.Frames), len(stored.Frames)) {
		if t.Frames[i].defaulted {
			matched.Frames[i].Capacity = stored.Frames[i].Capacity
		}
	}
	return &matched
}

// Resize changes the capacity of a parsed table, and its room for frames and steps in proportion.
// A copy of t that was made before keeps its own.
func (t *Table) Resize(capacity int) {
	scale := func(ring int) int {
		return int(min(math.Ceil(float64(ring)*float64(capacity)/float64(t.Capacity)), maxSlots))
	}
	t.Frames = slices.Clone(t.Frames)
	for i := range t.Frames {
		g := &t.Frames[i]
		g.Capacity = new(max(g.leastCapacity(), scale(*g.Capacity)))
	}
	t.Ragged = maps.Clone(t.Ragged)
	for name, axis := range t.Ragged {
		t.Ragged[name] = axis.resized(scale(*axis.Capacity))
	}
	t.Capacity = capacity
}
