package offline

import (
	"math/rand/v2"
	"slices"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/tensor"
)

// streams decides which of a file's rows continue each other in a table with episodes.
//
// The file's own gaps are kept. Each stream also ends with one, since whatever is later appended under its number does
// not follow from the file. The check of the file finds those rows, and the appends then mark them.
type streams struct {
	single     bool     // the file has no _stream, and its rows form one
	keepStarts bool     // the file's _position counts as the table does
	ends       []string // end flags that the table does not get. Each becomes a gap, so that episodes stay apart

	gaps   []bool // by row
	last   map[int64]lastRow
	counts map[int64]int64 // each stream's rows so far, if the file does not number them
}

type lastRow struct {
	row int
	id  int64
}

// newMask returns a number that renumbers streams, and keeps them distinct, when it is xored into them.
func newMask() int64 { return 1 + rand.Int64N(1<<62-1) }

// survey must get every chunk in order, and then be followed by end.
func (s *streams) survey(chunk []tensor.Tensor) {
	first, ids, given := len(s.gaps), valuesOf[int64](chunk, "_id"), valuesOf[bool](chunk, "_gap")
	for i, stream := range valuesOf[int64](chunk, "_stream") {
		now := lastRow{row: len(s.gaps)}
		if s.gaps = append(s.gaps, given != nil && given[i]); ids != nil {
			now.id = ids[i]
			// Ids rise along a stream, and by one if there is no other. Otherwise rows were reordered or taken out.
			if last, seen := s.last[stream]; seen && (now.id <= last.id || s.single && now.id != last.id+1) {
				s.gaps[last.row] = true
			}
		}
		s.last[stream] = now
	}
	for _, name := range s.ends {
		for i, ended := range valuesOf[bool](chunk, name) {
			s.gaps[first+i] = s.gaps[first+i] || ended
		}
	}
}

func (s *streams) end() {
	for _, last := range s.last {
		s.gaps[last.row] = true
	}
	s.last = nil
}

// mark returns a chunk as it is to be appended. Its first row has the given number.
func (s *streams) mark(chunk []tensor.Tensor, first int) []tensor.Tensor {
	rows := chunk[0].Shape[0]
	if valuesOf[int64](chunk, "_step") == nil {
		chunk = append(chunk, client.Tensor("_step", s.number(chunk), rows))
	}
	chunk = slices.DeleteFunc(chunk, func(t tensor.Tensor) bool {
		return t.Name == "_id" || t.Name == "_gap" || t.Name == "_position" && !s.keepStarts || slices.Contains(s.ends, t.Name)
	})
	return append(chunk, client.Tensor("_gap", s.gaps[first:first+rows], rows))
}

// number returns a _step for each row of a chunk that has none. A stream whose import was cut short has no gap at its end,
// and only its numbers keep another writer's rows from continuing it.
func (s *streams) number(chunk []tensor.Tensor) (steps []int64) {
	// Positions count up by one within a segment, so they also show the rows that someone has taken out of the file.
	if positions := valuesOf[int64](chunk, "_position"); positions != nil {
		return positions
	}
	for _, stream := range valuesOf[int64](chunk, "_stream") {
		steps = append(steps, s.counts[stream])
		s.counts[stream]++
	}
	return steps
}
