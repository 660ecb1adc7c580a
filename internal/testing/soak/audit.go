package main

import (
	"context"
	"fmt"
	"time"

	"github.com/replayring/replayring/client"
)

const scanRows = 2000

// table is one of the server's tables, with what is known of it.
type table struct {
	name string
	*ledger
}

// verify checks a batch's contents, and that its ids have not changed their meaning.
func (t *table) verify(batch client.Batch, check func(client.Batch) ([]row, error)) ([]row, error) {
	rows, err := check(batch)
	if err != nil {
		return nil, err
	}
	return rows, t.checkIDs(rows)
}

func (s *soak) scan(ctx context.Context, t *table, from int64) ([]row, error) {
	ctx, cancel := context.WithTimeout(ctx, hangTimeout)
	defer cancel()
	batch, err := s.client.Scan(ctx, t.name, client.Param("from", from), client.Param("n", scanRows))
	if err != nil {
		return nil, err
	}
	return t.verify(batch, checkRows)
}

// audit scans a table's new rows into its ledger as they arrive, and scans the whole table again after each restart.
// It returns once every row that was sent has been read.
func (s *soak) audit(ctx context.Context, t *table) error {
	starts, lastRow := s.server.starts.Load(), time.Now()
	for {
		finished := s.written.Load()
		rows, err := s.scan(ctx, t, t.totals().read)
		if err == nil {
			err = t.addRead(rows)
		}
		if now := s.server.starts.Load(); err == nil && now != starts {
			starts, err = now, s.rescan(ctx, t)
		}
		if err != nil {
			return fmt.Errorf("scanning %s: %w", t.name, err)
		}
		now := t.totals()
		switch {
		case now.read == now.sent && finished:
			return nil
		case now.read == now.sent || len(rows) > 0:
			lastRow = time.Now()
		case time.Since(lastRow) > hangTimeout:
			return fmt.Errorf("%d rows sent to %s are lost: none has come in %v", now.sent-now.read, t.name, hangTimeout)
		}
		if len(rows) < scanRows {
			sleep(ctx, 200*time.Millisecond)
		}
	}
}

// rescan checks that a table still holds every row that was read from it, except those that may have been overwritten.
func (s *soak) rescan(ctx context.Context, t *table) error {
	end, capacity := t.totals().read, int64(len(t.recent))
	for next := max(0, end-capacity); next < end; {
		rows, err := s.scan(ctx, t, next)
		if err != nil {
			return err
		}
		if len(rows) == 0 || rows[0].id > max(next, t.totals().sent-capacity) || rows[len(rows)-1].id != rows[0].id+int64(len(rows)-1) {
			return fmt.Errorf("rows from id %d on are lost in a restart", next)
		}
		next = rows[len(rows)-1].id + 1
		s.work.rescanned.Add(int64(len(rows)))
	}
	return nil
}

// checkFinalState checks the final state, which a clean shutdown and a restart must keep.
func (s *soak) checkFinalState(ctx context.Context) error {
	for _, t := range []*table{s.replay, s.windows, s.queue} {
		if err := t.checkTotals(); err != nil {
			return fmt.Errorf("%s: %w", t.name, err)
		}
		got, err := s.client.Describe(ctx, client.Table, t.name)
		if err != nil {
			return err
		}
		sent, size := t.totals().sent, int64(0)
		if t != s.queue {
			size = min(sent, got.Capacity)
			if err := s.rescan(ctx, t); err != nil {
				return fmt.Errorf("scanning %s: %w", t.name, err)
			}
		}
		if got.Appended != sent || got.Size != size {
			return fmt.Errorf("%s has had %d rows and holds %d, want %d and %d", t.name, got.Appended, got.Size, sent, size)
		}
	}
	observed, err := s.client.Read(ctx, "observed")
	if err != nil {
		return err
	}
	return expect(observed, "value", s.windows.totals().sent)
}
