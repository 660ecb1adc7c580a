package ingest

import (
	"errors"
	"slices"
	"time"

	"github.com/segmentio/kafka-go"
)

// routineCodes are what a healthy cluster answers while a leader or a coordinator moves.
var routineCodes = []kafka.Error{
	kafka.NotLeaderForPartition, kafka.LeaderNotAvailable, kafka.FencedLeaderEpoch, kafka.UnknownLeaderEpoch,
	kafka.OffsetNotAvailable, kafka.ReplicaNotAvailable, kafka.NotCoordinatorForGroup, kafka.GroupLoadInProgress,
	kafka.GroupCoordinatorNotAvailable, kafka.RebalanceInProgress,
}

// isRoutine reports whether err is expected to pass by itself, and so deserves no warning unless it persists.
func isRoutine(err error) bool {
	var code kafka.Error
	return errors.As(err, &code) && slices.Contains(routineCodes, code)
}

// outage is a run of failures of one kind of request. The zero value is ready.
type outage struct{ since time.Time }

// serious takes each outcome in turn, including nil. It reports whether that deserves a warning: an error that is
// not routine, or any error once they have gone on for longer than grace.
func (o *outage) serious(err error, grace time.Duration) bool {
	if err == nil {
		o.since = time.Time{}
		return false
	}
	if o.since.IsZero() {
		o.since = time.Now()
	}
	return !isRoutine(err) || time.Since(o.since) >= grace
}
