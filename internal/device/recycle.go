package device

import (
	"math/bits"
	"slices"
	"sort"
)

// recycler reuses scratch memory inside a graph's loops. A stream frees nothing until it closes, so without this
// a run's working memory would grow with each iteration.
//
// Inside a loop every allocation is a block. After an iteration, the blocks that no live value points into go to
// free lists. They can be reused at once, even with work still queued on them, because a device executes in order.
type recycler struct {
	depth  int
	blocks []*block            // in use, in the order of allocation
	known  map[Device][]*block // in use or free, by address
	free   map[sizeClass][]*block
}

type block struct {
	Span
	kept bool // by Keep, until the run ends
	live bool // a live array pointed into it at the last Recycle
}

type sizeClass struct {
	gpu  Device
	size int
}

// EnterLoop starts tracking scratch memory, until LeaveLoop. Pass its result to Recycle.
func (w *Work) EnterLoop() int {
	if w.loops.free == nil {
		w.loops.known, w.loops.free = map[Device][]*block{}, map[sizeClass][]*block{}
	}
	w.loops.depth++
	return len(w.loops.blocks)
}

// LeaveLoop ends the innermost loop.
func (w *Work) LeaveLoop() {
	if w.loops.depth--; w.loops.depth == 0 {
		w.loops.blocks = w.loops.blocks[:0]
	}
}

// InLoop reports whether scratch memory is being recycled, so that Keep has a cost.
func (w *Work) InLoop() bool { return w.loops.depth > 0 }

// Keep protects the memory that holds span from Recycle for the rest of the run.
func (w *Work) Keep(span Span) {
	if b := w.loops.holder(span); b != nil {
		b.kept = true
	}
}

// rank returns the index in r.known of the first block that starts after span's start.
func (r *recycler) rank(span Span) int {
	known := r.known[span.GPU]
	return sort.Search(len(known), func(i int) bool { return known[i].Start() > span.Start() })
}

// holder returns the block that span starts in. It returns nil if there is none, or outside a loop.
func (r *recycler) holder(span Span) *block {
	if r.depth == 0 {
		return nil
	}
	if n := r.rank(span); n > 0 && r.known[span.GPU][n-1].Contains(span) {
		return r.known[span.GPU][n-1]
	}
	return nil
}

// Recycle takes back the memory allocated in the loop, except what is kept or holds a live array.
// first is what EnterLoop returned.
func (w *Work) Recycle(first int, live []Array) {
	r := &w.loops
	for _, b := range r.blocks[first:] {
		b.live = false
	}
	for _, a := range live {
		if b := r.holder(a.Span); b != nil {
			b.live = true
		}
	}
	tracked := r.blocks[:first]
	for _, b := range r.blocks[first:] {
		switch {
		case b.kept:
		case b.live:
			tracked = append(tracked, b)
		default:
			class := sizeClass{b.GPU, b.Size}
			r.free[class] = append(r.free[class], b)
		}
	}
	r.blocks = tracked
}

func (w *Work) allocInLoop(gpu Device, size int) (Span, error) {
	// Round up to one of eight sizes between powers of two, so that a value which grows slowly can reuse its block.
	step := max(16, 1<<bits.Len(uint(size))>>4)
	class := sizeClass{gpu, (size + step - 1) / step * step}
	r := &w.loops
	var b *block
	if free := r.free[class]; len(free) > 0 {
		b, r.free[class] = free[len(free)-1], free[:len(free)-1]
	} else {
		span, err := w.alloc(gpu, class.size)
		if err != nil {
			return Span{}, err
		}
		b = &block{Span: span}
		r.known[gpu] = slices.Insert(r.known[gpu], r.rank(span), b)
	}
	b.kept, r.blocks = false, append(r.blocks, b)
	return b.Slice(0, size), nil
}
