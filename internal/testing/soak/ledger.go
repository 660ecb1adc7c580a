package main

import (
	"fmt"
	"sync"
)

// ledger checks that one table gets each row exactly once. Each stream sends its steps in order. So when the table is
// read in id order, every stream must count up from 0, skip nothing, and end at the last step that was sent.
type ledger struct {
	mu      sync.Mutex
	streams map[int64]*streamCounts
	recent  []key // the keys of the last rows read, indexed by id modulo the table's capacity
	rowCounts
}

type rowCounts struct {
	sent int64
	read int64 // also the next id
}

type streamCounts struct {
	sent, read int64
	// idBalance is the sum of the acknowledged ids minus the sum of the ids read. It ends at 0 if they are the same ids.
	idBalance int64
	// idsKnown counts the rows that were acknowledged with an id. idBalance means something only if that is every row.
	idsKnown int64
}

func newLedger(capacity int) *ledger {
	return &ledger{streams: map[int64]*streamCounts{}, recent: make([]key, capacity)}
}

func (l *ledger) totals() rowCounts {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.rowCounts
}

// send returns a stream's next n rows, which the caller must send until they are acknowledged.
func (l *ledger) send(stream int64, n int) []key {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.streams[stream] == nil {
		l.streams[stream] = &streamCounts{}
	}
	a := l.streams[stream]
	keys := consecutive(key{stream, a.sent}, n)
	a.sent += int64(n)
	l.sent += int64(n)
	return keys
}

// acknowledge notes the ids that the server gave for some of a stream's rows.
func (l *ledger) acknowledge(stream int64, ids []int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, id := range ids {
		l.streams[stream].idBalance += id
		l.streams[stream].idsKnown++
	}
}

// addRead checks and counts the table's next rows, in id order.
func (l *ledger) addRead(rows []row) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, r := range rows {
		a := l.streams[r.stream]
		switch {
		case r.id != l.read:
			return fmt.Errorf("the next id is %d, want %d", r.id, l.read)
		case a == nil || r.step >= a.sent:
			return fmt.Errorf("id %d is %v, which was never sent", r.id, r.key)
		case r.step < a.read:
			return fmt.Errorf("id %d repeats %v", r.id, r.key)
		case r.step > a.read:
			return fmt.Errorf("id %d is %v, so the steps from %d are lost", r.id, r.key, a.read)
		}
		a.idBalance -= r.id
		a.read = r.step + 1
		l.recent[r.id%int64(len(l.recent))] = r.key
		l.read++
	}
	return nil
}

// checkIDs checks that ids still name the rows that they did when they were first read.
func (l *ledger) checkIDs(rows []row) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	size := int64(len(l.recent))
	for _, r := range rows {
		if r.id < l.read && r.id >= l.read-size && l.recent[r.id%size] != r.key {
			return fmt.Errorf("id %d is %v, and was %v", r.id, r.key, l.recent[r.id%size])
		}
	}
	return nil
}

// checkTotals is for the end, when every row has been acknowledged and the table has been read through.
func (l *ledger) checkTotals() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.read != l.sent {
		return fmt.Errorf("%d rows were acknowledged and %d were read: rows are lost or repeated", l.sent, l.read)
	}
	for stream, a := range l.streams {
		if a.idsKnown == a.sent && a.read == a.sent && a.idBalance != 0 {
			return fmt.Errorf("stream %d is not stored under the ids that were acknowledged", stream)
		}
	}
	return nil
}
