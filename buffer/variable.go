package buffer

import (
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Variable is one tensor with a version, which counts the committed transactions that assigned it.
type Variable struct {
	resource
	spec    tensor.Spec
	value   *state.Column
	pieces  []piece // in which it is written and dumped
	version *state.Value[int64]
	// assigned is the value that the transaction holding the lock will write, if it has changed the version.
	assigned device.Span
}

// piece is a range of a variable's bytes, and the slots of the column that stores it.
type piece struct {
	column   *state.Column
	slots    []int32
	from, to int
}

// A variable is stored in the only slot of valueColumn. One that is larger than a part of a dump is stored as
// the slots of chunkColumn, and what is left over as the only slot of tailColumn.
const (
	valueColumn = "value"
	chunkColumn = "_chunk"
	tailColumn  = "_tail"
	chunkBytes  = 512 << 10
)

var onlySlot = []int32{0}

// NewVariable reserves a variable of zeros.
func NewVariable(home Home, spec tensor.Spec) (*Variable, error) {
	v := &Variable{spec: spec}
	v.init("variable", home, 1)
	size, _ := spec.Size()
	v.version = state.NewCount[int64](v.state, 0)
	if size <= partBytes {
		v.value = state.NewColumn(v.domain(1, 1), valueColumn, size)
		v.pieces = []piece{{v.value, onlySlot, 0, size}}
		return v, v.reserve()
	}
	v.value = state.NewColumn(v.domain(1, 0), valueColumn, size) // an initial value, and format 1, still have it whole
	count := size / chunkBytes
	chunks, end := v.domain(count, count), count*chunkBytes
	v.pieces = []piece{{state.NewView(chunks, chunkColumn, v.value, 0, chunkBytes), nil, 0, end}}
	if end < size {
		v.pieces = append(v.pieces, piece{state.NewView(v.domain(1, 1), tailColumn, v.value, end, size-end), onlySlot, end, size})
	}
	if err := v.reserve(); err != nil {
		return nil, err
	}
	v.pieces[0].slots = make([]int32, count)
	chunks.Range(0, v.pieces[0].slots)
	return v, nil
}

// domain declares some slots, of which a dump copies the first few.
func (v *Variable) domain(slots, dumped int) *state.Domain {
	return state.NewDomain(v.state, slots, func() (first, count int) { return 0, dumped })
}

// write queues the value that a transaction has assigned.
func (v *Variable) write(tx *state.Tx) error {
	for _, p := range v.pieces {
		if err := p.column.Write(tx, p.slots, v.assigned.Slice(p.from, p.to)); err != nil {
			return err
		}
	}
	return nil
}

// Spec returns the variable's dtype and shape.
func (v *Variable) Spec() tensor.Spec { return v.spec }

// Version returns the version of the value that Value gives.
func (tx *Tx) Version(v *Variable) int64 { return v.version.Get() }

// Value returns a variable's value. Unless the transaction has assigned it, that is the variable's own
// memory, which the caller must Detach before keeping it past Prepare.
func (tx *Tx) Value(v *Variable) device.Array {
	value := device.Array{DType: v.spec.DType, Shape: v.spec.Shape, Span: v.assigned}
	if !v.state.Changed() {
		value.Span = tx.Lend(v.value)
	}
	return value
}

// Assign sets a variable to a value of its dtype and shape. Only the transaction's last value is written, by Prepare.
func (tx *Tx) Assign(v *Variable, value device.Span) (err error) {
	if v.assigned, err = tx.Detach(value); err == nil && !v.state.Changed() {
		v.timelines.advance()
		v.version.Set(v.version.Get() + 1)
		tx.assigned = append(tx.assigned, v)
	}
	return err
}

// Assigned appends to live the values that the transaction is going to write, which must not be recycled.
func (tx *Tx) Assigned(live []device.Array) []device.Array {
	for _, v := range tx.assigned {
		live = append(live, tx.Value(v))
	}
	return live
}

// Initial returns the change that gives a new variable its first value.
func (v *Variable) Initial(value []byte) effect.Change {
	write := effect.Write{Slots: onlySlot, Columns: []effect.Column{{Name: valueColumn, Data: value}}}
	return effect.Change{Epoch: v.Epoch(), Counters: []uint64{0}, Writes: []effect.Write{write}}
}

// Replay implements Resource.
func (v *Variable) Replay(work *device.Work, change effect.Change) error {
	if len(change.Counters) != 1 || overcounted(change.Counters) {
		return v.wrap(fault.Malformed.Errorf("the counters are %v, want a version", change.Counters))
	}
	return v.wrap(v.state.Replay(work, change))
}

// Resume ends a replay.
func (v *Variable) Resume() error {
	return v.state.Untracked(func() error {
		v.timelines.resume(v.version.Get() + 1)
		return nil
	})
}

// Check implements Resource.
func (v *Variable) Check() error { return v.wrap(v.state.Check()) }

func (*Variable) blocksWriters() bool { return false }
