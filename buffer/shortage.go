package buffer

import "github.com/replayring/replayring/buffer/internal/limiter"

// minimumGate returns the gate of min_size. Where a ring may evict rows early, its refusals say if that ring is why rows are lacking.
func (t *Table) minimumGate() limiter.Gate {
	if !t.storage.HasSideRings() {
		return t.minimum
	}
	return explainedMinimum{t.minimum, t}
}

type explainedMinimum struct {
	*limiter.Minimum
	table *Table
}

func (m explainedMinimum) Admit(r limiter.Request) (lack string, err error) {
	if lack, err = m.Minimum.Admit(r); lack != "" && m.table.drawable.Len() < m.Need(r) {
		lack += m.table.storage.Shortage()
	}
	return lack, err
}
