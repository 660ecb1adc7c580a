package buffer

import (
	"fmt"
	"math"
	"math/rand/v2"
	"sync/atomic"

	"github.com/replayring/replayring/buffer/internal/state"
)

// Timeline names one history of a table or variable.
//
// A server cannot tell whether it has restored all that it once acknowledged. If it has not, it gives out the same ids
// and versions again. So the first that it gives out after each start-up begins a new timeline, and an id is good only
// if it lies below the point where its own timeline ended. A new table or variable is on timeline 0.
type Timeline uint64

// NoTimeline shares no id or version with any resource.
const NoTimeline Timeline = math.MaxUint64

// maxForks is how many ended timelines are remembered. It is part of the stored format.
const maxForks = 256

// fork is the end of one timeline and the start of the next. It is stored.
type fork struct {
	number   uint64 // counts from 1, and is 0 in an unused slot
	from, to Timeline
	at       int64 // the first id or version of the new timeline
}

// timelines is the history of a resource.
type timelines struct {
	epoch  string
	forks  *state.Array[fork] // a ring
	latest *state.Value[fork]
	// restored is the first id or version since start-up, or 0 if the resource was made since then.
	restored int64
	mustFork *state.Value[bool]
	altered  *state.Cell[int64]            // a table's, or nil
	shown    atomic.Pointer[namedTimeline] // the committed one, for readers that hold no lock
}

type namedTimeline struct {
	Timeline
	altered int64
	name    string
}

func (h *timelines) init(s *state.Set, epoch string) {
	h.epoch, h.latest, h.mustFork = epoch, state.NewValue(s, fork{}), state.NewValue(s, false)
	used := func() (first, count int) { return 0, int(min(h.latest.Get().number, maxForks)) }
	h.forks = state.NewLazyArray[fork](state.NewDomain(s, maxForks, used), "_timelines")
	h.publish()
}

// resume ends a replay. The next id or version will be next.
func (h *timelines) resume(next int64) {
	for _, f := range h.forks.Values() {
		if f.number > h.latest.Get().number {
			h.latest.Set(f)
		}
	}
	h.restored = next
	h.mustFork.Set(true)
	h.publish()
}

// advance must be called by each transaction that gives out an id or a version.
func (h *timelines) advance() {
	if !h.mustFork.Get() {
		return
	}
	last := h.latest.Get()
	next := fork{last.number + 1, last.to, Timeline(rand.Uint64()), h.restored}
	h.forks.Set(int32(last.number%maxForks), next)
	h.latest.Set(next)
	h.mustFork.Set(false)
}

// publish follows each commit. The name of an altered table's timeline ends with the count of its alters,
// so that every reply tells a client whether its description is out of date.
func (h *timelines) publish() {
	now, altered := h.latest.Get().to, int64(0)
	if h.altered != nil {
		altered = h.altered.Get()
	}
	if shown := h.shown.Load(); shown != nil && shown.Timeline == now && shown.altered == altered {
		return
	}
	name := fmt.Sprintf("%s.%x", h.epoch, now)
	if altered > 0 {
		name += fmt.Sprintf(".%d", altered)
	}
	h.shown.Store(&namedTimeline{now, altered, name})
}

// Timeline implements Resource.
func (r *resource) Timeline() string { return r.timelines.shown.Load().name }

// number counts the present timeline from 1.
func (h *timelines) number() uint64 { return h.latest.Get().number + 1 }

// numberOf returns the number that a timeline had, or 0 if the resource does not know it.
func (h *timelines) numberOf(timeline Timeline) uint64 {
	if timeline == h.latest.Get().to {
		return h.number()
	}
	return h.forkFrom(timeline).number
}

// forkFrom returns the fork that ended a timeline, or the zero fork if none is remembered.
func (h *timelines) forkFrom(timeline Timeline) fork {
	for _, f := range h.forks.Values() {
		if f.number > 0 && f.from == timeline {
			return f
		}
	}
	return fork{}
}

// NoEnd is where the timeline ends on which new ids or versions are being given out.
const NoEnd = math.MaxInt64

// EndOf returns the first id or version that a timeline does not share with the resource as it is now.
// That is 0 for a timeline that the resource does not know.
func (tx *Tx) EndOf(r Resource, timeline Timeline) int64 {
	h := &r.base().timelines
	switch {
	case timeline != h.latest.Get().to:
	case h.mustFork.Get():
		return h.restored
	default:
		return NoEnd
	}
	return h.forkFrom(timeline).at
}
