package graph

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Record is one message of a source.
type Record struct {
	// Gaps are streams that lack rows before this record, in every table that the program appends to.
	Gaps   []int64
	GapAll bool
	// Skip says that there is no body, only gaps and progress.
	Skip   bool
	Inputs []tensor.Tensor
	// Stream stands in for a missing _stream. Without it, a table with episodes rejects such a record.
	Stream *int64
}

// Writes is what a program changes, as far as a source must know.
type Writes struct {
	// Epochs are those of the tables and variables, in no order. They leave out tables that are only sampled.
	Epochs []string
	// Episodes says that it appends to a table with episodes, so that gaps matter.
	Episodes bool
	// OwnStreams says that it computes the _stream of such an append, where others pass on their input of that name.
	OwnStreams bool
}

// Writes returns what the program changes. The result must not be changed.
func (p *Program) Writes() Writes { return p.writes }

// addWrite notes that the program changes a table or variable.
func (p *Program) addWrite(en *entry) {
	if !slices.Contains(p.writes.Epochs, en.epoch) {
		p.writes.Epochs = append(p.writes.Epochs, en.epoch)
	}
}

// addTableOp notes what an op changes, if anything.
func (p *Program) addTableOp(en *entry, op *buffer.Op, ownStreams bool) {
	if op.Access == buffer.Write {
		p.addWrite(en)
	}
	if t := en.resource.(*buffer.Table); op == buffer.Append && en.table.Episodes != nil {
		p.writes.Episodes, p.writes.OwnStreams = true, p.writes.OwnStreams || ownStreams
		if !slices.Contains(p.appendsTo, t) {
			p.appendsTo = append(p.appendsTo, t)
		}
	}
}

// errShorter ends an attempt in which a record other than the first has failed. The next stops before that record.
var errShorter = errors.New("only some records can go")

// Feed commits, as one run, the longest prefix of records that can go at once, together with the marks
// that marks gives for that many. It returns how many records and appended rows that was.
//
// It waits, until ctx ends, only if the first record cannot go yet. An error is about the first record,
// and means that nothing was committed.
func (p *Program) Feed(ctx context.Context, records []Record, marks func(n int) []effect.Mark) (n, rows int, err error) {
	r := p.engine.newRun(ctx, p)
	defer r.release()
	if err := cmp.Or(r.parseParams(nil), r.choose([]string{})); err != nil {
		return 0, 0, err
	}
	if err := r.watchForRewind(Acknowledged{}); err != nil {
		return 0, 0, err
	}
	fed := false
	body := func() error {
		fed = false
		for i := range records {
			r.tx.Deferrable = i > 0
			if err := r.feed(&records[i]); err != nil && i > 0 {
				records = records[:i]
				return errShorter
			} else if err != nil {
				return err
			}
		}
		rows, fed = r.tx.Appended(), true
		if marks != nil {
			r.effects.Marks = marks(len(records))
		}
		return nil
	}
	for {
		err := r.execute(forever, body)
		if err == nil {
			err = r.complete()
		}
		switch {
		case err == nil:
			return len(records), rows, nil
		case errors.Is(err, errShorter):
		case fed && len(records) > 1 && errors.Is(err, fault.TooLarge): // the commit itself needed too much memory
			records = records[:len(records)/2]
		default:
			return 0, 0, err
		}
		r.work.Reset()
	}
}

func (r *run) feed(record *Record) error {
	if record.GapAll || len(record.Gaps) > 0 {
		for _, t := range r.program.appendsTo {
			r.tx.Cut(t, record.Gaps, record.GapAll)
		}
	}
	if record.Skip {
		return nil
	}
	r.stream = record.Stream
	if err := r.bind(record.Inputs); err != nil {
		return err
	}
	return r.runSteps(r.program.steps)
}

// marks are the small values that sources commit with their runs.
type marks struct {
	mu     sync.Mutex
	values map[string][]byte
}

func (m *marks) apply(changes []effect.Mark) {
	if len(changes) == 0 {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, mark := range changes {
		if len(mark.Value) == 0 {
			delete(m.values, mark.Key)
		} else {
			m.values[mark.Key] = append([]byte(nil), mark.Value...)
		}
	}
}

// Marks returns the committed marks whose keys have a prefix. The values must not be changed.
func (e *Engine) Marks(prefix string) map[string][]byte {
	e.marks.mu.Lock()
	defer e.marks.mu.Unlock()
	found := map[string][]byte{}
	for key, value := range e.marks.values {
		if strings.HasPrefix(key, prefix) {
			found[key] = value
		}
	}
	return found
}
