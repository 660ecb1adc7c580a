package ingest

import (
	"errors"
	"fmt"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// attempt is what one attempt at a run has decided. Decisions are made within the run, under its locks,
// because they depend on the streams that a graph works out and on the ids that the rows get.
type attempt struct {
	*source
	feeding graph.Feeding
	current *entry
	// The serial numbers of the current record and of the first. A record gets one if it appends to a table with episodes.
	serial, firstSerial int64

	touched      []*partition
	rewound      []int32 // partitions whose streams are to be forgotten
	doubts       doubts
	rejected     map[int64][]*entry // by keyHash, the earliest from each partition
	counts       counters
	rejectedLast int64 // how many records were rejected after the last that was accepted
	warning      error
}

// admit moves the current entry's partition past it, and reports whether its rows are to be applied.
func (a *attempt) admit() (runs bool, _ error) {
	e := a.current
	p := e.partition
	if !p.touched {
		p.touched, p.pending, a.touched = true, p.progress, append(a.touched, p)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pass(e)
	switch {
	case e.Jump != nil:
		a.admitJump()
		return false, nil
	case e.Hidden:
		return false, nil
	case e.rejection != nil:
		if p.pending.accepted { // until then, it may be read again with other settings
			a.takeSeq()
			a.doubtWriter(e.writer, e.belongs)
			p.noteRejection(e)
		}
		a.noteRejectedKey()
		a.countRejected(1)
		return false, nil
	}
	switch a.takeSeq(); e.order {
	case duplicate:
		a.counts.Duplicates++
		return false, nil
	case tooOld:
		return false, fault.Invalid.Errorf("seq %d is older than what the partition remembers of its writer, and may be a duplicate", e.seq)
	default:
	}
	if a.target.episodes {
		a.noteTimestamp(e.turn, a.feeding.Now)
		a.boundUnread()
	}
	a.serial = 0
	a.counts.Records, a.rejectedLast, p.pending.accepted = a.counts.Records+1, 0, true
	return true, nil
}

func (a *attempt) admitJump() {
	e := a.current
	p, j := e.partition, e.Jump
	if j.Gap {
		p.pending.gaps.All = p.pending.gaps.add()
	}
	if j.Gap && j.Compacted == 0 { // compaction spares records with no key
		a.noteUnread()
	}
	if e.move != nil {
		e.move(a)
	}
	a.countRejected(j.Unreadable)
	switch a.counts.Lost += j.Lost; {
	case j.Lost > 0 && e.move == nil:
		a.warning = p.wrap(fmt.Errorf("%d records before offset %d were deleted before they were read", j.Lost, e.Offset+1))
	case j.Truncated > 0:
		a.warning = p.wrap(fmt.Errorf("an unclean election removed %d records from offset %d on, whose rows stay; reading goes on from there", j.Truncated, e.Offset+1))
	case j.Compacted > 0 && a.target.episodes:
		a.warn(func() error { return errors.New("compaction has removed records, so its streams have gaps there") })
	}
}

func (a *attempt) countRejected(records int64) {
	a.counts.Rejected, a.rejectedLast = a.counts.Rejected+records, a.rejectedLast+records
}

// takeSeq sets the current entry's order, belongs and writerGap.
func (a *attempt) takeSeq() {
	e := a.current
	if e.seq < 0 {
		return
	}
	p := e.partition
	if e.order, e.belongs = p.writers.take(e.writer, e.seq, e.Offset, a.feeding.Now); e.order == disordered || e.order == tooOld {
		p.writers.noteGap(e.writer, p.pending.gaps.add())
	}
	e.writerGap = p.writers.all.values[e.writer].gap
	p.writers.trim(a.doubtWriter)
}

// warn has a problem with the current entry reported if the attempt is committed. Only the first is worked out.
func (a *attempt) warn(problem func() error) {
	if a.warning == nil {
		a.warning = a.current.partition.wrap(problem())
	}
}

// finish ends the attempt's changes to the tables, and returns its marks.
func (a *attempt) finish(graph.Feeding) (marks []effect.Mark) {
	a.siblings.Lock()
	defer a.siblings.Unlock()
	a.scatterRejected()
	a.separate()
	a.forgetRewound()
	a.trimStreams()
	for _, p := range a.touched {
		p.settle()
		if p.pending.accepted || p.pending.stored != p.stored || p.pending.restarts != p.restarts || p.pending.rewinds != p.rewinds {
			marks = append(marks, p.bookmark())
		}
		for _, l := range p.ledgers() {
			marks = l.appendMarks(marks)
		}
	}
	for _, l := range a.ledgers() {
		marks = l.appendMarks(marks)
	}
	return marks
}

func (a *attempt) commit() {
	for _, l := range a.ledgers() {
		l.commit()
	}
	a.formerUses = a.formerUses[:0]
	if len(a.keyHomes) > 2*a.options.bounds.streams {
		a.findHomes()
	}
	if a.warning != nil {
		a.report(a.warning)
	}
	a.mu.Lock() // so that a status has the counts that go with its offsets
	defer a.mu.Unlock()
	if a.source.counts.add(a.counts); a.counts.Records > 0 {
		a.source.rejectedLast = 0
	}
	a.source.rejectedLast += a.rejectedLast
	for _, p := range a.touched {
		p.mu.Lock()
		for _, l := range p.ledgers() {
			l.commit()
		}
		p.progress, p.touched = p.pending, false
		p.mu.Unlock()
	}
}

func (a *attempt) undo() {
	a.siblings.Lock()
	for _, old := range a.formerUses {
		old.stream.streamUse = old.use
	}
	a.formerUses = a.formerUses[:0]
	for _, l := range a.ledgers() {
		l.undo()
	}
	a.siblings.Unlock()
	for _, p := range a.touched {
		p.mu.Lock()
		for _, l := range p.ledgers() {
			l.undo()
		}
		p.touched = false
		p.mu.Unlock()
	}
	*a = attempt{source: a.source}
}
