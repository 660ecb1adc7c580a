package device

import (
	"cmp"
	"errors"
	"math"
	"slices"
	"time"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// Work holds the streams and the scratch memory of one run of a graph, on every device that it touches.
// As in a Span, a nil gpu means the host, whose stream finishes each call before it returns.
type Work struct {
	Host  Device
	Limit int // bytes of scratch memory, on all devices together
	// More, if set, is called with the new total before the scratch memory grows. Its error refuses the allocation.
	More func(total int) error
	// Deadline, unless zero, is when the work is to be given up. A large allocation checks it, and so does a long loop.
	Deadline time.Time

	used        int
	downloading bool // whether a download was queued since the last wait
	streams     []openStream
	lengths     []int // the memory of the shapes that Shape returns
	loops       recycler
}

type openStream struct {
	gpu Device
	Stream
}

// Stream returns the run's stream on a device, opening it on first use.
func (w *Work) Stream(gpu Device) (Stream, error) {
	for _, open := range w.streams {
		if open.gpu == gpu {
			return open.Stream, nil
		}
	}
	stream, err := cmp.Or(gpu, w.Host).Open()
	if err != nil {
		return nil, err
	}
	w.streams = append(w.streams, openStream{gpu, stream})
	return stream, nil
}

// largeCharge is the size from which the work on some memory costs far more than reading the clock.
const largeCharge = 256 << 10

// CheckTime returns ErrDeadline once the deadline has passed.
func (w *Work) CheckTime() error {
	if !w.Deadline.IsZero() && time.Until(w.Deadline) < 0 {
		return ErrDeadline
	}
	return nil
}

// Charge counts size bytes against the limit.
func (w *Work) Charge(size int) error {
	if size > w.Limit-w.used {
		return fault.TooLarge.Errorf("the run needs %d bytes of working memory on top of %d, and the limit is %d (--max-working-memory)",
			size, w.used, w.Limit)
	}
	if size >= largeCharge {
		if err := w.CheckTime(); err != nil {
			return err
		}
	}
	if w.More != nil {
		if err := w.More(w.used + size); err != nil {
			return err
		}
	}
	w.used += size
	return nil
}

// Alloc returns uninitialised scratch memory.
func (w *Work) Alloc(gpu Device, size int) (Span, error) {
	if w.loops.depth > 0 && size > 0 && size <= w.Limit {
		return w.allocInLoop(gpu, size)
	}
	return w.alloc(gpu, size)
}

func (w *Work) alloc(gpu Device, size int) (Span, error) {
	stream, err := w.charged(gpu, size)
	if err != nil {
		return Span{}, err
	}
	return stream.Alloc(size)
}

// charged counts size bytes against the limit, and returns the stream on which to allocate them.
func (w *Work) charged(gpu Device, size int) (Stream, error) {
	if err := w.Charge(size); err != nil {
		return nil, err
	}
	return w.Stream(gpu)
}

// Array returns an uninitialised scratch array, which refers to shape and does not copy it.
func (w *Work) Array(gpu Device, dtype tensor.DType, shape []int) (Array, error) {
	size, ok := tensor.Spec{DType: dtype, Shape: shape}.Size()
	if !ok {
		return Array{}, fault.TooLarge.Errorf("a %s tensor of shape %v is too large", dtype, shape)
	}
	span, err := w.Alloc(gpu, size)
	return Array{DType: dtype, Shape: shape, Span: span}, err
}

// Scratch returns n values of uninitialised host scratch memory. T must hold no pointers.
func Scratch[T any](w *Work, n int) ([]T, error) {
	size := math.MaxInt
	if n <= size/elem.Size[T]() {
		size = n * elem.Size[T]()
	}
	span, err := w.Alloc(nil, size)
	return elem.View[T](span.Host), err
}

// Shape returns a new shape: the lengths of lead, then those of rest.
func (w *Work) Shape(lead []int, rest ...int) []int {
	rank := len(lead) + len(rest)
	if cap(w.lengths)-len(w.lengths) < rank {
		w.lengths = make([]int, 0, max(rank, 512))
	}
	from := len(w.lengths)
	w.lengths = append(append(w.lengths, lead...), rest...)
	return w.lengths[from:len(w.lengths):len(w.lengths)]
}

// Download queues a copy of src to the host. The result may be read after the next Wait or AwaitDownloads.
// If src is on the host, the result is its own memory.
func (w *Work) Download(src Span) ([]byte, error) {
	if src.GPU == nil {
		return src.Host, nil
	}
	stream, err := w.charged(src.GPU, src.Size)
	if err != nil {
		return nil, err
	}
	w.downloading = true
	return stream.Download(src)
}

// AwaitDownloads calls Wait if a download was queued since the last one.
func (w *Work) AwaitDownloads() error {
	if !w.downloading {
		return nil
	}
	return w.Wait()
}

// Move returns src itself if it is on that device, and otherwise a copy there. A copy from a GPU blocks until it is done.
func (w *Work) Move(src Span, gpu Device) (Span, error) {
	if src.GPU == gpu {
		return src, nil
	}
	data, err := w.Download(src)
	if err == nil && src.GPU != nil {
		err = w.Wait()
	}
	if err != nil || gpu == nil {
		return HostSpan(data), err
	}
	stream, err := w.charged(gpu, len(data))
	if err != nil {
		return Span{}, err
	}
	return stream.Upload(data)
}

// Read returns the elements of src on the host. They may share its memory, so the caller must not change them.
func Read[T any](w *Work, src Span) ([]T, error) {
	span, err := w.Move(src, nil)
	return elem.View[T](span.Host), err
}

// ReadAs is like Read, but converts the elements to dtype on the host.
func ReadAs[T any](w *Work, a Array, dtype tensor.DType) (_ []T, err error) {
	if a.Span, err = w.Move(a.Span, nil); err != nil {
		return nil, err
	}
	a, err = w.Cast(a, dtype)
	return elem.View[T](a.Host), err
}

// Cast returns a converted to dtype, on a's device.
func (w *Work) Cast(a Array, dtype tensor.DType) (Array, error) {
	if a.DType == dtype {
		return a, nil
	}
	out, err := w.Array(a.GPU, dtype, a.Shape)
	if err != nil {
		return Array{}, err
	}
	stream, err := w.Stream(a.GPU)
	if err != nil {
		return Array{}, err
	}
	return out, stream.Map(Cast, out, a)
}

// Gather queues a gather of columns whose batches are all on one device. Their rings are there too, or on the host.
func (w *Work) Gather(columns []Column) error {
	if len(columns) == 0 {
		return nil
	}
	return w.transfer(columns, columns[0].Batch.GPU, Stream.Gather)
}

// Scatter queues a scatter of columns whose rings are all on one device. Their batches are there too, or on the host.
func (w *Work) Scatter(columns []Column) error {
	if len(columns) == 0 {
		return nil
	}
	return w.transfer(columns, columns[0].Ring.GPU, Stream.Scatter)
}

func (w *Work) transfer(columns []Column, gpu Device, launch func(Stream, []Column) error) error {
	if gpu != nil {
		if err := w.chargeUploads(columns); err != nil {
			return err
		}
	}
	stream, err := w.Stream(gpu)
	if err != nil {
		return err
	}
	return launch(stream, columns)
}

// chargeUploads counts the scratch memory that a GPU takes for sources in host memory.
func (w *Work) chargeUploads(columns []Column) error {
	for i := range columns {
		if err := w.Charge(len(columns[i].Ring.Host) + len(columns[i].Batch.Host)); err != nil {
			return err
		}
	}
	return nil
}

// Draw queues a draw on a GPU.
func (w *Work) Draw(gpu Device, draw Draw) error {
	if err := w.chargeUploads(draw.Columns); err != nil {
		return err
	}
	stream, err := w.charged(gpu, 4*draw.Rows*min(draw.Steps, 1)) // for the slots of the last steps
	if err != nil {
		return err
	}
	return stream.Draw(draw)
}

var onlySlot = []int32{0}

// Whole returns a column of one slot, by which a gather or a scatter copies all of ring to or from a batch of the same size.
func Whole(ring, batch Span) Column {
	return Column{Ring: ring, Stride: ring.Size, Width: ring.Size, Slots: onlySlot, Batch: batch}
}

// Clone returns a scratch copy of src on its device.
func (w *Work) Clone(src Span) (Span, error) {
	dst, err := w.Alloc(src.GPU, src.Size)
	if err != nil {
		return Span{}, err
	}
	return dst, w.Gather([]Column{Whole(src, dst)})
}

// Pack returns a scratch copy of some of src's rows, of width bytes each, on its device.
func (w *Work) Pack(src Span, width int, rows []int32) (Span, error) {
	dst, err := w.Alloc(src.GPU, len(rows)*width)
	if err != nil {
		return Span{}, err
	}
	return dst, w.Gather([]Column{{Ring: src, Stride: width, Width: width, Slots: rows, Batch: dst}})
}

// Transpose queues a [Stream.Transpose] on the device that has both out and in.
func (w *Work) Transpose(out Span, in Array) error {
	stream, err := w.Stream(in.GPU)
	if err != nil {
		return err
	}
	return stream.Transpose(out, in)
}

// Wait blocks until every stream has done its work.
func (w *Work) Wait() error {
	var failed error
	w.downloading = false
	for _, open := range w.streams {
		failed = errors.Join(failed, open.Wait())
	}
	return failed
}

// UsesGPU reports whether the run has a stream on a GPU, so that Wait may block.
func (w *Work) UsesGPU() bool {
	return slices.ContainsFunc(w.streams, func(open openStream) bool { return open.gpu != nil })
}

// Err returns the fault of any GPU or disk that the run has used.
func (w *Work) Err() (err error) {
	for _, open := range w.streams {
		if open.gpu != nil {
			err = open.gpu.Err()
		} else {
			err = open.Wait() // which does not block on the host
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Reset waits, frees all scratch memory and shapes, and leaves w ready for another run.
func (w *Work) Reset() {
	for _, open := range w.streams {
		open.Close()
	}
	clear(w.streams)
	w.streams, w.lengths, w.used, w.loops, w.downloading = w.streams[:0], w.lengths[:0], 0, recycler{}, false
}
