package buffer

import (
	"cmp"
	"strings"

	"github.com/replayring/replayring/buffer/internal/column"
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/access"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/fault"
)

// Ops lists the operations on a table. Their routes, graph nodes, parameters, rights and metrics all follow
// from this list, and so does what a Kafka source is known to write.
var Ops = []*Op{Append, sample, update, get, scan, clearAll, remove, consume, ack, renew, release, open, seal, expire}

// Op is an operation on a table.
type Op struct {
	Name   string
	Access Access
	Right  access.Right // that a token needs
	Params ParamSet

	takes inputs
	// carries, unless nil, is the op to which this one hands any inputs that it gets, before it does its own work.
	carries *Op

	// check looks at the call's parameters and the shapes of its inputs, and sets its batchShape.
	// It must not look at data or state, since it also runs while a graph is compiled.
	check func(*Call) error
	// gives declares the results, by calling give. It is nil for an op that is no node in graphs.
	gives func(*Call)
	run   func(*Call) error
}

// inputs are the kinds of tensor that an op takes.
type inputs uint8

const (
	takesIDs      inputs = 1 << iota
	takesFields          // with takesIDs, only those that can be updated
	takesSettable        // what rows.Settable parts keep
	takesStream          // and the other tensors that place a row in its stream
	takesFrames          // the column.FrameColumns
	takesGroups
	takesLeases
	takesHas // which of a batch's rows have a late field
)

// IsNode reports whether a graph may use the op.
func (op *Op) IsNode() bool { return op.gives != nil }

// NeedsInputs reports whether the op does nothing without inputs.
func (op *Op) NeedsInputs() bool { return op.takes != 0 && op.carries == nil }

// WithInputs returns the op whose access and right a call needs if it has inputs.
func (op *Op) WithInputs() *Op { return cmp.Or(op.carries, op) }

// Batch holds a table's tensors by column. A tensor with no dtype is absent.
type Batch = column.Batch

// The columns of _id, _group and _stream.
const (
	IDColumn     = column.ID
	GroupColumn  = column.Group
	StreamColumn = column.Stream
)

// Columns returns the tensors that the table's ops take or give. The list must not be changed.
func (t *Table) Columns() []column.Column { return t.columns.All }

// Input returns the column of a tensor that op takes, or an error that says why it does not.
func (t *Table) Input(op *Op, name string) (int, error) {
	c, known := t.columns.ByName[name]
	takes := func(kind inputs) bool { return op.takes&kind != 0 }
	settable := false
	if c < column.FirstField {
		_, settable = t.values[c].(rows.Settable)
	}
	var err error
	switch role := t.columns.All[c].Role; {
	case !known && takes(takesFields):
		err = fault.Invalid.Errorf("there is no field %.300q; the fields are %.1000s", name, strings.Join(t.definition.FieldNames(), ", "))
	case takes(takesFields) && takes(takesIDs) && role&column.Stacked != 0:
		err = fault.Invalid.Errorf("%q cannot be updated: rows share its frames", name)
	case takes(takesFields) && takes(takesIDs) && role&column.EndFlag != 0:
		err = fault.Invalid.Errorf("%q cannot be updated: it marks the ends of episodes", name)
	case takes(takesSettable) && c == column.Priority && !settable:
		err = fault.Invalid.Errorf(`"_priority" needs a prioritized table or evict "lowest", and this one is %s`, t.definition.Sampler.Kind)
	case takes(takesGroups) && c == column.Group && t.groups == nil:
		err = fault.Invalid.Errorf(`"_group" needs a table with "groups"`)
	case takes(takesIDs) && known && c == column.ID, takes(takesFields) && (t.columns.IsField(c) || t.columns.All[c].IsLength()),
		takes(takesGroups) && c == column.Group, takes(takesLeases) && c == column.Lease, takes(takesHas) && t.columns.All[c].IsHas(),
		takes(takesSettable) && settable, takes(takesStream) && column.PlacesRow(c), takes(takesFrames) && c >= t.columns.Frames.Index:
	default:
		err = fault.Invalid.Errorf("%s takes no tensor %.300q", op.Name, name)
	}
	return c, t.wrap(err)
}

// ReadsOnHost reports whether the table looks at an input's values, so that a caller which has them on a GPU
// should download them before it locks. With frames, the flags share the wait for the frames' matches instead.
func (t *Table) ReadsOnHost(c int) bool {
	if spec := &t.columns.All[c]; spec.IsString || spec.Of != nil {
		return true
	}
	if t.storage.Frames != nil {
		return c < column.FirstField || t.columns.IsFrameIndex(c)
	}
	return c < column.FirstField || t.columns.All[c].Role&column.EndFlag != 0
}

// NormalizesBools reports whether an append with no journal takes any byte but 0 as true, in a column that is on a GPU.
func (t *Table) NormalizesBools(c int) bool {
	return t.storage.Packed(c) != nil && !t.ReadsOnHost(c) && !t.Follows(c)
}

// Rows returns how many rows the fields of an append hold, or 0 if their shapes are wrong.
func (t *Table) Rows(in Batch) int {
	counted := column.FirstField
	for index := t.columns.Frames.Index; t.columns.IsFrameIndex(index); index++ {
		if in.Has(index) {
			counted = index
		}
	}
	for !in.Has(counted) && t.columns.IsField(counted+1) { // it may be optional
		counted++
	}
	if field := &t.columns.All[counted]; field.IsRagged() {
		counted = field.Length
	}
	n, _ := t.columns.Rows(in, counted)
	return n
}

// Do checks and runs a call.
func (tx *Tx) Do(t *Table, c *Call) error {
	c.tx, c.work, c.table = tx, tx.Work, t
	return c.perform()
}

// Infer checks a call whose inputs have no data, and sets the dtypes and shapes of its results.
// A length, or the parameter n, may be -1 for one that is not yet known.
func (t *Table) Infer(c *Call) error {
	c.work, c.table = &device.Work{}, t
	return c.perform()
}
