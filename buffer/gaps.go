package buffer

import "github.com/replayring/replayring/buffer/internal/rows"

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

// Separate puts gaps between stored rows: wherever a row continues one of its stream across a place in one of that
// stream's stretches. It looks at every row from the earliest stretch on.
func (tx *Tx) Separate(t *Table, stretches map[int64][]Stretch) {
	from := tx.NextID(t)
	for _, some := range stretches {
		for _, s := range some {
			from = min(from, s.From)
		}
	}
	t.links.Separate(rows.ID(from), func(stream int64, earlier, later rows.ID) bool {
		for _, s := range stretches[stream] {
			if int64(earlier) < s.To && int64(later) >= s.From {
				return true
			}
		}
		return false
	})
	t.state.Refresh()
}
