package buffer

import (
	"errors"
	"fmt"

	"github.com/replayring/replayring/buffer/internal/copies"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// Weights is a variable of many tensors, in host memory, which may be far larger than a request's body.
//
// Each version is a whole copy that never changes. A publisher fills a [Draft] with no lock held, and a transaction
// only makes that the current copy. A reader pins the current one as a [Pinned], and sends it with no lock held.
type Weights struct {
	resource
	definition *schema.Weights
	header     []byte         // of a version, as a safetensors file
	offsets    map[string]int // of each tensor in a copy, which is that file's data
	size       int
	pool       *copies.Pool

	current  edition
	replaced *state.Saved[edition]
	outgoing *copies.Hold // what the transaction has replaced, or after an undo what it brought

	// logging is held from a draft's first record to its commit, so that a log has one draft at a time.
	logging chan struct{}
	staged  staged
}

// edition is a version with its copy.
type edition struct {
	version int64
	hold    *copies.Hold // nil with NoVersion
	logged  int          // the bytes that the log has for it
}

// NoVersion is the version of weights that have no value yet. The first value has version 0.
const NoVersion = -1

// NewWeights reserves weights with no value.
func NewWeights(home Home, definition *schema.Weights) (_ *Weights, err error) {
	w := &Weights{definition: definition, current: edition{version: NoVersion}, logging: make(chan struct{}, 1)}
	w.init("variable", home, weightsCounters)
	w.state.Counter(versionCounter, func() uint64 { return uint64(w.current.version) }, nil)
	w.state.Counter(stagedCounter, func() uint64 { return uint64(w.current.logged) }, nil)
	w.replaced = state.NewSaved(w.state, func(old edition) { w.current, w.outgoing = old, w.current.hold }, func() { w.outgoing.Release() })

	tensors := make([]tensor.Tensor, len(definition.Tensors))
	for i, t := range definition.Tensors {
		tensors[i] = tensor.Tensor{Name: t.Name, DType: t.DType, Shape: t.Shape}
		w.size += sizeOf(tensors[i])
	}
	w.header, w.offsets = tensor.EncodeSafetensorsHeader(tensors, definition.Metadata)
	if w.pool, err = copies.New(home.Host, w.size); err != nil {
		return nil, w.wrap(fmt.Errorf("weights are held twice, as the current version and the next, and a copy %w", err))
	}
	w.bytes = copies.Reserved * w.size
	return w, nil
}

func sizeOf(t tensor.Tensor) int {
	size, _ := tensor.Spec{DType: t.DType, Shape: t.Shape}.Size()
	return size
}

// Definition returns the tensors and the metadata, for reading.
func (w *Weights) Definition() *schema.Weights { return w.definition }

// Size returns the bytes of one version's tensors.
func (w *Weights) Size() int { return w.size }

// WeightsVersion returns the current version, or NoVersion.
func (tx *Tx) WeightsVersion(w *Weights) int64 { return w.current.version }

// Publish makes a full draft the next version. A transaction may do that once. If it is journaled, the draft must have been logged.
func (tx *Tx) Publish(w *Weights, d *Draft) error {
	if d.of != w {
		return fault.NotReady.Errorf("%s was replaced while this version was being sent; send it again", w.label)
	}
	kept, err := d.hold.Share(copies.Keeping, nil)
	if err != nil {
		return w.wrap(err)
	}
	w.timelines.advance()
	w.replaced.Add(w.current)
	w.current, w.outgoing = edition{w.current.version + 1, kept, d.logged}, w.current.hold
	return nil
}

// Close implements Resource. It interrupts the transfers in progress.
func (w *Weights) Close() {
	w.resource.Close()
	w.pool.Close()
}

// Check implements Resource.
func (w *Weights) Check() error {
	if (w.current.hold == nil) != (w.current.version == NoVersion) {
		return w.wrap(errors.New("it has a version without a value, or a value without a version"))
	}
	return w.wrap(w.state.Check())
}

func (*Weights) blocksWriters() bool { return false }
