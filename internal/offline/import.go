package offline

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

const (
	cleanUpTime  = 10 * time.Second
	overloadWait = time.Minute
)

// Import appends a file's rows to a table, which it makes if there is none.
type Import struct {
	Server      *client.Client
	Table, Path string
	Capacity    int           // of a table that it makes; 0 is the file's
	Overwrite   bool          // lets the table evict rows to make room
	OneStream   bool          // the rows of a file without _stream follow each other in time
	Timeout     time.Duration // how long an append may wait for a rate limit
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
	done := Imported{Rows: file.columns[0].rows, Ignored: rows.ignored}
	if err := m.checkRoom(definition, table, done.Rows); err != nil {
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
	if err := m.fitRings(definition, rows.rings, exists); err != nil {
		return Imported{}, err
	}
	if exists {
		err = m.fill(ctx, rows, definition, table.Epoch)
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
// episodes if the file has _stream, terminated and truncated.
func plainTable(file *dataset) map[string]any {
	fields, has := map[string]tensor.Spec{}, map[string]bool{}
	table := map[string]any{"capacity": max(1, file.columns[0].rows), "fields": fields}
	for _, c := range file.columns {
		has[c.name] = true
		if _, reserved := reservedColumns[c.name]; !reserved {
			fields[c.name] = c.Spec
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

func (m Import) checkRoom(definition *schema.Table, table client.Description, rows int) error {
	size, room := table.Size, definition.Capacity-int(table.Size+table.Holes)
	switch {
	case rows > room && definition.Sampler.Consumes():
		return fault.Conflict.Errorf("the file has %d rows, and the queue %q has room for %d", rows, m.Table, room)
	case rows > room && !m.Overwrite && definition.IsPool():
		return fault.Conflict.Errorf("the file has %d rows, and table %q has room for %d; allow overwrite to let evict %q choose among them",
			rows, m.Table, room, definition.Evict)
	case rows > room && !m.Overwrite:
		return fault.Conflict.Errorf("the file has %d rows, and table %q has room for %d; allow overwrite to drop the oldest", rows, m.Table, room)
	case definition.Frames != nil && size > 0 && !m.Overwrite:
		return fault.Conflict.Errorf("table %q shares frames, so the file may push out its %d rows before it is full; allow overwrite", m.Table, size)
	}
	return nil
}

// fitRings enlarges the rings of a new table that are too small for the file, and refuses those of one that exists.
func (m Import) fitRings(definition *schema.Table, rings []*ring, exists bool) error {
	var raises []string
	for i, r := range rings {
		if r.stored > *r.Capacity {
			raises = append(raises, fmt.Sprintf("%s.capacity from %d to %d", definition.Frames.Key(i), *r.Capacity, r.enough()))
			definition.Frames[i].Capacity = new(r.enough())
		}
	}
	if exists && raises != nil {
		return fault.Conflict.Errorf("table %q has too little room for the file's frames; raise %s, or allow overwrite to drop the oldest rows",
			m.Table, strings.Join(raises, " and "))
	}
	return nil
}

// create makes the table and fills it. It sets a rate limit only afterwards, since that would block the appends.
func (m Import) create(ctx context.Context, rows *plan, definition *schema.Table) (created bool, err error) {
	free := *definition
	free.RateLimit = nil
	table, err := m.Server.Define(ctx, client.Table, m.Table, schema.Encode(free))
	if err != nil {
		return false, err
	}
	err = m.fill(ctx, rows, definition, table.Epoch)
	if err == nil && definition.RateLimit != nil {
		_, err = m.Server.Tune(ctx, m.Table, schema.Encode(map[string]any{"rate_limit": definition.RateLimit}))
	}
	if err != nil && table.Created {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), cleanUpTime)
		defer cancel()
		if m.Server.Delete(ctx, client.Table, m.Table) == nil {
			err = fmt.Errorf("%w; the new table was deleted", err)
		}
	}
	return table.Created, err
}

// fill appends the rows. It halves its batches for as long as the server finds them too large.
func (m Import) fill(ctx context.Context, rows *plan, definition *schema.Table, epoch string) error {
	done, total, step := 0, rows.columns[0].rows, unlimited
	err := rows.each(func(end int, chunk []tensor.Tensor) error {
		for first := done; done < end; {
			count := min(step, end-done)
			part := sliceRows(chunk, done-first, done-first+count)
			_, err := m.Server.Append(ctx, m.Table, part, client.Param("epoch", epoch), client.Param("timeout", cmp.Or(m.Timeout, overloadWait)))
			if errors.Is(err, client.TooLarge) && count > 1 {
				step = count / 2
				continue
			}
			if err != nil {
				return err
			}
			done += count
			m.Progress("importing", done, total)
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("stopped after %d of %d rows: %w", done, total, err)
	}
	// Another writer may have filled a ring of frames meanwhile, which drops rows.
	if definition.Frames == nil || m.Overwrite {
		return nil
	}
	table, err := m.Server.Describe(ctx, client.Table, m.Table)
	if err == nil && int(table.Size) < total {
		return fault.Conflict.Errorf("the frames of table %q hold only the last %d of the file's %d rows; raise the capacity of their ring, or allow overwrite",
			m.Table, table.Size, total)
	}
	return err
}
