package ingest

import (
	"slices"

	"github.com/replayring/replayring/graph"
)

// doubts are the joins between stored rows that an attempt's records have shown may be wrong. They are gathered,
// since separating rows takes a pass over the table from the earliest on.
type doubts struct {
	byStream map[int64][]graph.Interval
	byWriter map[writerOnPartition][]graph.Interval
}

// writerOnPartition names the streams whose latest record came from a writer through one partition.
type writerOnPartition struct {
	partition int32
	writer    writerID
}

// add puts a stream's joins in doubt within an interval, unless that has no end.
func (d *doubts) add(stream int64, in graph.Interval) { addInterval(&d.byStream, stream, in) }

// doubtWriter does the same for the streams that a writer feeds through the current entry's partition.
// It is for records whose own streams are not known.
func (a *attempt) doubtWriter(id writerID, in graph.Interval) {
	addInterval(&a.doubts.byWriter, writerOnPartition{a.current.partition.id, id}, in)
}

func addInterval[K comparable](lists *map[K][]graph.Interval, key K, in graph.Interval) {
	if in.To == nil {
		return
	}
	if *lists == nil {
		*lists = map[K][]graph.Interval{}
	}
	list := (*lists)[key]
	if n := len(list); n == 0 || !slices.Equal(list[n-1].From, in.From) || !slices.Equal(list[n-1].To, in.To) {
		(*lists)[key] = append(list, in)
	}
}

// separate puts gaps wherever a join is in doubt.
func (a *attempt) separate() {
	var all []graph.Doubt
	for id, intervals := range a.doubts.byStream {
		all = append(all, graph.Doubt{Streams: []int64{id}, Intervals: intervals})
	}
	for writer, streams := range a.streamsOfDoubtedWriters() {
		all = append(all, graph.Doubt{Streams: streams, Intervals: a.doubts.byWriter[writer]})
	}
	a.feeding.Separate(all)
}

// streamsOfDoubtedWriters counts a stream that the attempt has given another writer or partition as of both.
func (a *attempt) streamsOfDoubtedWriters() map[writerOnPartition][]int64 {
	if len(a.doubts.byWriter) == 0 {
		return nil
	}
	streams := map[writerOnPartition][]int64{}
	for id, s := range a.streams.values {
		for _, s := range slices.Compact([]*stream{s, a.streams.committed(id)}) {
			if s == nil {
				continue
			}
			if writer := (writerOnPartition{s.partition, s.writer}); a.doubts.byWriter[writer] != nil {
				streams[writer] = append(streams[writer], id)
			}
		}
	}
	return streams
}
