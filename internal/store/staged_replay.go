package store

import (
	"context"
	"fmt"
	"os"
	"strconv"

	"github.com/replayring/replayring/internal/effect"
)

// takeReference removes the reference to a staged file from a record's definitions, and returns it, or else nil.
func takeReference(set *effect.Set) *effect.Definition {
	last := len(set.Definitions) - 1
	if last < 0 || set.Definitions[last].Kind != stagedKind {
		return nil
	}
	reference := &set.Definitions[last]
	set.Definitions = set.Definitions[:last]
	return reference
}

// checkStaged reads through the staged file of the record at a position, if a crash could have torn it.
// The record then counts as torn too, and that must be known before any of it is applied.
func (r *restorer) checkStaged(ctx context.Context, reference *effect.Definition, position int64) error {
	if reference == nil || position < r.synced() {
		return nil
	}
	return r.readStaged(ctx, reference, func(*effect.Set, int64) error { return nil })
}

// replayStaged applies the changes in the staged file of the record at a position.
func (r *restorer) replayStaged(ctx context.Context, reference *effect.Definition, position int64) error {
	err := r.readStaged(ctx, reference, func(set *effect.Set, length int64) error {
		r.progress.add(length)
		return r.engine.Replay(set)
	})
	if err == nil {
		r.staged[reference.Name] = stagedFile{position, r.sizes[reference.Name]}
	}
	return err
}

func (r *restorer) readStaged(ctx context.Context, reference *effect.Definition, visit func(set *effect.Set, length int64) error) error {
	number, isStaged := stagedNumber(reference.Name)
	size, found := r.sizes[reference.Name]
	switch {
	case !isStaged || !found:
		return corruptf("a record needs the file %.100q, which is missing", reference.Name)
	case strconv.FormatInt(size, 10) != string(reference.JSON):
		return corruptf("a record needs %.20q bytes in %s, which has %d", reference.JSON, reference.Name, size)
	}
	var offset int64
	err := withFile(r.dir, reference.Name, os.O_RDONLY, func(f file) error {
		if h, err := readHeader(f, 0, stagedMagic); err != nil {
			return err
		} else if h.dirID != r.dirID || h.segment != number {
			return corruption("the header is that of another file")
		}
		records := r.stagedReader()
		records.open(f, size)
		for offset = headerSize; offset < size; {
			if err := interrupted(ctx); err != nil {
				return err
			}
			set, length, err := records.next(offset - headerSize)
			if err == nil && len(set.Definitions)+len(set.Marks) > 0 {
				err = corruption("a record holds more than changes")
			}
			if err == nil {
				err = visit(set, length)
			}
			if err != nil {
				return err
			}
			offset += length
		}
		return nil
	})
	switch {
	case err == nil:
		return nil
	case isCorrupt(err): // as text alone, or a wrong position here would pass for one in the log
		return corruptf("a record needs %s, where at offset %d %v", reference.Name, offset, err)
	}
	return fmt.Errorf("%s, offset %d: %w", r.dir.Path(reference.Name), offset, err)
}
