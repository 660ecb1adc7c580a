package ingest

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
)

// entry is a message with what was decided about it. The graph.Record at the same index is what the engine gets.
type entry struct {
	*message
	recordMeta
	duplicate  bool
	rejection  error
	newStreams []int64 // from streamMap.add
}

// advancesSeq reports whether the entry raises its writer's seq. A rejected record does so too.
func (e *entry) advancesSeq() bool { return e.seq >= 0 && !e.duplicate }

// rejectionCodes are the engine's errors that blame the record. After any other, the record is tried again.
var rejectionCodes = []fault.Code{fault.Invalid, fault.Malformed, fault.TooLarge, fault.Aborted}

// ingest commits the messages in order, in as few runs as the engine allows. It stops early only if ctx ends.
// The messages that are left then have changed nothing, and are fetched again by the partition's next reader.
func (p *partition) ingest(ctx context.Context, messages []message) {
	if ctx.Err() != nil {
		return
	}
	entries, records := p.prepare(messages)
	p.reject(ctx, entries, records)
	gapAll := false
	for len(entries) > 0 && ctx.Err() == nil {
		n := p.feed(ctx, entries, records)
		gapAll = gapAll || slices.ContainsFunc(records[:n], func(r graph.Record) bool { return r.GapAll })
		entries, records = entries[n:], records[n:]
	}
	for i := range entries {
		p.streams.undoAdd(entries[i].newStreams)
	}
	p.streams.endFetch(gapAll)
	clear(p.entries)
	clear(p.records)
}

// prepare finds the duplicates, decodes the other records and works out their streams.
func (p *partition) prepare(messages []message) ([]entry, []graph.Record) {
	p.entries = slices.Grow(p.entries[:0], len(messages))[:len(messages)]
	p.records = slices.Grow(p.records[:0], len(messages))[:len(messages)]
	pendingSeqs := map[writerID]int64{}
	for i := range messages {
		e, r := &p.entries[i], &p.records[i]
		*e, *r = entry{message: &messages[i], recordMeta: recordMeta{seq: -1}}, graph.Record{Skip: true}
		if e.jump != nil && e.jump.gap {
			*r = p.streams.partitionGap()
		}
		if e.rejection = e.readErr; e.hidden {
			continue
		}
		e.recordMeta, e.rejection = readMeta(e.message, p.source.config.Format)
		e.duplicate = p.isDuplicate(e.recordMeta, pendingSeqs)
		if e.rejection == nil && !e.duplicate {
			p.decode(e, r)
		}
	}
	return p.entries, p.records
}

// isDuplicate compares a record's seq with its writer's last, and adds it to pending if it is higher.
// pending holds the seqs of this fetch, which must stay out of p.writers until their records are committed.
func (p *partition) isDuplicate(meta recordMeta, pending map[writerID]int64) bool {
	if meta.seq < 0 {
		return false
	}
	last, known := pending[meta.writer]
	if stored, ok := p.writers[meta.writer]; ok && !known {
		last, known = stored.seq, true
	}
	if known && meta.seq <= last {
		return true
	}
	pending[meta.writer] = meta.seq
	return false
}

func (p *partition) decode(e *entry, r *graph.Record) {
	r.Inputs, e.rejection = decodeValue(e.message, e.format, p.source.decoder)
	if r.Skip = e.rejection != nil; r.Skip {
		return
	}
	if e.keyed {
		r.Stream = &e.keyHash
	}
	if p.source.target.episodes {
		e.newStreams = p.streams.add(e.recordMeta, namedStreams(r.Inputs))
		r.Gaps = e.newStreams
	}
}

// reject replaces each record whose entry has a rejection with a gap, logs it and sends its dead letter.
// The letter goes before the offset is committed, so a crash can repeat it but not lose it.
func (p *partition) reject(ctx context.Context, entries []entry, records []graph.Record) {
	var rejected []*entry
	for i := range entries {
		e := &entries[i]
		if e.rejection == nil {
			continue
		}
		if records[i] = p.streams.keyGap(e.recordMeta); e.readErr != nil {
			records[i] = p.streams.partitionGap() // without the headers, it may have been any writer's
		}
		subject := fmt.Sprintf("offset %d is", e.offset)
		if e.jump != nil {
			subject = fmt.Sprintf("%d records up to offset %d are", e.jump.unreadable, e.offset)
		}
		p.source.report(p.wrap(fmt.Errorf("%s rejected: %w", subject, e.rejection)))
		rejected = append(rejected, e)
	}
	if len(rejected) > 0 && p.source.config.DeadLetterTopic != "" {
		p.sendDeadLetters(ctx, rejected)
	}
}

// feed commits a prefix of the records in one run and returns its length, which is 0 only if ctx has ended.
// The engine chooses the prefix, so the marks are built in a callback that is given its length.
func (p *partition) feed(ctx context.Context, entries []entry, records []graph.Record) int {
	p.setHealth(func(h *health) { h.feedingSince = time.Now() })
	defer p.setHealth(func(h *health) { h.feedingSince, h.feedFailed = time.Time{}, false })
	marks := func(n int) []effect.Mark { return p.marks(entries[:n]) }
	ctx = inspect.WithClient(ctx, "source "+p.source.name)
	for retry := new(backoff); ctx.Err() == nil; {
		n, rows, err := p.source.target.program.Feed(ctx, records, marks) // an error is about the first record
		switch code := fault.CodeOf(err); {
		case err == nil:
			p.advance(entries[:n], rows)
			return n
		case ctx.Err() != nil:
		case !records[0].Skip && slices.Contains(rejectionCodes, code):
			entries[0].rejection = err
			p.reject(ctx, entries[:1], records[:1])
		default:
			p.source.report(p.wrap(fmt.Errorf("offset %d is held back: %w", entries[0].offset, err)))
			backPressure := code == fault.Conflict || code == fault.NotReady || code == fault.OutOfSpace
			p.setHealth(func(h *health) { h.feedFailed = !backPressure })
			retry.wait(ctx)
		}
	}
	return 0
}

// advance updates the position, the writers and the counts, once the engine has committed the entries.
func (p *partition) advance(entries []entry, rows int) {
	counts := counters{Rows: int64(rows)}
	p.mu.Lock()
	p.at = entries[len(entries)-1].after()
	for i := range entries {
		e := &entries[i]
		if e.advancesSeq() {
			p.writers[e.writer] = lastSeq{e.seq, e.offset}
		}
		counts.count(e)
	}
	clear(p.unsaved)
	for _, id := range p.writers.trim() {
		p.unsaved[id] = true
	}
	p.counts.add(counts)
	p.mu.Unlock()
	if counts.Lost > 0 {
		p.source.report(p.wrap(fmt.Errorf("%d records before offset %d were deleted before they were read", counts.Lost, p.at.Next)))
	}
}
