package limiter

import (
	"fmt"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/fault"
)

// Queue is the gate that makes appends wait for room, so that no row is overwritten before it is drawn.
type Queue struct {
	Index    rows.Index
	Capacity int
}

// Admit implements Gate. An append must be within the capacity.
func (q Queue) Admit(r Request) (lack string, err error) {
	switch size := q.Index.Committed(); {
	case r.Side != Appending || r.N <= q.Index.Free():
	case r.Rival > size: // the sample waits for rows, and the rows wait for the sample
		room := r.N + q.Index.Len() - size // with what the transaction has appended already
		holes := q.Index.Holes()
		err = fault.Conflict.Errorf("an append of %d rows and a waiting sample of %d block each other at %d rows: "+
			"these batch sizes need a capacity of %d, not %d", room, r.Rival, size, room+r.Rival-1+holes, q.Capacity)
		if holes > 0 {
			err = fmt.Errorf("%w, since %d removed rows, or rows that were sampled out of turn, keep their room until the rows before them are sampled", err, holes)
		}
	default:
		lack = fmt.Sprintf("the queue has room for %d of %d rows", q.Index.Free(), r.N)
	}
	return lack, err
}

// BlocksWriters implements Gate.
func (Queue) BlocksWriters() bool { return true }

// Check implements Gate.
func (q Queue) Check() error {
	if q.Index.Len() == 0 && q.Index.Free() < q.Capacity {
		return fmt.Errorf("an empty queue has room for only %d rows", q.Index.Free())
	}
	return nil
}
