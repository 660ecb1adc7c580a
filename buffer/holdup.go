package buffer

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/replayring/replayring/buffer/internal/limiter"
	"github.com/replayring/replayring/internal/fault"
)

// Holdup is a request in a table's line. Only the first in a line makes attempts, so the others' last refusals grow old.
type Holdup struct {
	table   *Table
	waiter  *Waiter
	request limiter.Request
}

// Holdup returns what last put the transaction in a line. It may be used after End, and by any goroutine.
func (tx *Tx) Holdup() Holdup { return tx.holdup }

// Reason says why the request waits as things stand. It returns nil unless others are ahead of it in the line.
// The caller holds no table's lock.
func (h Holdup) Reason() error {
	t := h.table
	if t == nil {
		return nil
	}
	t.lock.RLock()
	defer t.lock.RUnlock()
	t.waiting.mu.Lock()
	ahead := slices.Index(t.waiting.lines[h.request.Side], h.waiter)
	t.waiting.mu.Unlock()
	if t.closed || ahead <= 0 {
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
	return t.wrap(fault.NotReady.Errorf("%s%s", lack, behindOthers(ahead)))
}

func behindOthers(n int) string {
	if n == 1 {
		return "1 earlier request is waiting, and goes first"
	}
	return fmt.Sprintf("%d earlier requests are waiting, and go first", n)
}
