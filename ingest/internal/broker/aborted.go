package broker

import (
	"cmp"
	"slices"
)

// abortFilter finds the batches of aborted transactions. A broker sends them like any others, with a list of each
// such transaction's producer and first offset. From that offset until the producer's next transaction marker,
// all of its transactional batches are aborted.
type abortFilter struct {
	ahead    []transaction  // those not yet reached, in order
	aborting map[int64]bool // the producers that are inside one
}

func newAbortFilter(aborted []transaction) *abortFilter {
	slices.SortFunc(aborted, func(a, b transaction) int { return cmp.Compare(a.first, b.first) })
	return &abortFilter{ahead: aborted, aborting: map[int64]bool{}}
}

// hides reports whether b is a transaction marker or was aborted. It must see every batch of the reply, in order.
func (a *abortFilter) hides(b *recordBatch) bool {
	for ; len(a.ahead) > 0 && a.ahead[0].first <= b.last; a.ahead = a.ahead[1:] {
		a.aborting[a.ahead[0].producer] = true
	}
	if b.attributes.Control() {
		delete(a.aborting, b.producer)
		return true
	}
	return b.attributes.Transactional() && a.aborting[b.producer]
}
