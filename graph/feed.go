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

// Writes is what a program changes, as far as a source must know.
type Writes struct {
	// Epochs are those of the tables and variables, in no order. They leave out tables that are only sampled.
	Epochs []string
	// Episodes says that it appends to a table with episodes, so that gaps matter.
	Episodes bool
	// Groups says that it appends to a table with groups.
	Groups bool
}

// FedRows counts the rows of a run of Feed.
type FedRows struct {
	Appended int
	Refused  int // by their groups, and so not stored
}

// Writes returns what the program changes. The result must not be changed.
func (p *Program) Writes() Writes { return p.writes }

// Required returns the inputs that every record must have. The result must not be changed.
func (p *Program) Required() []string { return p.required }

// Inputs returns the dtypes and shapes of what an append or a graph takes. The result must not be changed.
func (p *Program) Inputs() map[string]tensor.Spec { return p.specs() }

// addWrite notes that the program changes a table or variable.
func (p *Program) addWrite(en *entry) {
	if !slices.Contains(p.writes.Epochs, en.epoch) {
		p.writes.Epochs = append(p.writes.Epochs, en.epoch)
	}
}

// addTableOp notes what an op changes, if anything.
func (p *Program) addTableOp(en *entry, op *buffer.Op) {
	if op.Access == buffer.Write {
		p.addWrite(en)
	}
	if op == buffer.Append && en.table.Groups != nil {
		p.addGrouped(en)
	}
	if t := en.resource.(*buffer.Table); op == buffer.Append && en.table.Episodes != nil {
		p.writes.Episodes = true
		if !slices.Contains(p.appendsTo, t) {
			p.appendsTo = append(p.appendsTo, t)
		}
	}
}

// errShorter ends an attempt in which a record other than the first has failed. The next stops before that record.
var errShorter = errors.New("only some records can go")

// Feed commits, as one run, as many of n records as can go at once, together with the marks that finish returns.
// It returns how many records and rows that was.
//
// It calls apply for each record in turn, and then finish, under the run's locks. When it calls apply with 0 again,
// all that came before has been undone. It waits, until ctx ends, only if the first record cannot go yet.
// An error is about the first record, and means that nothing was committed.
func (p *Program) Feed(ctx context.Context, n int, apply func(f Feeding, i int) error, finish func(Feeding) []effect.Mark) (_ int, rows FedRows, _ error) {
	for ; ; p = p.Latest() {
		if fed, rows, err := p.feed(ctx, n, apply, finish); !p.of.outdatedBy(err) {
			return fed, rows, err
		}
	}
}

func (p *Program) feed(ctx context.Context, n int, apply func(f Feeding, i int) error, finish func(Feeding) []effect.Mark) (_ int, rows FedRows, _ error) {
	r := p.engine.newRun(ctx, p)
	defer r.release()
	if err := cmp.Or(r.parseParams(nil), r.choose([]string{})); err != nil {
		return 0, FedRows{}, err
	}
	if err := r.watchForRewind(Acknowledged{}); err != nil {
		return 0, FedRows{}, err
	}
	fed := false
	body := func() error {
		fed = false
		for i := range n {
			r.tx.Deferrable = i > 0
			if err := apply(Feeding{r}, i); err != nil && i > 0 {
				n = i
				return errShorter
			} else if err != nil {
				return err
			}
		}
		rows, fed, r.effects.Marks = FedRows{r.tx.Appended(), r.tx.Refused()}, true, finish(Feeding{r})
		return nil
	}
	for {
		err := r.execute(forever, body)
		if err == nil {
			err = r.complete()
		}
		switch {
		case err == nil:
			return n, rows, nil
		case errors.Is(err, errShorter):
		case fed && n > 1 && errors.Is(err, fault.TooLarge): // the commit itself needed too much memory
			n /= 2
		default:
			return 0, FedRows{}, err
		}
		r.work.Reset()
	}
}

// WhyWaiting returns what holds up a client that makes one request at a time, as a source does, or nil if it is not waiting.
func (e *Engine) WhyWaiting(client string) error {
	for _, value := range e.parked.Range {
		if w := value.(wait); w.client == client {
			return w.reason()
		}
	}
	return nil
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
