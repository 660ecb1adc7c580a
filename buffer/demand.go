package buffer

import "slices"

// demand keeps a rate limit from blocking both sides. It records that a transaction was refused its draws, whether
// or not it waits. While nothing changes, the limit lets through an append that may give those draws their rows.
//
// A transaction that draws from several tables leaves it on each, since one table's limit may hold back the
// transaction that appends to them all. The zero value is no demand.
type demand struct {
	table   uint64 // the serial of the table that refused the draws
	commits uint64 // that table's count then
}

// leaveDemand records a refusal of the transaction's draws, if there was one, and wakes the appends that it lets through.
func (tx *Tx) leaveDemand() {
	if tx.starved == nil {
		return
	}
	refused := demand{tx.starved.serial, tx.starved.commits}
	for _, h := range tx.held {
		if h.exclusive && h.demand != refused {
			h.demand = refused
			h.waiting.wakeAppends(tx.Waiter)
		}
	}
	tx.starved = nil
}

// isWantedAt reports whether t has a demand that still stands, for a table that this transaction may change.
func (tx *Tx) isWantedAt(t *Table) bool {
	return t.demand != demand{} && !tx.Deferrable && slices.ContainsFunc(tx.held, func(h heldLock) bool {
		return h.exclusive && t.demand == demand{h.serial, h.commits}
	})
}
