package offline

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

var endFlags = []string{"terminated", "truncated"}

// hints are what the Python package knows of a dataset beyond its arrays. In such a file, each ragged array has an axis
// of its own name, unless a table says otherwise.
type hints struct {
	Strings  []string `json:"strings"`
	Episodes bool     `json:"episodes"` // each _stream is an episode
	Reward   string   `json:"reward"`   // the field that is the reward, if it has another name
}

// definition picks the file's arrays. It returns the existing table's definition if it is given one, or else the one in the file, or else
// one made from those arrays.
func (m Import) definition(file *dataset, definition *schema.Table) (*schema.Table, error) {
	if definition == nil {
		definition, err := m.newDefinition(file)
		if err != nil {
			return nil, inFile(m.Path, err)
		}
		rows, _ := file.arrange(definition) // match reports its error
		// Several Parquet exports together may have more rows than the first one's capacity.
		if capacity := cmp.Or(m.Capacity, max(definition.Capacity, rows)); capacity != definition.Capacity {
			definition.Resize(capacity)
		}
		return definition, nil
	}
	if m.Capacity != 0 && m.Capacity != definition.Capacity {
		return nil, fault.Conflict.Errorf("table %q exists with the capacity %d, not %d", m.Table, definition.Capacity, m.Capacity)
	}
	for i, c := range file.columns { // "a--b" may be a field's name, or a key that the table has spelled
		_, has := definition.Fields[c.name]
		if _, hasSpelled := definition.Fields[fieldName(c.name)]; hasSpelled && !has && !file.has(fieldName(c.name)) {
			file.columns[i].name = fieldName(c.name)
		}
	}
	if err := file.pick(m.Fields, definition); err != nil {
		return nil, inFile(m.Path, err)
	}
	return definition, nil
}

func (m Import) newDefinition(file *dataset) (definition *schema.Table, err error) {
	if len(file.definition) > 0 {
		if definition, err = schema.ParseTable(file.definition, unlimited, unlimited); err != nil {
			return nil, unfitForTable(err)
		}
	}
	if err := file.pick(m.Fields, definition); err != nil {
		return nil, err
	}
	isLength := func(c column) bool { return strings.HasPrefix(c.name, tensor.LengthName("")) }
	switch i := slices.IndexFunc(file.columns, isLength); {
	case definition != nil && len(m.Fields) > 0:
		definition, err = file.narrowed(definition)
	case definition != nil:
	case i >= 0 && file.hints == nil:
		return nil, fault.Invalid.Errorf("it has %s, and no definition to say which arrays are ragged; make the table first", file.columns[i].name)
	default:
		definition, err = schema.ParseTable(schema.Encode(plainTable(file, m.OneStream)), unlimited, unlimited)
	}
	if err != nil {
		return nil, cmp.Or(refusal(file.misfits), unfitForTable(err))
	}
	return definition, nil
}

func unfitForTable(err error) error { return fmt.Errorf("cannot make a table of it: %w", err) }

// plainTable defines a table with a field for each array. It is prioritized if the file has _priority, and has
// episodes if its rows have streams and either both end flags or a hint. A field is late if the file has its _has.
func plainTable(file *dataset, oneStream bool) map[string]any {
	fields, steps, rows := map[string]schema.Field{}, map[string]int{}, 1
	for _, c := range file.columns {
		field := schema.Field{Spec: c.Spec, Late: file.has(tensor.HasName(c.name))}
		if file.has(tensor.LengthName(c.name)) {
			field.Ragged, field.IsString, steps[c.name] = c.name, slices.Contains(file.hints.Strings, c.name), c.rows
		} else {
			rows = max(rows, c.rows)
		}
		if _, reserved := reservedType(c.name); !reserved && !strings.HasPrefix(c.name, tensor.LengthName("")) {
			fields[c.name] = field
		}
	}
	axes := map[string]schema.Axis{}
	for name, count := range steps {
		if !fields[name].IsString || count > rows*schema.StringBytesPerRow {
			axes[name] = schema.Axis{Capacity: new(max(count, 1))}
		}
	}
	table := map[string]any{"capacity": rows, "fields": fields, "ragged": axes}
	if file.has("_priority") {
		table["sampler"] = schema.Sampler{Kind: schema.Prioritized}
	}
	if (oneStream || file.has("_stream")) && (file.has("terminated") && file.has("truncated") || file.hints != nil && file.hints.Episodes) {
		roles := map[string]any{}
		for _, name := range endFlags {
			if !file.has(name) {
				roles[name] = ""
			}
		}
		if file.hints != nil && file.has(file.hints.Reward) {
			roles["reward"] = file.hints.Reward
			roles["next"] = slices.DeleteFunc(slices.Collect(maps.Keys(fields)), func(name string) bool {
				// The flag is listed so that n_step, which wants a field here, works with no next observation.
				return name != "terminated" && (!schema.IsNext(name) || name == file.hints.Reward)
			})
		}
		table["episodes"] = roles
	}
	return table
}
