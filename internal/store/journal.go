package store

import (
	"github.com/replayring/replayring/internal/effect"
)

// journal implements graph.Journal on the log.
type journal struct {
	log        *changeLog
	budget     *budget
	syncAlways bool
	tuning
	backlog chan struct{} // notified after each syncBytes of records, to have them synced early
}

func (j *journal) Record(set *effect.Set) (int64, error) {
	// Definitions are exempt from the budget, since deleting a table is one way to make a snapshot fit.
	if len(set.Definitions) == 0 {
		if err := j.budget.admit(j.end); err != nil {
			return 0, err
		}
	}
	from, to, err := j.log.append(set)
	if from/j.syncBytes != to/j.syncBytes {
		notify(j.backlog)
	}
	return to, err
}

func (j *journal) AwaitDurable(position int64) error {
	j.budget.await(position)
	// Once the disk is more than maxLag behind, replies wait for it. That bounds what power loss can cost.
	if j.syncAlways || j.log.lag() > j.maxLag {
		return j.log.syncTo(position)
	}
	return j.log.err()
}

func (j *journal) Sync() error {
	if err := j.log.err(); err != nil {
		return err
	}
	return j.log.syncTo(j.end())
}

// end returns the position after the last record.
func (j *journal) end() int64 {
	_, end := j.log.tail()
	return end
}
