// Package device is the contract for memory and kernels. The host decides which rows move, or among
// which a uniform draw chooses; a device only moves bytes and does arithmetic.
package device

import (
	"strings"
	"time"

	"github.com/replayring/replayring/tensor"
)

// Disk is the name of the device whose spans are host memory that the system pages to and from files.
const Disk = "disk"

// IsGPU reports whether a device's spans are on a GPU, and not in host memory.
func IsGPU(d Device) bool { return strings.HasPrefix(d.Name(), "cuda:") }

// Device is host memory, a disk or one GPU. It is safe for concurrent use.
type Device interface {
	// Name is "cpu", Disk or "cuda:N".
	Name() string
	// Reserve returns size bytes of zeroed memory outside the Go heap, aligned to 64 bytes, and resident but on Disk.
	// Past the device's limit it fails with fault.OutOfSpace, naming both sizes.
	Reserve(size int) (Span, error)
	// Free gives back a whole span from Reserve, once all queued work is done.
	Free(Span)
	// Open returns a stream for one goroutine at a time. Streams are pooled, so it is cheap.
	Open() (Stream, error)
	// Err returns the first fault that may have corrupted the device's memory, or nil. A device never recovers.
	Err() error
	// Close releases the device once every stream is closed and every span is freed.
	Close() error
}

// Stream queues device work for one run of a graph, as a CUDA stream does. It has nothing to do with a table's _stream.
// The work may happen after the call that queues it has returned.
//
// A device executes the work of all its streams in the order in which it was queued. So a lock that guards
// a ring need only be held while work is queued, and not until it is done.
//
// Every span passed to a stream is on its own device and aligned for its dtype, but the source of a
// gather or a scatter may be host memory. That memory, and slices of slots, extents, columns and shapes, are not
// used after the call returns. Empty work is valid. A call that fails leaves the stream usable and, but for
// Draw, has queued nothing, unless the device's Err is set.
type Stream interface {
	// Alloc returns uninitialised scratch memory, aligned to 16 bytes and valid until Close.
	Alloc(size int) (Span, error)
	// Upload returns scratch memory that holds data. The host returns data itself;
	// a GPU has finished with data when the call returns.
	Upload(data []byte) (Span, error)
	// Download queues a copy of src to host memory, aligned like src, that is valid from the next Wait until Close.
	// The host returns src's own memory.
	Download(src Span) ([]byte, error)

	// Gather copies each column's slots from its ring to its batch, in one launch.
	// A slot of -1 gives zeros.
	Gather(columns []Column) error
	// Scatter copies each column's batch to its slots, in one launch. A slot of -1 is skipped.
	// No byte may be written twice in one call.
	Scatter(columns []Column) error
	// Draw draws rows and gathers them, in one launch, or two with transitions. See Draw.
	// If it fails, it may have written some of its outputs.
	Draw(draw Draw) error
	// Match finds an equal frame for each of a batch's frames, and blocks until it has. See Frames.
	Match(frames Frames, matches []int16) error
	// Transpose copies in, of shape [outer, a, b, inner], to out as [outer, b, a, inner]. The two must not overlap.
	Transpose(out Span, in Array) error

	// Convert sets each Out to its In as [tensor.Convert] does, in one launch, except that any byte but 0 is a true bool.
	// misfit is empty, or one byte that is set to 1 if tensor.Convert would refuse any value, and otherwise to 0.
	// An Out with a refused value is undefined.
	Convert(conversions []Conversion, misfit Span) error
	// Discount computes n-step returns: out[i] is the sum of gamma^k × in[start+k] over the rows from start
	// up to ends[i], where start is ends[i-1], or 0 for the first.
	// out and in have the same float dtype and two axes. Sums are made in float64, in order, so every device gives the same bits.
	Discount(out, in Array, ends []int, gamma float64) error

	// Map sets out to op of the inputs, which broadcast to out's shape as in NumPy.
	Map(op Op, out Array, in ...Array) error
	// Reduce folds in, of shape [outer, length, inner], along its middle axis into out, which has
	// in's dtype. The op is Add, Mean (floats only), Min or Max; the last two take bool, and need
	// a length above zero. Floats are accumulated in float64.
	Reduce(op Op, out, in Array) error
	// MatMul sets out [..., m, n] to a [..., m, k] times b [..., k, n]. The three have one rank and one
	// dtype, not bool, and leading axes broadcast. Floats are accumulated in float64.
	// It gives up with ErrDeadline soon after the deadline, if that is not zero, and out is then undefined.
	MatMul(out, a, b Array, deadline time.Time) error

	// Wait blocks until the stream's work is done. If it fails, the device's Err is set.
	// One wait for the GPU covers all the work that any stream had queued by then.
	Wait() error
	// Close waits, and frees all the stream's scratch memory.
	Close()
}

// Column pairs one field of a ring with a dense batch of that field.
// Consecutive columns that share one Slots slice, or one Extents slice, are moved together.
type Column struct {
	Ring   Span // starts at the field's place in slot 0
	Stride int  // bytes from one slot to the next
	Width  int  // bytes of the field in one slot
	Slots  []int32
	Batch  Span // Width bytes for each row
	// Extents may stand in for Slots if Stride is Width and there are no Picks. The batch holds their slots end to end.
	Extents []Extent

	// Slots[i] goes with row i of the batch, and bytes are copied as they are. Only a scatter may set these:
	Picks []int32 // if not nil, Slots[i] takes row Picks[i] instead
	Bools bool    // any byte but 0 is stored as 1
}

// Extent is Count consecutive slots, which do not wrap round. Count may be 0.
// A Slot of -1 stands for Count slots of -1.
type Extent struct{ Slot, Count int32 }

// Rows returns how many slots a column names, by its Slots or its Extents.
func (c *Column) Rows() int {
	rows := len(c.Slots)
	for _, e := range c.Extents {
		rows += int(e.Count)
	}
	return rows
}

// Conversion pairs two arrays with the same number of elements.
type Conversion struct{ Out, In Array }

// Array is a dense, row-major tensor on a device.
type Array struct {
	DType tensor.DType
	Shape []int
	Span
}

// Len returns the number of elements.
func (a Array) Len() int {
	n := 1
	for _, length := range a.Shape {
		n *= length
	}
	return n
}
