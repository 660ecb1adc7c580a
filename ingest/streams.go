package ingest

import (
	"maps"
	"slices"

	"github.com/replayring/replayring/graph"
)

// maxStreams bounds the streams, and the pairs of key and stream, that one partition remembers.
const maxStreams = 1 << 14

// streamMap decides which streams get a gap when a partition's records are rejected or missed.
//
// A table with episodes links each row to the previous one of its stream. If a row between them is missing, the table
// must be told, or an n-step return or a window would span the hole. A record that cannot be read does not say which
// streams it held, so the map remembers those that each key has fed. Where that memory is incomplete, the gap goes
// to all the table's streams: a needless gap costs a few transitions, but a missed one gives wrong data.
//
// Within one fetch the map only grows, because records are added before the engine has accepted the earlier ones.
type streamMap struct {
	target *target
	seen   map[int64]bool     // the streams that the partition has fed
	byKey  map[int64][]int64  // for each key's hash, the streams that its rows named in _stream
	pairs  map[keyStream]bool // byKey as a set

	named      bool // some row has had a _stream, in this process or an earlier one
	incomplete bool // the partition fed streams that the map lacks: before a restart, or before it overflowed
}

type keyStream struct{ keyHash, stream int64 }

func (m *streamMap) reset() {
	m.seen, m.byKey, m.pairs = map[int64]bool{}, map[int64][]int64{}, map[keyStream]bool{}
}

// add remembers that a record feeds the given streams or, if there are none, the stream of its key.
//
// It returns those that are new to the partition. They need a gap, since any earlier rows of theirs came by another
// way and may not lead up to these. An incomplete map cannot tell which are new, and returns none.
func (m *streamMap) add(meta recordMeta, streams []int64) (added []int64) {
	for _, stream := range streams {
		if pair := (keyStream{meta.keyHash, stream}); !m.pairs[pair] {
			m.pairs[pair], m.byKey[meta.keyHash], m.named = true, append(m.byKey[meta.keyHash], stream), true
		}
	}
	if len(streams) == 0 && meta.keyed {
		streams = []int64{meta.keyHash}
	}
	for _, stream := range streams {
		if !m.seen[stream] && !m.incomplete {
			added = append(added, stream)
		}
		m.seen[stream] = true
	}
	return added
}

// undoAdd is for a record that was not committed. Its streams count as new again when it is read again.
func (m *streamMap) undoAdd(added []int64) {
	for _, stream := range added {
		delete(m.seen, stream)
	}
}

// keyGap returns what to feed in place of a rejected record: a gap in each stream that its key may feed.
func (m *streamMap) keyGap(meta recordMeta) graph.Record {
	streams := m.byKey[meta.keyHash]
	if meta.keyed {
		streams = append(slices.Clip(streams), meta.keyHash)
	}
	// If no row has ever had a _stream, a key feeds only its own, whatever the map has forgotten.
	return m.gap(streams, m.incomplete && m.named)
}

// partitionGap returns what to feed in place of records whose keys are not known: a gap in all the partition's streams.
func (m *streamMap) partitionGap() graph.Record {
	return m.gap(slices.Collect(maps.Keys(m.seen)), m.incomplete)
}

func (m *streamMap) gap(streams []int64, incomplete bool) graph.Record {
	if m.target.episodes && !m.target.opaque && !incomplete {
		return graph.Record{Skip: true, Gaps: streams}
	}
	return graph.Record{Skip: true, GapAll: m.target.episodes}
}

// endFetch enforces the bound. Once a gap in all streams has been committed, the forgotten ones need no other,
// so the map counts as complete again.
func (m *streamMap) endFetch(committedGapAll bool) {
	m.incomplete = m.incomplete && !committedGapAll
	if len(m.seen) > maxStreams || len(m.pairs) > maxStreams {
		m.reset()
		m.incomplete = true
	}
}
