package offline

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/go-json-experiment/json"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Export writes the rows that a table holds when it starts to a file, whose extension gives the format.
type Export struct {
	Server      *client.Client
	Table, Path string
	Overwrite   bool
	Progress    Progress
	Python      Python // writes Parquet
}

// Exported is the outcome of an export.
type Exported struct {
	Rows  int   `json:"rows"`
	Bytes int64 `json:"bytes"`
	// Newer counts the rows that were appended meanwhile, and are not in the file.
	Newer int64 `json:"newer"`
}

// Run makes the file whole or not at all. It fails with fault.Conflict if the table evicts a row before it is read.
// A row that is removed meanwhile may be in the file or not.
func (e Export) Run(ctx context.Context) (done Exported, err error) {
	format, err := e.checkPath()
	if err != nil {
		return done, err
	}
	before, err := e.Server.Describe(ctx, client.Table, e.Table)
	if err != nil {
		return done, err
	}
	file, err := scratchBeside(e.Path)
	if err != nil {
		return done, err
	}
	defer discard(file)
	if done.Rows, err = e.download(ctx, file, before); err != nil {
		return done, err
	}
	if after, err := e.Server.Describe(ctx, client.Table, e.Table); err == nil && after.Epoch == before.Epoch {
		done.Newer = after.Appended - before.Appended
	}
	// The other formats are packed from the safetensors file, so the table is read only once, and quickly.
	if format != ".safetensors" {
		rows := file.Name()
		if file, err = scratchBeside(e.Path); err != nil {
			return done, err
		}
		defer discard(file)
		if err := e.pack(ctx, format, file, rows, done.Rows); err != nil {
			return done, err
		}
	}
	done.Bytes, err = publish(file, e.Path)
	return done, err
}

func (e Export) checkPath() (format string, err error) {
	format = strings.ToLower(filepath.Ext(e.Path))
	if format != ".safetensors" && format != ".npz" && format != ".parquet" {
		return "", fault.Invalid.Errorf("the file is %q, want a name that ends in .safetensors, .npz or .parquet", e.Path)
	}
	return format, checkVacant(e.Path, e.Overwrite)
}

func (e Export) pack(ctx context.Context, format string, file *os.File, safetensors string, rows int) error {
	if format == ".parquet" {
		if _, err := e.Python.run(ctx, "parquet_export", safetensors, file.Name(), map[string]any{}); err != nil {
			return inFile(e.Path, err)
		}
		return nil
	}
	columns, err := openDataset(safetensors)
	if err != nil {
		return err
	}
	defer columns.close()
	return writeNPZ(ctx, file, columns, rows, e.Progress)
}

// download writes the table as safetensors. The first scan finds the oldest id, which bounds the number of rows, as the
// description bounds their steps. That fixes the header. Each scan then writes its part of every column in place.
func (e Export) download(ctx context.Context, file *os.File, table client.Description) (done int, err error) {
	definition, err := definitionOf(table)
	if err != nil {
		return 0, err
	}
	s := newScanner(e.Server, table, definition)
	first, ids, err := s.page(ctx, 0, int(table.Size))
	if err != nil {
		return 0, err
	}
	most := 0
	if len(ids) > 0 {
		most = int(min(table.Size, table.Appended-ids[0]))
	}
	if most <= 0 && table.Size > 0 {
		return 0, e.overtaken(0)
	}
	axes := axesOf(s.columns)
	planned := newLayout(file, definition, first.Tensors, func(name string) int {
		if axis := axes[name]; axis != "" {
			return int(table.Ragged[axis].Used)
		}
		return most
	})
	var from int64
	for batch := first; done < most; {
		rows, _ := slices.BinarySearch(ids, table.Appended) // later ones have come since the start
		if rows == 0 {
			break
		}
		if err := e.checkTimeline(ctx, table, batch, ids[:rows]); err != nil {
			return 0, err
		}
		chunk, _ := cut(batch.Tensors, rows, axes)
		if err := planned.add(chunk); err != nil {
			return 0, err
		}
		done += rows
		if e.Progress("exporting", done, most); done == most {
			break
		}
		from = ids[rows-1] + 1
		if batch, ids, err = s.page(ctx, from, most-done); err != nil {
			return 0, err
		}
		if !definition.IsPool() && from < table.Appended && (len(ids) == 0 || ids[0] != from) {
			if err := e.checkRemoved(ctx, s, from, done); err != nil {
				return 0, err
			}
		}
	}
	if definition.IsPool() && int64(done) < table.Size {
		if err := e.checkNoneEvicted(ctx, s, from, done); err != nil {
			return 0, err
		}
	}
	return done, planned.finish()
}

// checkTimeline fails if the server has come back from a backup since the export began, and given these ids to other rows.
func (e Export) checkTimeline(ctx context.Context, table client.Description, batch client.Batch, ids []int64) error {
	if batch.Epoch == table.Timeline || table.Timeline == "" {
		return nil
	}
	last, err := e.Server.Get(ctx, e.Table, ids[len(ids)-1:], client.Param("epoch", table.Timeline), client.Param("fields", []string{}))
	if err != nil {
		return err
	}
	found, err := client.Values[bool](last, "_found")
	if err == nil && slices.Contains(found, false) {
		return fault.Conflict.Errorf("the server has restarted, and table %q has lost rows that the export was to hold; no file was written", e.Table)
	}
	return err
}

// checkRemoved tells why the rows from an id on are missing. They were removed, and not evicted, if an older one is left.
func (e Export) checkRemoved(ctx context.Context, s *scanner, from int64, done int) error {
	oldest, err := s.oldest(ctx)
	if err == nil && (len(oldest) == 0 || oldest[0] >= from) {
		return e.overtaken(done)
	}
	return err
}

// checkNoneEvicted tells why a pool gave fewer rows than it had. Its ids do not show that, since any row may make way.
func (e Export) checkNoneEvicted(ctx context.Context, s *scanner, from int64, done int) error {
	now, err := e.Server.Describe(ctx, client.Table, e.Table)
	if err != nil {
		return err
	}
	if s.table.Size+now.Appended-s.table.Appended > s.table.Capacity {
		return e.overtaken(done)
	}
	return e.checkRemoved(ctx, s, from, done) // or else it was cleared
}

func (e Export) overtaken(done int) error {
	return fault.Conflict.Errorf("after %d rows of the export, table %q dropped rows that were still to be read; "+
		"no file was written: pause what appends to it, clears it or drains it, or export a copy of it", done, e.Table)
}

// definitionOf returns a table's definition without its figures, and without its device, which is for the importing server to choose.
func definitionOf(table client.Description) (*schema.Table, error) {
	var definition schema.Table
	if err := json.Unmarshal(table.JSON, &definition); err != nil {
		return nil, fault.Internal.Errorf("cannot read the description of table %q: %w", table.Name, err)
	}
	definition.Device = ""
	return schema.ParseTable(schema.Encode(definition), unlimited, unlimited) // which gives each string its axis
}
