package buffer

import (
	"cmp"
	"slices"

	"github.com/replayring/replayring/buffer/internal/consumer"
	"github.com/replayring/replayring/buffer/internal/limiter"
	"github.com/replayring/replayring/internal/fault"
)

// admit returns fault.NotReady unless all gates let a draw or an append go and, where the table serves in turn, it is its turn.
func (c *Call) admit(r limiter.Request) error {
	t, lack := c.table, ""
	if r.Side == limiter.Appending && t.blocksWriters() {
		r.Rival, r.Wanted = t.waiting.rival(c.tx.Waiter), c.tx.isWantedAt(t)
	}
	for _, gate := range t.gates {
		lacking, err := gate.Admit(r)
		if err != nil {
			return t.wrap(err)
		}
		lack = cmp.Or(lack, lacking)
	}
	if lack == "" && r.Side == limiter.Appending && t.holdsRows() { // it takes its turn once it knows whether a row holds it
		return nil
	}
	if r.Offline { // those in the line wait for the rate limit
		return nil
	}
	return c.takeTurn(r, lack)
}

// takeTurn returns fault.NotReady if a draw or an append lacks something, or if the table serves in turn and others come first.
func (c *Call) takeTurn(r limiter.Request, lack string) error {
	t, tx, behind := c.table, c.tx, false
	inTurn := t.blocksWriters() || r.Side == limiter.Appending && t.holdsRows()
	// Skip the line if this transaction was already admitted: those ahead may be waiting for what it will commit.
	// So does an append that another table's draws want, since those ahead may give that table nothing.
	wantedElsewhere := r.Wanted && !t.consumes && t.demand.table != t.serial
	if inTurn && lack == "" && !wantedElsewhere && !slices.Contains(tx.admitted, t) {
		if ahead := t.waiting.ahead(tx.Waiter, r.Side); ahead > 0 {
			lack, behind = behindOthers(ahead)+t.waiting.whyFirstWaits(r.Side), true
		} else {
			tx.admitted = append(tx.admitted, t)
		}
	}
	if lack == "" {
		return nil
	}
	if r.Side == limiter.Drawing && !behind {
		tx.starved = &t.resource
	}
	// Under a rate limit, draws that lack rows only after their transaction's own changes must not hold up the line.
	if !inTurn || r.Side == limiter.Drawing && !t.consumes && t.state.Changed() && !t.minimum.Met() {
		return t.wrap(fault.NotReady.Errorf("%s", lack))
	}
	// The transaction is about to be undone, so its own rows do not count.
	return c.holdBack(r, blockage{need: t.minimum.Need(r) - (t.index.Len() - t.index.Committed()), behind: behind}, lack)
}

// holdBack returns fault.NotReady, and has the transaction wait in one of the table's lines.
func (c *Call) holdBack(r limiter.Request, b blockage, lack string) error {
	t, tx := c.table, c.tx
	b.line, b.side, b.commits = &t.waiting, r.Side, t.commits
	tx.blocked, tx.holdup = b, Holdup{t, tx.Waiter, r, b.consumer, b.eager}
	return t.wrap(fault.NotReady.Errorf("%s", lack))
}

// supply returns how many groups can be opened, or how many units a consumer has available.
func (t *Table) supply(b blockage) int {
	if b.side == limiter.Opening {
		return t.groupRoom()
	}
	return b.consumer.Count(consumer.Available)
}
