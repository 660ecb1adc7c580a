package graph

import (
	"hash/crc32"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/tensor"
)

// Feeding is what a source can do within a run of Feed. Its gaps go to every table with episodes that the
// program appends to.
type Feeding struct{ r *run }

// Record is what a source has read of one record.
type Record struct {
	Inputs []tensor.Tensor
	// Stream, unless nil, stands in for a missing _stream.
	Stream *int64
	// Version and Epoch, unless empty, are the text of those parameters. They count only where the program appends to a table with groups.
	Version, Epoch []byte
}

// Run runs the program on a record. If it fails, the caller must return its error.
//
// appending, unless nil, is called before each append to a table with episodes, with the rows' _stream and their _step,
// if they have one. It may put gaps before those rows.
func (f Feeding) Run(record Record, appending func(streams, steps []int64)) error {
	r := f.r
	r.stream, r.tx.BeforeAppend = record.Stream, appending
	if err := r.bind(record.Inputs); err != nil {
		return err
	}
	if !r.program.writes.Groups {
		return r.runSteps(r.program.steps)
	}
	if err := r.acceptRecordEpoch(string(record.Epoch)); err != nil {
		return err
	}
	if r.program.isAppend {
		return r.appendGrouped(string(record.Version))
	}
	return r.runSteps(r.program.steps)
}

// Cut puts a gap before the next rows of some streams, which must then stay as they are.
func (f Feeding) Cut(streams []int64) {
	for _, t := range f.r.program.appendsTo {
		f.r.tx.Cut(t, streams, false)
	}
}

// CutAll is Cut for every stream.
func (f Feeding) CutAll() {
	for _, t := range f.r.program.appendsTo {
		f.r.tx.Cut(t, nil, true)
	}
}

// Point is a moment in the history of some tables. It lies before the first row of any table that it does not name.
type Point []NextID

// NextID is the id that a table's next row was to get.
type NextID struct {
	Table uint32 // the CRC-32 of its epoch
	ID    int64
}

func tableTag(t *buffer.Table) uint32 { return crc32.ChecksumIEEE([]byte(t.Epoch())) }

func (p Point) in(table uint32) int64 {
	for _, next := range p {
		if next.Table == table {
			return next.ID
		}
	}
	return 0
}

// Now returns the point between the rows that have been appended and the next. It is nil if no table has episodes.
func (f Feeding) Now() (now Point) {
	for _, t := range f.r.program.appendsTo {
		now = append(now, NextID{tableTag(t), f.r.tx.NextID(t)})
	}
	return now
}

// Interval is the history from one point to another, with both ends.
type Interval struct{ From, To Point }

// Doubt says that rows of some streams may belong anywhere in some intervals, of which there must be one or more.
type Doubt struct {
	Streams   []int64
	Intervals []Interval
}

// Separate puts a gap between stored rows wherever one continues another across a point that is in doubt.
func (f Feeding) Separate(doubts []Doubt) {
	if len(doubts) == 0 {
		return
	}
	for _, t := range f.r.program.appendsTo {
		tag, byStream := tableTag(t), map[int64][]buffer.Stretches{}
		for _, d := range doubts {
			stretches := make(buffer.Stretches, len(d.Intervals))
			for i, in := range d.Intervals {
				stretches[i] = buffer.Stretch{From: in.From.in(tag), To: in.To.in(tag)}
			}
			stretches = stretches.Merged()
			for _, stream := range d.Streams {
				byStream[stream] = append(byStream[stream], stretches)
			}
		}
		f.r.tx.Separate(t, byStream)
	}
}
