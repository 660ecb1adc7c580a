package ingest

import (
	"slices"

	"github.com/replayring/replayring/graph"
)

const (
	milestoneMillis = 1000 // the least time between milestones
	maxMilestones   = 64
)

// history tells roughly where in the tables the records of some time lie. The older its milestones, the further apart.
type history []milestone

// milestone says that every record that was fed before a point has an earlier timestamp.
type milestone struct {
	timestamp int64
	at        graph.Point
}

func (s *source) history() history { return s.histories.values[struct{}{}] }

// noteTimestamp comes before a record's rows are appended.
func (s *source) noteTimestamp(timestamp int64, now func() graph.Point) {
	h := s.history()
	if len(h) > 0 && timestamp < h.latest() {
		return
	}
	if len(h) == maxMilestones {
		var thinned history
		for i := 0; i < maxMilestones/2; i += 2 {
			thinned = append(thinned, h[i])
		}
		h = slices.Concat(thinned, h[maxMilestones/2:])
	}
	s.histories.put(struct{}{}, append(h, milestone{timestamp, now()}))
}

// latest returns a time that is later than that of every record so far. There must have been one.
func (h history) latest() int64 { return h[len(h)-1].timestamp + milestoneMillis }

// before returns a point that is before all the records from some time on.
func (h history) before(timestamp int64) (at graph.Point) {
	for _, m := range h {
		if m.timestamp <= timestamp {
			at = m.at
		}
	}
	return at
}
