package ingest

import (
	"context"
	"math"
	"runtime"
	"sync"
	"time"

	"github.com/replayring/replayring/ingest/internal/broker"
)

const (
	// laggardPatience is how long the other partitions wait for the next fetch of one that has older records.
	laggardPatience = 5 * time.Second
	// maxRunCost bounds the entries of one run, by their bytes and overhead, and so how long it holds its locks.
	maxRunCost = 2 * broker.FetchBytes
)

// merge feeds the records of all the partitions that are being read, in the order of their timestamps.
// So after a backlog a ring holds the newest rows, however unevenly the partitions were filled.
type merge struct {
	source *source
	wake   chan struct{}
	heads  []*head
	picked []*entry

	mu     sync.Mutex
	joined []*lane // not yet among the heads
}

// head is the merge's end of a lane.
type head struct {
	*lane
	load   *load
	rest   []entry   // of that load
	latest int64     // the turn of the last entry that was picked
	due    time.Time // until then, the lane's next load is worth waiting for
}

func newMerge(s *source) *merge { return &merge{source: s, wake: make(chan struct{}, 1)} }

// add may be called from any goroutine. None of the lanes is fed before the others are known.
func (m *merge) add(lanes []*lane) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.joined = append(m.joined, lanes...)
}

// run feeds until ctx ends.
func (m *merge) run(ctx context.Context) {
	runtime.LockOSThread() // or it would take over a fetching thread, and the system would keep both on one core
	defer runtime.UnlockOSThread()
	for ctx.Err() == nil {
		limit, due := m.refill()
		if m.pick(limit); len(m.picked) > 0 {
			m.source.feed(ctx, m.picked)
			continue
		}
		select {
		case <-m.wake:
		case <-time.After(time.Until(due)):
		case <-ctx.Done():
		}
	}
}

// refill takes the loads that have come. It returns the latest turn that cannot overtake a load that is due,
// and when the first of those stops being due.
func (m *merge) refill() (limit int64, due time.Time) {
	now := time.Now()
	m.mu.Lock()
	for _, l := range m.joined {
		m.heads = append(m.heads, &head{lane: l, latest: math.MinInt64, due: now.Add(laggardPatience)})
	}
	m.joined = nil
	m.mu.Unlock()
	limit, due = math.MaxInt64, now.Add(laggardPatience)
	for _, h := range m.heads {
		if h.refill(now); len(h.rest) == 0 && h.due.After(now) {
			if limit = min(limit, h.latest); h.due.Before(due) {
				due = h.due
			}
		}
	}
	return limit, due
}

func (h *head) refill(now time.Time) {
	for len(h.rest) == 0 {
		if h.load != nil {
			if h.due = (time.Time{}); h.load.more {
				h.due = now.Add(laggardPatience)
			}
			h.giveBack(h.load)
		}
		select {
		case h.load = <-h.full:
			h.rest = h.load.entries
		default:
			h.load = nil
			return
		}
	}
}

// pick chooses the next entries to feed, up to a turn.
func (m *merge) pick(limit int64) {
	clear(m.picked)
	m.picked = m.picked[:0]
	for cost := 0; cost < maxRunCost; {
		h, until := m.earliest()
		if h == nil || h.rest[0].turn > limit {
			return
		}
		for ; len(h.rest) > 0 && h.rest[0].turn <= min(until, limit) && cost < maxRunCost; h.rest = h.rest[1:] {
			e := &h.rest[0]
			m.picked, h.latest, cost = append(m.picked, e), max(h.latest, e.turn), cost+len(e.Value)+broker.RecordOverhead
		}
		if len(h.rest) == 0 && (h.load.more || len(h.full) > 0) {
			limit = min(limit, h.latest)
		}
	}
}

// earliest returns the head whose next entry has the earliest turn, or nil, and the earliest turn of the others.
func (m *merge) earliest() (first *head, second int64) {
	second = math.MaxInt64
	for _, h := range m.heads {
		switch {
		case len(h.rest) == 0:
		case first == nil:
			first = h
		case h.rest[0].turn < first.rest[0].turn:
			first, second = h, first.rest[0].turn
		default:
			second = min(second, h.rest[0].turn)
		}
	}
	return first, second
}
