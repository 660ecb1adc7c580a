package main

import (
	"fmt"
	"sync"
)

// ledger accounts for the rows of one table. Each stream sends its steps in order, so the table has each row
// exactly once if, read in id order, every stream counts up from 0 with no gap and ends where its sender did.
type ledger struct {
	mu      sync.Mutex
	streams map[int64]*account
	recent  []key // of the last rows read, by id modulo the length
	tally
	missing int64 // of the unseen rows, those not yet found as a gap in a stream
}

type tally struct {
	sent   int64
	read   int64 // also the next id
	unseen int64 // among those read: rows that a queue gave up in a reply which a kill destroyed
}

type account struct {
	sent, read int64
	// idBalance is the acknowledged ids' sum less the stored ids' sum.
	idBalance int64
	// idsKnown counts the rows whose acknowledgement gave an id, less those that went unseen.
	idsKnown int64
}

func newLedger(capacity int) *ledger {
	return &ledger{streams: map[int64]*account{}, recent: make([]key, capacity)}
}

func (l *ledger) totals() tally {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.tally
}

// send returns a stream's next n rows, which the caller must send until they are acknowledged.
func (l *ledger) send(stream int64, n int) []key {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.streams[stream] == nil {
		l.streams[stream] = &account{}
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

// enter takes the table's next rows.
func (l *ledger) enter(rows []row) error {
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
		case r.step-a.read > l.missing:
			return fmt.Errorf("id %d is %v, so the steps from %d are lost", r.id, r.key, a.read)
		}
		l.missing -= r.step - a.read
		a.idsKnown -= r.step - a.read
		a.idBalance -= r.id
		a.read = r.step + 1
		l.recent[r.id%int64(len(l.recent))] = r.key
		l.read++
	}
	return nil
}

// skip takes the table's next n rows unseen.
func (l *ledger) skip(n int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.read, l.unseen, l.missing = l.read+n, l.unseen+n, l.missing+n
}

// confirm checks that ids still name the rows that they did when they were entered.
func (l *ledger) confirm(rows []row) error {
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

// balance checks the totals, once every row is acknowledged and the table has been read to its end.
func (l *ledger) balance() error {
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
