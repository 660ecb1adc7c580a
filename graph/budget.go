package graph

import (
	"cmp"
	"math"
	"time"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
)

// Upper estimates of what compiling takes, in bytes.
const (
	textCost     = 64  // for each byte of a block that is decoded; a list of tiny objects comes near it
	registerCost = 512 // with the value and the part of a step that go with it
	columnCost   = 192 // for each column of the table that a node names
	nodeRoom     = 16 << 10
)

// budget bounds the time and the memory that one definition takes to read, and the memory that all graphs keep.
// Each memory may reach a run's working memory, or else what the limit on nodes calls for.
type budget struct {
	limit int
	read  int // garbage once the graph is compiled. A loop's blocks may be read many times, so this bounds time too.
	held  int

	began   time.Time
	runTime time.Duration // 0 for no limit
}

func newBudget(limits Limits) budget {
	return budget{limit: max(cmp.Or(limits.WorkingBytes, math.MaxInt), limits.Nodes*nodeRoom), began: time.Now(), runTime: limits.RunTime}
}

// admit is called before text is decoded.
func (b *budget) admit(text []byte) error {
	b.read += textCost * len(text)
	return b.check()
}

func (b *budget) check() error {
	if b.read+b.held > b.limit {
		return fault.TooLarge.Errorf("compiling the graph would take more than the limit of %d bytes, which allows for about %d bytes of JSON; "+
			"keep large values in variables", b.limit, b.limit/textCost)
	}
	return b.checkTime(b.read / textCost)
}

// untimedText is the size up to which a definition is read so quickly that only a stall of the machine could make it late.
const untimedText = 16 << 10

// checkTime is called once so many bytes of text have been read.
func (b *budget) checkTime(read int) error {
	if read > untimedText && b.runTime > 0 && time.Since(b.began) > b.runTime {
		return fault.TooLarge.Errorf("reading the definition took longer than the limit of %v (--max-run-time)", b.runTime)
	}
	return nil
}

// admitDefinition is called before the text of a table, a variable or a patch is decoded.
func (e *Engine) admitDefinition(size int) error {
	if limit := newBudget(e.limits).limit / textCost; size > limit {
		return fault.TooLarge.Errorf("the definition has %d bytes, besides any initial value, and the working memory allows for %d (--max-working-memory)",
			size, limit)
	}
	return nil
}

// parseWithinLimits is parse for a client's definition. A graph's compiler keeps to the limits by itself.
func (e *Engine) parseWithinLimits(en *entry, text []byte) (*draft, error) {
	if en.kind == Graph {
		return e.parse(en, text, e.limits)
	}
	b, size := newBudget(e.limits), len(text)
	if en.kind == Variable {
		size -= schema.LiteralBytes(text)
	}
	if err := e.admitDefinition(size); err != nil {
		return nil, err
	}
	d, err := e.parse(en, text, e.limits)
	return d, cmp.Or(err, b.checkTime(len(text)))
}

// checkAmong checks that a graph fits beside the others, unless it exists already.
func (b *budget) checkAmong(graphs map[string]*entry, name string) error {
	others := 0
	for _, en := range graphs {
		others += en.programs["run"].held
	}
	if graphs[name] == nil && b.held > b.limit-others {
		return fault.OutOfSpace.Errorf("the graph takes %d bytes and the others take %d, and the limit for all is %d; "+
			"delete some, or keep large values in variables", b.held, others, b.limit)
	}
	return nil
}
