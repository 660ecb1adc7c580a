package schema

import (
	"bytes"
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/fault"
)

// Patch is the keys in which a copy's definition differs from the original's. Each replaces the old key whole,
// and null removes it.
type Patch map[string]jsontext.Value

// ParsePatch reads a patch. No text is no change.
func ParsePatch(text []byte) (patch Patch, err error) {
	if len(bytes.TrimSpace(text)) > 0 {
		err = Decode(text, &patch)
	}
	return patch, err
}

// Has reports whether the patch replaces or removes a key.
func (p Patch) Has(key string) bool { return p[key] != nil }

// Patched returns the definition of a copy of t. It refuses one that the rows of t could not be given.
//
// Where the patch leaves them out, episodes, frames, axes and consumers follow its fields and its sequence,
// and the rings of frames and of steps follow its capacity.
func (t *Table) Patched(patch Patch, maxFields, maxRank int) (*Table, error) {
	var kept, given Table // a copy of t that shares no memory with it, and the patch's keys alone
	if err := Decode(Encode(t), &kept); err != nil {
		return nil, err
	}
	values := maps.Clone(patch)
	maps.DeleteFunc(values, func(_ string, value jsontext.Value) bool { return value.Kind() == 'n' })
	if err := Decode(Encode(values), &given); err != nil {
		return nil, err
	}
	if given.Capacity > 0 && given.Capacity <= maxSlots {
		kept.Resize(given.Capacity)
	}
	if len(given.Fields) > 0 {
		kept.followFields(given.Fields)
		kept.followRaggedFields(given.Fields)
		kept.followLateFields(given.Fields)
	}
	if patch.Has("sequence") {
		kept.followSequence(given.Sequence)
	}
	patched, err := ParseTable(patch.applyTo(parts(Encode(&kept))), maxFields, maxRank)
	if err != nil {
		return nil, err
	}
	if late := patched.LateNames(); len(late) > 0 && len(t.LateNames()) == 0 && len(t.Consumers) > 0 && !patch.Has("consumers") {
		// "needs": [] and the default are stored alike. A wrong guess would have a scorer wait for the field that it is to write.
		return nil, fault.Invalid.Errorf(`field %q would be the first late one, so give "consumers" too, to say which of them need it`, late[0])
	}
	patched.keepRings(kept.Frames)
	if patch.Has("ragged") {
		patched.keepAxes(kept.Ragged, given.Ragged)
	}
	return patched, patched.checkFieldsFrom(t)
}

// keepRings settles the capacity of each group that has left it out. One that the original has too gets no smaller a ring
// than there, since that could cost rows.
func (t *Table) keepRings(original Frames) {
	for i := range t.Frames {
		g := &t.Frames[i]
		for _, was := range original {
			if g.defaulted && slices.Equal(g.Fields, was.Fields) {
				g.Capacity = new(max(*g.Capacity, *was.Capacity))
			}
		}
		g.defaulted = false
	}
}

// keepAxes is keepRings for the axes of strings, whose capacity a patch's axes may leave out.
func (t *Table) keepAxes(original, given map[string]Axis) {
	for name, was := range original {
		if axis, kept := t.Ragged[name]; kept && given[name].Capacity == nil && *axis.Capacity < *was.Capacity {
			t.Ragged[name] = Axis{was.Capacity, cmp.Or(given[name].Max, was.Capacity)}
		}
	}
}

// applyTo returns, as JSON, the members of a definition with the patch's in their place.
func (p Patch) applyTo(members map[string]jsontext.Value) []byte {
	for key, value := range p {
		if value.Kind() == 'n' && members[key] != nil {
			delete(members, key)
		} else { // an unknown key stays even if it is null, and so is refused
			members[key] = value
		}
	}
	return Encode(members)
}

// followFields takes the fields that are about to be dropped out of the lists in episodes and frames.
// What episodes has by default is worked out again, so that it covers new fields too.
func (t *Table) followFields(fields map[string]Field) {
	isDropped := func(name string) bool {
		_, kept := fields[name]
		return !kept
	}
	if e := t.Episodes; e != nil {
		was, is := defaultEpisodes(t.Fields), defaultEpisodes(fields)
		if *e.Reward == *was.Reward {
			e.Reward = is.Reward
		}
		if slices.Equal(e.Next, was.Next) {
			e.Next = is.Next
		}
		e.Next = slices.DeleteFunc(e.Next, isDropped)
	}
	var groups Frames
	for _, group := range t.Frames {
		if group.Fields = slices.DeleteFunc(group.Fields, isDropped); len(group.Fields) > 0 {
			groups = append(groups, group)
		}
	}
	t.Frames = groups
}

// followRaggedFields drops the axes that are about to lose their last field.
func (t *Table) followRaggedFields(fields map[string]Field) {
	next := Table{Fields: fields}
	maps.DeleteFunc(t.Ragged, func(axis string, _ Axis) bool { return len(next.FieldsOn(axis)) == 0 && !fields[axis].IsString })
}

// followLateFields takes the fields that will not be late out of what consumers need. One that needs every late field goes on doing so.
func (t *Table) followLateFields(fields map[string]Field) {
	late := t.LateNames()
	for name, c := range t.Consumers {
		if len(c.Needs) == len(late) {
			c.Needs = (&Table{Fields: fields}).LateNames()
		}
		c.Needs = slices.DeleteFunc(c.Needs, func(field string) bool { return !fields[field].Late })
		t.Consumers[name] = c
	}
}

// followSequence leaves out each consumer's stride that is the table's, or all if there are to be no windows.
func (t *Table) followSequence(next *Sequence) {
	for name, c := range t.Consumers {
		if t.Sequence != nil && (next == nil || *c.Stride == *t.Sequence.Stride) {
			c.Stride = nil
			t.Consumers[name] = c
		}
	}
}

// defaultEpisodes returns the reward and the next fields that episodes has by default.
func defaultEpisodes(fields map[string]Field) *Episodes {
	t := Table{Fields: fields, Episodes: &Episodes{}}
	_ = t.completeEpisodes() // it fills them in before it checks anything
	return t.Episodes
}

// checkFieldsFrom checks that the rows of an original have, or can be given, each of t's fields.
func (t *Table) checkFieldsFrom(original *Table) error {
	for _, name := range t.FieldNames() {
		field := t.Fields[name]
		switch was, exists := original.Fields[name]; {
		case !exists && field.Default == nil && !field.Late:
			return fault.Invalid.Errorf(`field %q is new, so it needs a "default" for the rows that are there`, name)
		case exists && field.kind() != was.kind():
			return fault.Invalid.Errorf("field %q is %s and cannot become %s; drop it, and add a field of another name", name, was.kind(), field.kind())
		}
	}
	return nil
}

// kind describes all of a parsed field that its stored values depend on.
func (f Field) kind() string {
	switch {
	case f.IsString:
		return "a string"
	case f.Ragged != "":
		return fmt.Sprintf("%s %v on the axis %q", f.DType, f.Shape, f.Ragged)
	}
	return fmt.Sprintf("%s %v", f.DType, f.Shape)
}
