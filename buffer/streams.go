package buffer

import (
	"maps"
	"math/bits"
	"slices"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// streams links each row to the next of its run: the rows of one stream up to a gap or, unless windows
// cross them, an episode's end. Links lead to newer rows, so those of a stored row are always good.
type streams struct {
	rows []streamRow // by slot
	next []int32     // by slot; -1 at a run's newest row
	// open has the streams whose next row will continue a stored one, so the capacity bounds its size.
	open map[int64]openRun

	sequence *schema.Sequence
	skips    bool // whether rows keep their skip links

	oldRows undoLog[streamRow]
	oldNext undoLog[int32]
	oldOpen []oldRun
}

type streamRow struct {
	stream int64
	step   int64 // its place in its run
	// With s the lowest set bit of step+1, skip is the slot s steps ahead (-1 until that row comes), and
	// back is the distance in ids to the row s steps behind (0 if it is gone). They cross a run in
	// logarithmic time.
	skip, back int32
	marks      marks
}

type marks uint8

// The first three are stored on disk, and keep their values.
const (
	terminated marks = 1 << iota
	endsEpisode
	beforeGap
	startsWindow

	storedMarks = terminated | endsEpisode | beforeGap
)

type openRun struct {
	last    int32
	waiting int32 // the oldest row whose window is not yet complete, or -1
}

type oldRun struct {
	stream int64
	run    openRun
	open   bool
}

func planStreams(p *plan, t *Table) *streams {
	s := &streams{open: map[int64]openRun{}, sequence: t.definition.Sequence}
	s.skips = t.definition.Episodes != nil && s.sequence == nil
	planSlice(p, t.Home.Host, t.capacity, &s.rows)
	planSlice(p, t.Home.Host, t.capacity, &s.next)
	return s
}

// advanceStreams takes in a batch row by row, which gives what appending each alone would.
func (tx *Tx) advanceStreams(t *Table, in Batch, slots []int32) error {
	ids, err := tx.streamsOf(in, len(slots))
	if err != nil {
		return err
	}
	flags, err := tx.downloadFlags(t, in)
	if err != nil {
		return err
	}
	var sharer *sharer
	if t.frames != nil {
		if sharer, err = tx.newSharer(t, in, ids); err != nil {
			return err
		}
	}
	ends, err := tx.endsOf(flags, len(slots))
	if err != nil {
		return err
	}
	credited := 0
	for i, slot := range slots {
		if t.ready() >= t.minSize {
			credited++
		}
		if t.size() == t.capacity {
			t.evict(slot)
		}
		if sharer != nil {
			sharer.place(i, slot)
		}
		t.link(t.next, slot, streamRow{stream: ids[i], marks: ends[i]})
		t.next++
	}
	t.credit(credited)
	if sharer != nil {
		return sharer.store(tx)
	}
	return nil
}

func (tx *Tx) streamsOf(in Batch, n int) ([]int64, error) {
	if present(in[colStream]) {
		return device.Read[int64](tx.Work, in[colStream].Span)
	}
	zeros, err := device.Scratch[int64](tx.Work, n)
	clear(zeros)
	return zeros, err
}

// endFlags are a batch's terminated and truncated fields. Either may be absent.
type endFlags [2]device.Array

// downloadFlags does not wait, so that one wait can serve both flags and the frames' matches.
func (tx *Tx) downloadFlags(t *Table, in Batch) (flags endFlags, err error) {
	for _, f := range t.fields {
		if f.role&isEndFlag == 0 {
			continue
		}
		flag := &flags[1]
		if f.role&isTerminated != 0 {
			flag = &flags[0]
		}
		data, err := tx.Work.Download(in[f.column].Span)
		if err != nil {
			return flags, err
		}
		*flag = in[f.column]
		flag.Span = device.HostSpan(data)
	}
	return flags, nil
}

func (tx *Tx) endsOf(flags endFlags, n int) ([]marks, error) {
	if err := tx.Work.AwaitDownloads(); err != nil {
		return nil, err
	}
	ends, err := device.Scratch[marks](tx.Work, n)
	if err != nil {
		return nil, err
	}
	clear(ends)
	for which, mark := range [...]marks{endsEpisode | terminated, endsEpisode} {
		if !present(flags[which]) {
			continue
		}
		values, err := device.ReadAs[bool](tx.Work, flags[which], tensor.Bool)
		if err != nil {
			return nil, err
		}
		for i, set := range values {
			if set {
				ends[i] |= mark
			}
		}
	}
	return ends, nil
}

// link adds the newest row to its stream. The row's step counts only if it starts a run.
func (t *Table) link(id rowID, slot int32, row streamRow) {
	s := t.streams
	run, continues := s.open[row.stream]
	s.oldOpen = append(s.oldOpen, oldRun{row.stream, run, continues})
	row.skip, row.back = -1, 0
	s.oldNext.set(&s.next[slot], -1)
	if continues {
		row.step = s.rows[run.last].step + 1
		s.oldNext.set(&s.next[run.last], slot)
		if s.skips {
			row.back = t.linkSkips(id, slot, row.step, run.last)
		}
	} else {
		run.waiting = -1
	}
	s.oldRows.set(&s.rows[slot], row)
	run.last = slot
	if s.sequence != nil {
		t.completeWindows(&run)
	}
	if row.marks&beforeGap != 0 || row.marks&endsEpisode != 0 && (s.sequence == nil || s.sequence.Ends != schema.Cross) {
		delete(s.open, row.stream)
	} else {
		s.open[row.stream] = run
	}
}

// linkSkips points at a new row the skips that end there, and returns its own back link.
func (t *Table) linkSkips(id rowID, slot int32, step int64, previous int32) int32 {
	s, at := t.streams, t.cursor()
	behind := at.id(previous)
	for range bits.TrailingZeros64(uint64(step + 1)) {
		place := &s.rows[at.slot(behind)]
		row := *place
		row.skip = slot
		s.oldRows.set(place, row)
		if behind -= rowID(row.back); row.back == 0 || behind < t.oldest {
			return 0
		}
	}
	return int32(id - behind)
}

// walk returns the slot that lies some steps ahead in a run, or the run's newest if that is nearer.
func (s *streams) walk(slot int32, steps int64) int32 {
	for steps > 0 && s.next[slot] >= 0 {
		row := &s.rows[slot]
		if leap := (row.step + 1) & -(row.step + 1); row.skip >= 0 && leap <= steps {
			slot, steps = row.skip, steps-leap
		} else {
			slot, steps = s.next[slot], steps-1
		}
	}
	return slot
}

// completeWindows marks the windows that a run's newest row completes.
func (t *Table) completeWindows(run *openRun) {
	s := t.streams
	if run.waiting < 0 {
		run.waiting = run.last
	}
	newest := s.rows[run.last]
	padded := s.sequence.Ends == schema.Pad && newest.marks&endsEpisode != 0
	for ; run.waiting >= 0; run.waiting = s.next[run.waiting] {
		row := s.rows[run.waiting]
		if !padded && newest.step-row.step < int64(s.sequence.Length-1) {
			return
		}
		if row.step%int64(*s.sequence.Stride) == 0 {
			row.marks |= startsWindow
			s.oldRows.set(&s.rows[run.waiting], row)
			t.windows++
			t.touch(run.waiting)
		}
	}
}

// evict drops the oldest row, which is in slot.
func (t *Table) evict(slot int32) {
	s, row := t.streams, &t.streams.rows[slot]
	t.oldest++
	t.touch(slot)
	if row.marks&startsWindow != 0 {
		t.windows--
	}
	if s.sequence == nil && s.next[slot] >= 0 {
		return
	}
	run, open := s.open[row.stream]
	if !open || run.last != slot && run.waiting != slot {
		return
	}
	s.oldOpen = append(s.oldOpen, oldRun{row.stream, run, true})
	if run.last == slot {
		delete(s.open, row.stream)
	} else {
		s.open[row.stream] = openRun{last: run.last, waiting: s.next[slot]}
	}
}

// Cut notes a gap in some of a table's streams, or in all: their next rows will not continue the stored ones.
func (tx *Tx) Cut(t *Table, ids []int64, all bool) error {
	s := t.streams
	if t.definition.Episodes == nil {
		return nil
	}
	if all {
		ids = slices.Collect(maps.Keys(s.open))
	}
	var slots []int32
	for _, stream := range ids {
		if run, open := s.open[stream]; open {
			t.edit()
			row := s.rows[run.last]
			row.marks |= beforeGap
			s.oldRows.set(&s.rows[run.last], row)
			s.oldOpen = append(s.oldOpen, oldRun{stream, run, true})
			delete(s.open, stream)
			slots = append(slots, run.last)
		}
	}
	return tx.logNotes(t, slots, marksNote)
}

func (s *streams) commit() {
	if s != nil {
		s.oldRows.forget()
		s.oldNext.forget()
		s.oldOpen = emptied(s.oldOpen)
	}
}

func (s *streams) undo() {
	if s == nil {
		return
	}
	s.oldRows.undo()
	s.oldNext.undo()
	for _, old := range slices.Backward(s.oldOpen) {
		if old.open {
			s.open[old.stream] = old.run
		} else {
			delete(s.open, old.stream)
		}
	}
	s.oldOpen = emptied(s.oldOpen)
}
