package offline

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/schema"
)

// Import appends a file's rows to a table, which it makes if there is none.
type Import struct {
	Server      *client.Client
	Table, Path string
	Fields      []string      // the arrays to import, or none for all
	Capacity    int           // of a table that it makes; 0 is the file's
	Overwrite   bool          // lets the table evict rows to make room
	OneStream   bool          // the rows of a file without _stream follow each other in time
	Timeout     time.Duration // how long an append may wait for consumers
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
// that it made is deleted. From another it removes its rows, unless they may have overwritten some. The error says which.
func (m Import) Run(ctx context.Context) (Imported, error) {
	table, err := m.Server.Describe(ctx, client.Table, m.Table)
	if err != nil && !errors.Is(err, client.NotFound) {
		return Imported{}, err
	}
	exists := err == nil
	var existing *schema.Table
	if exists {
		if existing, err = definitionOf(table); err != nil {
			return Imported{}, err
		}
	}
	file, err := m.Python.open(ctx, m.Path, m.Fields, existing)
	if err != nil {
		return Imported{}, inFile(m.Path, err)
	}
	defer file.close()
	definition, err := m.definition(file, existing)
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
	done.Notes = slices.Concat(file.notes, space.notes)
	if exists {
		rows.undoable = !space.overwrites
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
