package schema

import "time"

// SourceRewind says where a Kafka source is to go on reading. Exactly one of Offset and Time is set.
type SourceRewind struct {
	// Offset is one within each partition's log, or Earliest or Latest.
	Offset *int64
	// Time stands for each partition's first record that is not older, or else for its end.
	Time *time.Time
	// Partitions is nil for all that the server reads.
	Partitions []int32
}

// The two ends of a partition's log, as Kafka numbers them.
const (
	Earliest int64 = -2
	Latest   int64 = -1
)
