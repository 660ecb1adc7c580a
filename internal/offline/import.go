package offline

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// Import appends a file's rows to a table, which it makes if there is none.
type Import struct {
	Server      *client.Client
	Table, Path string
	Capacity    int           // of a table that it makes; 0 is the file's
	Overwrite   bool          // lets the table evict rows to make room
	OneStream   bool          // the rows of a file without _stream follow each other in time
	Timeout     time.Duration // how long an append may wait for a rate limit, or for consumers
	Progress    Progress
	Python      Python
}

// Imported is the outcome of an import.
type Imported struct {
	Rows    int  `json:"rows"`
	Created bool `json:"created"`
	// Size is the rows that the table then holds.
	Size int64 `json:"size"`
	// Ignored names the arrays that this table has no use for, such as _priority.
	Ignored []string `json:"ignored"`
	// Notes are what else the user should know, such as that an axis was enlarged.
	Notes []string `json:"notes,omitempty"`
}

// Run reads and checks the whole file before it changes anything. If an append then fails, a table
// that it made is deleted, and otherwise the error says how many rows are in.
func (m Import) Run(ctx context.Context) (Imported, error) {
	table, err := m.Server.Describe(ctx, client.Table, m.Table)
	if err != nil && !errors.Is(err, client.NotFound) {
		return Imported{}, err
	}
	exists := err == nil
	file, err := m.Python.open(ctx, m.Path)
	if err != nil {
		return Imported{}, inFile(m.Path, err)
	}
	defer file.close()
	definition, err := m.definition(file, table, exists)
	if err != nil {
		return Imported{}, err
	}
	// Even an empty table may have actors. They would continue the file's streams during the import, or after a failed one.
	rows, err := m.match(file, definition, table.Size > 0 || exists && definition.Episodes != nil)
	if err != nil {
		return Imported{}, inFile(m.Path, err)
	}
	done := Imported{Rows: rows.total, Ignored: rows.ignored}
	space := room{Import: m, definition: definition, table: table, exists: exists}
	if err := space.checkRows(done.Rows); err != nil {
		return Imported{}, err
	}
	// Rings need not hold a file whose rows are allowed to push each other out.
	if done.Rows <= definition.Capacity && (!exists || !m.Overwrite) {
		rows.rings = newRings(definition)
	}
	err = rows.check(func(end int) error {
		m.Progress("checking", end, done.Rows)
		return context.Cause(ctx)
	})
	if err != nil {
		return Imported{}, inFile(m.Path, err)
	}
	if err := space.fit(rows); err != nil {
		return Imported{}, err
	}
	done.Notes = space.notes
	if exists {
		err = m.fill(ctx, rows, definition, table)
	} else {
		done.Created, err = m.create(ctx, rows, definition)
	}
	if err != nil {
		return Imported{}, err
	}
	table, err = m.Server.Describe(ctx, client.Table, m.Table)
	done.Size = table.Size
	return done, err
}

// definition returns the existing table's definition, or else the one in the file, or else one made from the file's arrays.
func (m Import) definition(file *dataset, table client.Description, exists bool) (*schema.Table, error) {
	if exists {
		definition, err := definitionOf(table)
		switch {
		case err != nil:
			return nil, err
		case m.Capacity != 0 && m.Capacity != definition.Capacity:
			return nil, fault.Conflict.Errorf("table %q exists with the capacity %d, not %d", m.Table, definition.Capacity, m.Capacity)
		case definition.RateLimit != nil && m.Timeout == 0:
			return nil, fault.Conflict.Errorf("table %q has a rate limit, so appends wait for samples; remove it, or give a timeout", m.Table)
		}
		return definition, nil
	}
	text := file.definition
	if len(text) == 0 {
		if i := slices.IndexFunc(file.columns, func(c column) bool { return strings.HasPrefix(c.name, tensor.LengthName("")) }); i >= 0 {
			return nil, inFile(m.Path, fault.Invalid.Errorf("it has %s, and no definition to say which arrays are ragged; make the table first", file.columns[i].name))
		}
		text = schema.Encode(plainTable(file))
	}
	definition, err := schema.ParseTable(text, unlimited, unlimited)
	if err != nil {
		return nil, inFile(m.Path, fmt.Errorf("cannot make a table of it: %w", err))
	}
	if m.Capacity != 0 && m.Capacity != definition.Capacity {
		definition.Resize(m.Capacity)
	}
	return definition, nil
}

// plainTable defines a table with a field for each array. It is prioritized if the file has _priority, and has
// episodes if the file has _stream, terminated and truncated. A field is late if the file has its _has.
func plainTable(file *dataset) map[string]any {
	fields, has := map[string]schema.Field{}, map[string]bool{}
	table := map[string]any{"capacity": max(1, file.columns[0].rows), "fields": fields}
	for _, c := range file.columns {
		has[c.name] = true
		if _, reserved := reservedType(c.name); !reserved {
			fields[c.name] = schema.Field{Spec: c.Spec, Late: file.has(tensor.HasName(c.name))}
		}
	}
	if has["_priority"] {
		table["sampler"] = schema.Sampler{Kind: schema.Prioritized}
	}
	if has["_stream"] && has["terminated"] && has["truncated"] {
		table["episodes"] = struct{}{}
	}
	return table
}
