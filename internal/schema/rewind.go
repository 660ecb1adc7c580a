package schema

import (
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/replayring/replayring/internal/fault"
)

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

// ParseSourceRewind reads the JSON of a rewind. The result's partitions are sorted and distinct, and its time is not before 1970.
func ParseSourceRewind(text []byte) (to SourceRewind, err error) {
	var given struct {
		Offset     *jsontext.Value `json:"offset"`
		Time       *string         `json:"time"`
		Partitions []int           `json:"partitions"`
	}
	if len(text) > 0 {
		if err := Decode(text, &given); err != nil {
			return to, err
		}
	}
	switch {
	case (given.Offset == nil) == (given.Time == nil):
		err = fault.Invalid.Errorf(`a rewind needs exactly one of "offset" and "time", as in {"offset": "earliest"}`)
	case given.Offset != nil:
		to.Offset, err = parseOffset(string(*given.Offset))
	default:
		to.Time, err = parseRecordTime(*given.Time)
	}
	if err == nil && given.Partitions != nil {
		to.Partitions, err = partitionSet(given.Partitions)
	}
	return to, err
}

func parseOffset(text string) (*int64, error) {
	switch text {
	case `"earliest"`:
		return new(Earliest), nil
	case `"latest"`:
		return new(Latest), nil
	}
	offset, err := strconv.ParseInt(text, 10, 64)
	if err != nil || offset < 0 {
		return nil, fault.Invalid.Errorf(`"offset" is %.40s, want an integer of 0 or more, "earliest" or "latest"`, text)
	}
	return &offset, nil
}

func parseRecordTime(text string) (*time.Time, error) {
	at, err := time.Parse(time.RFC3339, text)
	if err != nil {
		return nil, fault.Invalid.Errorf(`"time" is %.40q, want RFC 3339 with a zone, such as 2026-01-31T09:00:00Z`, text)
	}
	if at.UnixMilli() < 0 { // Kafka takes negative timestamps for the ends of the log
		return nil, fault.Invalid.Errorf(`"time" is %.40q, want one from 1970 on; the offset "earliest" reads everything`, text)
	}
	return &at, nil
}

func partitionSet(list []int) (set []int32, err error) {
	if len(list) == 0 {
		return nil, fault.Invalid.Errorf(`"partitions" is empty; leave it out to rewind all that this server reads`)
	}
	for _, partition := range list {
		if partition < 0 || partition > math.MaxInt32 {
			return nil, fault.Invalid.Errorf(`"partitions" holds %d, want numbers from 0 to %d`, partition, math.MaxInt32)
		}
		set = append(set, int32(partition))
	}
	slices.Sort(set)
	return slices.Compact(set), nil
}
