package episode

import (
	"cmp"
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
)

// This file finds the row at one offset from each of some origins. The time that takes does not grow with the offset
// beyond a bound: a far walk leaps or, in a table that keeps no skips, follows each link at most once for all origins.

// nearOffset is the distance up to which all origins simply follow their links together.
const nearOffset = 64

// seek returns the row at an offset from each origin, or None. In place of None, nearest has the last row on the way.
func (l *Links) seek(work *device.Work, origins []rows.Slot, offset int) (found, nearest []rows.Slot, err error) {
	n := len(origins)
	both, err := device.Scratch[rows.Slot](work, 2*n)
	if err != nil {
		return nil, nil, err
	}
	steps, err := device.Scratch[int](work, n)
	if err != nil {
		return nil, nil, err
	}
	found, nearest = both[:n], both[n:]
	s := seeker{links: l, clock: clock{work: work}, back: offset < 0, distance: max(offset, -offset)}
	switch {
	case s.distance <= nearOffset:
		err = s.together(origins, nearest, steps)
	case l.skips != nil:
		err = s.leap(origins, nearest, steps)
	default:
		err = s.sweep(origins, nearest, steps)
	}
	for i, slot := range nearest {
		if found[i] = slot; steps[i] < s.distance {
			found[i] = rows.None
		}
	}
	return found, nearest, err
}

// seeker walks some distance in one direction. Each of its three methods sets the row at which each origin's walk
// ends, and the steps that it took. An origin of None stays None, after no steps.
type seeker struct {
	links    *Links
	clock    clock
	back     bool
	distance int
}

func (s *seeker) together(origins, ends []rows.Slot, steps []int) error {
	const share = 512 // origins whose links stay in the nearest cache from one step to the next
	for from := 0; from < len(origins); from += share {
		to := min(len(origins), from+share)
		if err := s.clock.count((to - from) * s.distance); err != nil {
			return err
		}
		if s.back {
			s.links.walkBackTogether(origins[from:to], s.distance, ends[from:to], steps[from:to])
		} else {
			s.links.walkTogether(origins[from:to], s.distance, ends[from:to], steps[from:to])
		}
	}
	return nil
}

// walkBackTogether is walkTogether towards the segments' first rows.
func (l *Links) walkBackTogether(origins []rows.Slot, most int, firsts []rows.Slot, steps []int) {
	copy(firsts, origins)
	clear(steps)
	for range most {
		for i, slot := range firsts {
			if slot == rows.None {
				continue
			}
			if to := l.before(slot); to != rows.None {
				firsts[i], steps[i] = to, steps[i]+1
			}
		}
	}
}

func (s *seeker) leap(origins, ends []rows.Slot, steps []int) error {
	for i, origin := range origins {
		if err := s.clock.count(nearOffset); err != nil { // about what the longest walk follows
			return err
		}
		if s.back {
			ends[i], steps[i] = s.links.walkBack(origin, s.distance)
		} else {
			ends[i], steps[i] = s.links.Walk(origin, s.distance)
		}
	}
	return nil
}

// sweep takes the origins stream by stream, in the direction of the walk. An origin that the previous walk has passed
// is in the same segment, so its own walk goes on from where that one ended.
func (s *seeker) sweep(origins, ends []rows.Slot, steps []int) error {
	l := s.links
	order, err := s.inOrder(origins)
	if err != nil {
		return err
	}
	copy(ends, origins)
	clear(steps)
	end := rows.None
	for _, next := range order {
		origin, taken := origins[next.index], 0
		if end != rows.None && l.stream.At(end) == next.stream && next.rank <= s.rank(end) {
			ahead := int(l.step.At(end) - l.step.At(origin))
			taken = max(ahead, -ahead)
		} else {
			end = origin
		}
		for ; taken < s.distance && s.neighbour(end) != rows.None; taken++ {
			if end, err = s.neighbour(end), s.clock.count(1); err != nil {
				return err
			}
		}
		ends[next.index], steps[next.index] = end, taken
	}
	return nil
}

// sweptOrigin is an origin's index, with the keys that sweep sorts it by.
type sweptOrigin struct {
	stream      int64
	rank, index int
}

func (s *seeker) inOrder(origins []rows.Slot) ([]sweptOrigin, error) {
	order, err := device.Scratch[sweptOrigin](s.clock.work, len(origins))
	if err != nil {
		return nil, err
	}
	order = order[:0]
	for i, origin := range origins {
		if origin != rows.None {
			order = append(order, sweptOrigin{s.links.stream.At(origin), s.rank(origin), i})
		}
	}
	slices.SortFunc(order, func(a, b sweptOrigin) int { return cmp.Or(cmp.Compare(a.stream, b.stream), a.rank-b.rank) })
	return order, nil
}

// rank grows in the direction of the walk.
func (s *seeker) rank(slot rows.Slot) int {
	if s.back {
		return -s.links.ring.Offset(slot)
	}
	return s.links.ring.Offset(slot)
}

func (s *seeker) neighbour(slot rows.Slot) rows.Slot {
	if s.back {
		return s.links.before(slot)
	}
	return s.links.next.At(slot)
}
