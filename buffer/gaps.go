package buffer

import (
	"cmp"
	"slices"
	"sort"

	"github.com/replayring/replayring/buffer/internal/rows"
)

// This file has the gaps that the server itself puts in the streams of a table with episodes.

// HasEpisodes reports whether the table keeps its rows in streams, so that gaps matter.
func (t *Table) HasEpisodes() bool { return t.definition.Episodes != nil }

// Cut puts a gap in some streams, or in all: their next rows will not continue the stored ones.
// The streams must stay as they are until Commit.
func (tx *Tx) Cut(t *Table, streams []int64, all bool) {
	t.links.Cut(streams, all)
	tx.followCut(t, streams, all)
}

// CutRestored puts a gap in each stream that has had no row since start-up.
func (tx *Tx) CutRestored(t *Table) {
	t.links.CutBelow(rows.ID(t.timelines.restored), t.links.OpenStreams())
}

// NextID returns the id that the table's next row will get.
func (tx *Tx) NextID(t *Table) int64 {
	_, next := t.index.Bounds()
	return int64(next)
}

// Stretch is the places from just before the row with the id From to just before the one with the id To.
type Stretch struct{ From, To int64 }

// Stretches may be searched once they are merged.
type Stretches []Stretch

// Merged returns the same places as stretches that are in order and do not overlap. It reuses their memory.
func (all Stretches) Merged() Stretches {
	slices.SortFunc(all, func(a, b Stretch) int { return cmp.Compare(a.From, b.From) })
	merged := all[:0]
	for _, s := range all {
		if n := len(merged); n > 0 && s.From <= merged[n-1].To {
			merged[n-1].To = max(merged[n-1].To, s.To)
		} else {
			merged = append(merged, s)
		}
	}
	return merged
}

// lieBetween reports whether any of the places is between two rows.
func (all Stretches) lieBetween(earlier, later rows.ID) bool {
	i := sort.Search(len(all), func(i int) bool { return all[i].To > int64(earlier) })
	return i < len(all) && all[i].From <= int64(later)
}

// Separate puts gaps between stored rows: wherever a row continues one of its stream across a place in that stream's
// merged stretches, none of which may be empty. It looks at every row from the earliest stretch on.
func (tx *Tx) Separate(t *Table, byStream map[int64][]Stretches) {
	from := tx.NextID(t)
	for _, lists := range byStream {
		for _, list := range lists {
			from = min(from, list[0].From)
		}
	}
	t.links.Separate(rows.ID(from), func(stream int64, earlier, later rows.ID) bool {
		return slices.ContainsFunc(byStream[stream], func(list Stretches) bool { return list.lieBetween(earlier, later) })
	})
	t.state.Refresh()
}
