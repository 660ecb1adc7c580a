package offline

import (
	"hash/maphash"
	"slices"

	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// ring counts the frames that a group's ring will store for a file's rows. It shares them by the table's rules, but
// compares their hashes. A file may need more than its table did, where the oldest rows shared with some that were gone.
type ring struct {
	schema.FrameGroup
	table  *schema.Table
	stored int
	last   map[int64]*countedRow // of each stream that its next row may continue

	seed  maphash.Seed
	frame []byte // the one that is being hashed
}

type countedRow struct {
	row    int
	step   int64
	frames []countedFrame
}

type countedFrame struct {
	hash   uint64
	number int // how many were stored before it
}

func newRings(table *schema.Table) (rings []*ring) {
	for _, group := range table.Frames {
		rings = append(rings, &ring{FrameGroup: group, table: table, last: map[int64]*countedRow{}, seed: maphash.MakeSeed()})
	}
	return rings
}

// enough returns a capacity that holds the file. A ring of another size stores its old frames again at other times.
func (r *ring) enough() int { return r.stored + r.stored/20 }

// count must get every chunk in order, after the survey of its streams, which are nil without episodes.
func (r *ring) count(chunk []tensor.Tensor, first int, streams *streams) {
	ids, steps := valuesOf[int64](chunk, "_stream"), valuesOf[int64](chunk, "_step")
	if steps == nil {
		steps = valuesOf[int64](chunk, "_position")
	}
	for i := range chunk[0].Shape[0] {
		now, stream := &countedRow{row: first + i}, int64(0)
		if ids != nil {
			stream = ids[i]
		}
		if steps != nil {
			now.step = steps[i]
		}
		var previous []countedFrame
		if last := r.last[stream]; last != nil && (streams == nil || !streams.gaps[last.row]) && (steps == nil || now.step == last.step+1) {
			previous = last.frames
		}
		now.frames = r.share(r.hashes(chunk, i), previous)
		if r.last[stream] = now; r.endsSegment(chunk, i) {
			delete(r.last, stream)
		}
	}
}

// share numbers a row's frames, and counts those that it has to store.
func (r *ring) share(own, previous []countedFrame) []countedFrame {
	oldest := r.stored - r.Reach(*r.Capacity, len(r.last))
	for i := range own {
		equal := func(f countedFrame) bool { return f.hash == own[i].hash && f.number >= oldest }
		if at := slices.IndexFunc(own[:i], equal); at >= 0 {
			own[i] = own[at]
		} else if at := slices.IndexFunc(previous, equal); at >= 0 {
			own[i] = previous[at]
		} else {
			own[i].number = r.stored
			r.stored++
		}
	}
	return own
}

func (r *ring) hashes(chunk []tensor.Tensor, row int) []countedFrame {
	frames := make([]countedFrame, 0, r.PerRow())
	for _, name := range r.Fields {
		stack, spec := bytesOf(chunk, name, row), r.table.Fields[name]
		run := len(stack) / r.Stack // a frame's bytes that lie together
		if r.Axis == schema.LastAxis && r.Stack > 1 {
			run = spec.Shape[len(spec.Shape)-1] / r.Stack * spec.DType.Size()
		}
		for i := range r.Stack {
			r.frame = r.frame[:0]
			for at := i * run; at < len(stack); at += run * r.Stack {
				r.frame = append(r.frame, stack[at:at+run]...)
			}
			frames = append(frames, countedFrame{hash: maphash.Bytes(r.seed, r.frame)})
		}
	}
	return frames
}

func (r *ring) endsSegment(chunk []tensor.Tensor, row int) bool {
	isSet := func(flag string) bool {
		return slices.ContainsFunc(bytesOf(chunk, flag, row), func(b byte) bool { return b != 0 })
	}
	e := r.table.Episodes
	return e != nil && !r.table.Crosses() && (isSet(*e.Terminated) || isSet(*e.Truncated))
}

// bytesOf returns one row of a chunk's tensor, or nil if there is none.
func bytesOf(chunk []tensor.Tensor, name string, row int) []byte {
	all := valuesOf[byte](chunk, name)
	width := len(all) / chunk[0].Shape[0]
	return all[row*width:][:width]
}
