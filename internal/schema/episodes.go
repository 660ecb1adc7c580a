package schema

import (
	"cmp"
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

// EndAlike reports whether two parsed definitions end their episodes by the same fields.
func (e *Episodes) EndAlike(other *Episodes) bool {
	return *e.Terminated == *other.Terminated && *e.Truncated == *other.Truncated
}

// IsNext reports whether a field is in Episodes.Next by default.
func IsNext(name string) bool {
	return strings.HasPrefix(name, "next_") || strings.HasPrefix(name, "next.")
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

// Crosses reports whether the table's windows and positions go on past the end of an episode.
func (t *Table) Crosses() bool { return t.Sequence != nil && t.Sequence.Ends == Cross }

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
		e.Next = slices.DeleteFunc(t.FieldNames(), func(name string) bool { return !IsNext(name) })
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

// MaxPosition is the largest _position that a row may be given. It keeps a segment's count far from overflow.
const MaxPosition = 1 << 61
