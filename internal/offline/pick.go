package offline

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

var (
	fitName       = regexp.MustCompile(`^(_.*|[A-Za-z][A-Za-z0-9_./-]*)$`)
	fitCharacter  = regexp.MustCompile(`[A-Za-z0-9_./-]`)
	leadingLetter = regexp.MustCompile(`^[A-Za-z]`)
)

// fieldName spells a key as the Python package's field_name does: "joint pos" is "joint--20--pos".
func fieldName(key string) string {
	var name strings.Builder
	for i, r := range key {
		if fitCharacter.MatchString(string(r)) && !strings.HasPrefix(key[i:], "--") {
			name.WriteRune(r)
		} else {
			fmt.Fprintf(&name, "--%x--", r)
		}
	}
	if !leadingLetter.MatchString(name.String()) {
		return "key--x" + name.String()
	}
	return name.String()
}

// columnName returns the field of a file's array. A field's name, as in an export, stays as it is.
func columnName(array string) string {
	if fitName.MatchString(array) {
		return array
	}
	return fieldName(array)
}

// holds reports whether a name that the user gives is a field's, or that of a nested one which holds it.
func holds(given, field string) bool {
	return strings.HasPrefix(field+".", columnName(given)+".") || strings.HasPrefix(field+".", fieldName(given)+".")
}

// pick leaves only the arrays that fields names, and the reserved ones that describe their rows. Table is nil if the
// file is to define it. No fields stand for all.
func (d *dataset) pick(fields []string, table *schema.Table) error {
	if len(fields) == 0 {
		return nil
	}
	if d.hints != nil { // the Python package has picked them, and may have added the end flags
		d.drop(func(name string) bool {
			useful := table == nil && d.hints.Episodes || table != nil && table.Fields[name].DType != 0
			return slices.Contains(endFlags, name) && !slices.Contains(fields, name) && !useful
		})
		return nil
	}
	names := d.names()
	for _, given := range fields {
		if !slices.ContainsFunc(names, func(name string) bool { return holds(given, name) }) {
			return fault.Invalid.Errorf("fields names %q, but it has only %s", given, strings.Join(names, ", "))
		}
	}
	kept := map[string]bool{}
	for _, name := range names {
		_, reserved := reservedColumns[name]
		if reserved || slices.ContainsFunc(fields, func(given string) bool { return holds(given, name) }) {
			kept[name], kept[tensor.HasName(name)], kept[tensor.LengthName(name)] = true, true, true
			if table != nil {
				kept[tensor.LengthName(table.Fields[name].Ragged)] = true
			}
		}
	}
	d.drop(func(name string) bool { return !kept[name] })
	return nil
}

// drop takes arrays out of the import. It keeps the end flags among them in d.ends.
func (d *dataset) drop(unwanted func(name string) bool) {
	for _, c := range d.columns {
		if unwanted(c.name) && slices.Contains(endFlags, c.name) {
			d.ends = append(d.ends, c)
		}
	}
	d.columns = slices.DeleteFunc(d.columns, func(c column) bool { return unwanted(c.name) })
	d.misfits = slices.DeleteFunc(d.misfits, func(m misfit) bool { return unwanted(m.name) })
}

// narrowed returns an exported table's definition without the fields that were not picked.
func (d *dataset) narrowed(table *schema.Table) (*schema.Table, error) {
	fields := maps.Clone(table.Fields)
	maps.DeleteFunc(fields, func(name string, _ schema.Field) bool { return !d.has(name) })
	// The end flags may go only if the positions, which start again with each episode, keep episodes apart.
	if e := table.Episodes; e != nil && d.has("_position") && !table.Crosses() {
		for _, role := range []*string{e.Reward, e.Terminated, e.Truncated} {
			if !d.has(*role) {
				*role = ""
			}
		}
	}
	return table.Patched(schema.Patch{"fields": schema.Encode(fields)}, unlimited, unlimited)
}

// misfit is an array that cannot be a field.
type misfit struct {
	name   string
	reason string
}

// refusal names every misfit, or is nil if there are none.
func refusal(misfits []misfit) error {
	var reasons []string
	for _, m := range misfits {
		reasons = append(reasons, fmt.Sprintf("%q %s", m.name, m.reason))
	}
	if reasons == nil {
		return nil
	}
	return fault.Invalid.Errorf("%s; name the arrays to import with fields", strings.Join(reasons, "; "))
}
