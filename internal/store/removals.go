package store

import (
	"context"
	"os"
	"slices"

	"github.com/replayring/replayring/internal/effect"
)

// removals has the position in the log at which each name was last removed. The replay leaves out what was defined
// before then, so a deleted table takes no memory at start-up. The engine ignores the changes of what it lacks.
type removals map[[2]string]int64 // by kind and name

// inSnapshot stands for the position of a snapshot's records, which come before all of the log.
const inSnapshot = -1

// leaveOut drops the definitions that are removed after a position from its set, and reports whether there were any.
func (later removals) leaveOut(set *effect.Set, position int64) bool {
	before := len(set.Definitions)
	set.Definitions = slices.DeleteFunc(set.Definitions, func(d effect.Definition) bool {
		removed, found := later[[2]string{d.Kind, d.Name}]
		return found && position < removed && len(d.JSON) > 0
	})
	return len(set.Definitions) < before
}

// findRemovals reads ahead through the log, up to its first flaw, which the replay will report.
//
// It must find no removal that the replay does not reach. Before the synced position it may skip records unchecked,
// because a flaw there stops the start-up. After it, a flaw is a torn tail, so every record is checked.
func (r *restorer) findRemovals(ctx context.Context) {
	position := r.snapshot.start
	for number := r.snapshot.segment; number <= r.newest; number++ {
		name := segmentName(number)
		err := withFile(r.dir, name, os.O_RDONLY, func(f file) error {
			if err := r.checkSegment(f, number); err != nil {
				return err
			}
			for r.reader.open(f, r.sizes[name]); r.reader.left > 0 && ctx.Err() == nil; {
				definitions, length, err := r.reader.nextDefinitions(position, position < r.synced())
				if err != nil {
					return err
				}
				if err := r.checkStaged(ctx, takeReference(&effect.Set{Definitions: definitions}), position); err != nil {
					return err
				}
				for _, d := range definitions {
					if len(d.JSON) == 0 {
						r.removals[[2]string{d.Kind, d.Name}] = position
					}
				}
				position += length
			}
			return ctx.Err()
		})
		if err != nil {
			return
		}
	}
}
