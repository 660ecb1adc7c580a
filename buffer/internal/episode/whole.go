package episode

import (
	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/internal/device"
)

// Episode returns the rows of a held row's episode, in order and as far as the gaps on either side.
// It leaves out those below an id, and then all but the first few. The result is scratch memory.
func (l *Links) Episode(work *device.Work, member rows.Slot, from rows.ID, most int) ([]rows.Slot, error) {
	first, count, timed := member, 0, clock{work: work}
	for l.ring.ID(first) > from && l.earlierInEpisode(first) != rows.None {
		if err := timed.count(1); err != nil {
			return nil, err
		}
		first = l.earlierInEpisode(first)
	}
	for slot := first; slot != rows.None && count < most; slot = l.laterInEpisode(slot) {
		if err := timed.count(1); err != nil {
			return nil, err
		}
		if l.ring.ID(slot) < from {
			first = l.laterInEpisode(slot)
		} else {
			count++
		}
	}
	slots, err := device.Scratch[rows.Slot](work, count)
	for i := range slots {
		slots[i], first = first, l.next.At(first)
	}
	return slots, err
}

// Links pass the end of an episode where windows cross it. These two do not.

func (l *Links) earlierInEpisode(slot rows.Slot) rows.Slot {
	if before := l.before(slot); before != rows.None && l.flags.At(before)&EndsEpisode == 0 {
		return before
	}
	return rows.None
}

func (l *Links) laterInEpisode(slot rows.Slot) rows.Slot {
	if l.flags.At(slot)&EndsEpisode != 0 {
		return rows.None
	}
	return l.next.At(slot)
}
