package graph

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/fault"
)

// mixDraw is what a request asks of one place in a mix.
type mixDraw struct {
	params buffer.Params
	// terminated and gamma give _discount to rows that have no n_step beside others that have.
	terminated string
	gamma      float64

	// These are set by each attempt.
	first        int          // the row of the batch at which its rows start
	out, targets buffer.Batch // its sample's results, and their places in the batch
}

// accept reads a request's epochs, parameters and fields.
func (m *mix) accept(r *run, request *Request) error {
	if request.Epoch != "" {
		for item := range strings.SplitSeq(request.Epoch, ",") {
			name, epoch, isNamed := strings.Cut(item, "=")
			if !isNamed {
				return fault.Invalid.Errorf("epoch is %.200q, want NAME=EPOCH for some of the tables, as in a mix's Replayring-Timeline", request.Epoch)
			}
			if err := r.acceptNamedEpoch(name, epoch); err != nil {
				return err
			}
		}
	}
	if err := m.parseParams(r, request.Params); err != nil {
		return err
	}
	if err := r.choose(request.Fields); err != nil {
		return err
	}
	if request.Fields == nil && !m.sharesField() {
		return fault.Invalid.Errorf("the tables of the mix share no field: %s", m.listFields())
	}
	for k, out := range m.outputs {
		if m.shared[k] || r.omit[k] || strings.HasPrefix(out.name, "_") {
			continue
		}
		if r.omit[k] = true; request.Fields != nil {
			return fault.Invalid.Errorf("fields: %s has no field %q", m.lacking(k).label(), out.name)
		}
	}
	m.chooseCompanions(r, request.Fields)
	return nil
}

func (m *mix) sharesField() bool {
	for k := buffer.FirstField; k < len(m.outputs); k++ {
		if m.shared[k] && !strings.HasPrefix(m.outputs[k].name, "_") {
			return true
		}
	}
	return false
}

// listFields says which fields each table has.
func (m *mix) listFields() string {
	var tables []string
	for _, part := range m.parts {
		var names []string
		for _, column := range part.rows.Columns() {
			if !strings.HasPrefix(column.Name, "_") {
				names = append(names, column.Name)
			}
		}
		tables = append(tables, fmt.Sprintf("%s has %.1000s", part.label(), strings.Join(names, ", ")))
	}
	return strings.Join(tables, "; ")
}

// lacking returns a table that lacks a tensor which is not shared.
func (m *mix) lacking(k int) *mixPart {
	return &m.parts[slices.IndexFunc(m.parts, func(part mixPart) bool { return part.columns[k] < 0 })]
}

// parseParams takes those of a sample. NAME.I is for the table at place I, and NAME is for each that has no NAME.I.
func (m *mix) parseParams(r *run, query map[string]string) error {
	set := &buffer.Sample.Params
	r.draws = slices.Grow(r.draws[:0], len(m.parts))[:len(m.parts)]
	for i := range r.draws {
		r.draws[i] = mixDraw{params: set.Defaults}
	}
	hasOwn := func(name string, place int) bool { _, has := query[name+"."+strconv.Itoa(place)]; return has }
	for key, text := range query {
		if table, isEpoch := strings.CutPrefix(key, epochPrefix); isEpoch {
			if err := r.acceptNamedEpoch(table, text); err != nil {
				return err
			}
			continue
		}
		name, suffix, isOwn := strings.Cut(key, ".")
		place, err := strconv.Atoi(suffix)
		if _, known := set.ByName[name]; !known || name == "totals" {
			return fault.Invalid.Errorf("unknown parameter %.100q; a mix has those of sample but totals, as NAME for every table or NAME.PLACE for one", key)
		} else if isOwn && (err != nil || place < 0 || place >= len(m.parts) || suffix != strconv.Itoa(place)) {
			return fault.Invalid.Errorf("the parameter %.100q names no place in the mix, want %s.0 to %[2]s.%d", key, name, len(m.parts)-1)
		}
		for i := range r.draws {
			if isOwn && i != place || !isOwn && hasOwn(name, i) {
				continue
			}
			if err := set.Set(&r.draws[i].params, name, text); err != nil {
				return fmt.Errorf("%s: %w", m.parts[i].label(), err)
			}
			if key == "seed" {
				r.draws[i].params.Reseed(i)
			}
		}
	}
	leader := slices.IndexFunc(r.draws, func(d mixDraw) bool { _, hasNStep := d.params.Discount(); return hasNStep })
	for i, part := range m.parts {
		given := func(name string) bool {
			_, isCommon := query[name]
			return isCommon || hasOwn(name, i) || name == "n_step" && leader >= 0
		}
		if !given(set.Required) {
			return fault.Invalid.Errorf("%s needs the parameter %q or \"%[2]s.%d\"", part.label(), set.Required, i)
		}
		if err := set.CheckNeeds(given); err != nil {
			return fmt.Errorf("%s: %w", part.label(), err)
		}
		if _, hasNStep := r.draws[i].params.Discount(); leader >= 0 && !hasNStep {
			if err := m.discountSteps(r.draws, i, leader, given("gamma")); err != nil {
				return err
			}
		}
	}
	return nil
}

// discountSteps settles how the single steps at a place are discounted. Unless the table or the request says, that is
// as for the transitions at another place, the leader.
func (m *mix) discountSteps(draws []mixDraw, place, leader int, hasGamma bool) error {
	d, part := &draws[place], &m.parts[place]
	if d.gamma, _ = d.params.Discount(); !hasGamma {
		d.gamma, _ = draws[leader].params.Discount()
		if slices.ContainsFunc(draws, func(other mixDraw) bool {
			gamma, hasNStep := other.params.Discount()
			return hasNStep && gamma != d.gamma
		}) {
			return fault.Invalid.Errorf("%s needs a gamma for its _discount, since those of the tables with n_step differ", part.label())
		}
	}
	if part.terminated != nil {
		d.terminated = *part.terminated
	} else if name := m.parts[leader].terminated; name != nil {
		d.terminated = *name
	}
	if d.terminated == "" {
		return nil
	}
	if c := part.columns[m.byName[d.terminated]]; c < 0 || elements(part.rows.Columns()[c].Shape) != 1 {
		return fault.Invalid.Errorf("%s has no flag %q, so its rows can have no _discount to go with the n_step of %s",
			part.label(), d.terminated, m.parts[leader].label())
	}
	return nil
}
