package schema

import (
	"bytes"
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
// Where the patch leaves them out, episodes and frames follow its fields, and the rings of frames follow its capacity.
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
	}
	patched, err := ParseTable(patch.applyTo(parts(Encode(&kept))), maxFields, maxRank)
	if err != nil {
		return nil, err
	}
	patched.keepRings(kept.Frames)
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
		case !exists && field.Default == nil:
			return fault.Invalid.Errorf(`field %q is new, so it needs a "default" for the rows that are there`, name)
		case exists && (field.DType != was.DType || !slices.Equal(field.Shape, was.Shape)):
			return fault.Invalid.Errorf("field %q is %s %v and cannot become %s %v; drop it, and add a field of another name",
				name, was.DType, was.Shape, field.DType, field.Shape)
		}
	}
	return nil
}
