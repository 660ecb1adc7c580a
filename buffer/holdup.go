package buffer

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/limiter"
	"github.com/replayring/replayring/internal/fault"
)

// Holdup is a request in a table's line. Only the first in a line makes attempts, so the others' last refusals grow old.
type Holdup struct {
	table    *Table
	waiter   *Waiter
	request  limiter.Request
	consumer *consumer.Consumer // of a consume
	eager    bool
}

// Holdup returns what last put the transaction in a line. It may be used after End, and by any goroutine.
func (tx *Tx) Holdup() Holdup { return tx.holdup }

// Reason says why the request waits as things stand. It returns nil if its last refusal is current.
// The caller holds no table's lock.
func (h Holdup) Reason() error {
	t := h.table
	if t == nil {
		return nil
	}
	t.lock.RLock()
	defer t.lock.RUnlock()
	switch {
	case t.closed || h.eager:
		return nil
	case h.request.Side == limiter.Consuming:
		return t.wrap(fault.NotReady.Errorf("%s", t.consumeLack(h.consumer, h.request.N)))
	case h.request.Side == limiter.Opening && h.request.N > t.groupRoom():
		return t.wrap(fault.NotReady.Errorf("%s", t.openLack(h.request.N)))
	case h.request.Side == limiter.Opening:
		return nil
	}
	t.waiting.mu.Lock()
	ahead := slices.Index(t.waiting.lines[h.request.Side], h.waiter)
	t.waiting.mu.Unlock()
	if ahead <= 0 {
		return nil
	}
	request, lack := h.request, ""
	request.Rival, request.Wanted = 0, false // these concern only the first
	for _, gate := range t.gates {
		lacking, _ := gate.Admit(request) // a refusal for good comes with the request's own attempt
		lack = cmp.Or(lack, lacking)
	}
	if lack != "" {
		lack += "; "
	}
	return t.wrap(fault.NotReady.Errorf("%s%s%s", lack, behindOthers(ahead), t.waiting.whyFirstWaits(request.Side)))
}

func behindOthers(n int) string {
	if n == 1 {
		return "1 earlier request is waiting, and goes first"
	}
	return fmt.Sprintf("%d earlier requests are waiting, and go first", n)
}
