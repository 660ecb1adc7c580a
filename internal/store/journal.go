package store

import (
	"github.com/replayring/replayring/internal/effect"
)

// Record implements graph.Journal.
func (s *Store) Record(set *effect.Set) (int64, error) {
	// Definitions are exempt from the budget, since deleting a table is one way to make a snapshot fit.
	if len(set.Definitions) == 0 {
		if err := s.budget.admit(s.end); err != nil {
			return 0, err
		}
	}
	from, to, err := s.log.append(set, nil)
	if from/s.tuning.syncBytes != to/s.tuning.syncBytes {
		notify(s.backlog)
	}
	return to, err
}

// AwaitDurable implements graph.Journal.
func (s *Store) AwaitDurable(position int64) error {
	s.budget.await(position)
	// Once the disk is more than maxLag behind, replies wait for it. That bounds what power loss can cost.
	if s.syncAlways || s.log.lag() > s.tuning.maxLag {
		return s.log.syncTo(position)
	}
	return s.log.err()
}

// Sync implements graph.Journal.
func (s *Store) Sync() error {
	if err := s.log.err(); err != nil {
		return err
	}
	return s.log.syncTo(s.end())
}

// end returns the position after the last record.
func (s *Store) end() int64 {
	_, end := s.log.tail()
	return end
}
