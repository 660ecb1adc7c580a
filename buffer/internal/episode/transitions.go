package episode

import (
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/parallel"
)

// Transitions are n-step transitions: each spans a row and up to some more of its segment. Its slices are scratch memory.
type Transitions struct {
	// Lasts has the slot of each transition's last step.
	Lasts []rows.Slot

	links  *Links
	firsts []rows.Slot
	ends   []int // the steps of each transition and of all before it
}

// Transitions returns those that begin at firsts and have at most some steps. The table must have episodes and no windows.
// Unless discounts is empty, it gets gamma to the power of each one's steps, or 0 for one that terminates its episode.
// One that begins at None has that as its only step, and a discount of 0.
func (l *Links) Transitions(work *device.Work, firsts []rows.Slot, steps int, gamma float64, discounts []float32) (t Transitions, err error) {
	lasts, err := device.Scratch[rows.Slot](work, len(firsts))
	if err != nil {
		return t, err
	}
	ends, err := device.Scratch[int](work, len(firsts))
	if err != nil {
		return t, err
	}
	walkTransitions.Run(transitionWalk{l, firsts, lasts, ends, discounts, steps - 1, gamma}, len(firsts), transitionShare)
	total := 0
	for i, ahead := range ends {
		total += ahead + 1
		ends[i] = total
	}
	return Transitions{lasts, l, firsts, ends}, nil
}

// transitionShare is how many transitions are worth a core.
const transitionShare = 2048

// transitionWalk finds the last step of each transition, how many steps lie ahead of its first, and its discount.
type transitionWalk struct {
	links         *Links
	firsts, lasts []rows.Slot
	ahead         []int
	discounts     []float32
	most          int // steps ahead
	gamma         float64
}

var walkTransitions = parallel.NewLoop((*transitionWalk).walk)

func (w *transitionWalk) walk(from, to int) {
	firsts, lasts, ahead := w.firsts[from:to], w.lasts[from:to], w.ahead[from:to]
	if w.most <= shortWalk {
		w.links.walkTogether(firsts, w.most, lasts, ahead)
	} else {
		for i, first := range firsts {
			lasts[i], ahead[i] = w.links.Walk(first, w.most)
		}
	}
	if len(w.discounts) > 0 {
		w.links.discount(lasts, ahead, w.gamma, w.discounts[from:to])
	}
}

// walkTogether is Walk for many rows. All take each step together and none branches, so that their cache misses overlap.
func (l *Links) walkTogether(firsts []rows.Slot, most int, lasts []rows.Slot, steps []int) {
	next := l.next.Values()
	copy(lasts, firsts)
	clear(steps)
	for range most {
		for i, slot := range lasts {
			to := next[max(slot, 0)] | slot>>31 // None leads to None
			ended := to >> 31                   // all ones for None, and otherwise 0
			lasts[i], steps[i] = to&(slot|^ended), steps[i]+1+int(ended)
		}
	}
}

func (l *Links) discount(lasts []rows.Slot, ahead []int, gamma float64, into []float32) {
	next, flags := l.next.Values(), l.flags.Values()
	steps, discount := 0, float32(1) // of the transition before, since most have the same length
	for i, last := range lasts {
		if ahead[i]+1 != steps {
			steps, discount = ahead[i]+1, device.DiscountOf(gamma, ahead[i]+1)
		}
		// The link is often in the cache, and the flags seldom are.
		if into[i] = discount; last == rows.None || next[last] == rows.None && flags[last]&Terminated != 0 {
			into[i] = 0
		}
	}
}

// Steps returns the slots of all the transitions' steps, end to end, and where each transition's part of that list ends.
func (t *Transitions) Steps(work *device.Work) (slots []rows.Slot, ends []int, err error) {
	if slots, err = device.Scratch[rows.Slot](work, t.ends[len(t.ends)-1]); err != nil {
		return nil, nil, err
	}
	at, timed, next := 0, 0, t.links.next.Values()
	for i, slot := range t.firsts {
		if at-timed >= linksPerClockRead {
			if timed, err = at, work.CheckTime(); err != nil {
				return nil, nil, err
			}
		}
		slots[at] = slot
		for at++; at < t.ends[i]; at++ {
			slot = next[slot]
			slots[at] = slot
		}
	}
	return slots, t.ends, nil
}

// Mirror declares the Links of a [device.Transitions], by which a GPU finds transitions itself. It is nil on the host.
// A row is Terminated from its arrival on, which also sets its link.
func (l *Links) Mirror() *state.Mirror {
	return state.NewMirror(l.next, func(slots, into []int32) {
		next, flags := l.next.Values(), l.flags.Values()
		for i, slot := range slots {
			switch {
			case next[slot] != rows.None:
				into[i] = next[slot]
			case flags[slot]&Terminated != 0:
				into[i] = device.Terminal
			default:
				into[i] = device.NoStep
			}
		}
	})
}
