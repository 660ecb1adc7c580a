package episode

import (
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
)

// keptEpisodes is how many of the latest whole episodes a Follower remembers.
const keptEpisodes = 500

// Follower adds up each stream's rewards as they are appended, for monitoring. It never reads the table, so an episode
// may outlast its rows there. It has no undo and is not stored: tell it only what has been committed.
type Follower struct {
	streams *streams
	latest  [keptEpisodes]Summary // a ring
	// Whole counts the episodes that have ended with all their rows seen. Missed counts the others that have ended.
	Whole, Missed int64

	converted []float64 // the memory of rewards that are not one float32 for each row
}

// progress is a stream's episode so far.
type progress struct {
	sum        float64
	length     int64
	first      rows.ID // the stream's rows from this id on are of this episode; or partial
	last       rows.ID // the stream's newest row
	nextNumber int64   // the _step that would continue it, or 0 if it has none
}

// partial is the first id of an episode some of whose rows may not have been seen.
const partial rows.ID = -1

func (p *progress) spoilIf(rowsAreMissing bool) {
	if rowsAreMissing {
		p.first = partial
	}
}

// isIdle reports whether the stream is between episodes, as a new one is.
func (p *progress) isIdle() bool { return p.first != partial && p.length == 0 }

// Summary is a whole episode.
type Summary struct {
	Last   rows.ID
	Length int64
	Return float64
}

// Steps are the rows of one append, in host memory.
type Steps struct {
	First   rows.ID
	Places  []int32 // of the rows' streams, from Links.Batch
	Flags   []Flags // from Links.Batch too
	Rewards Rewards
	// These are the rows' _step and _position. Each may be nil.
	Numbers, Positions []int64
	Placed             bool // whether they came with a _position or a _gap
}

// NewFollower returns the follower of a table's streams.
func NewFollower(l *Links) *Follower { return &Follower{streams: l.streams} }

// Latest returns the latest whole episodes, oldest first.
func (f *Follower) Latest() []Summary {
	next := f.Whole % keptEpisodes
	if f.Whole < keptEpisodes {
		return slices.Clone(f.latest[:next])
	}
	return slices.Concat(f.latest[next:], f.latest[:next])
}

// Append adds rows to their streams' episodes.
func (f *Follower) Append(s *Steps) {
	if rewards, ok := s.Rewards.float32s(len(s.Flags)); ok {
		follow(f, s, 0, rewards)
		return
	}
	const chunk = 1024
	for from, n := 0, len(s.Flags); from < n; from += chunk {
		to := min(from+chunk, n)
		f.converted = slices.Grow(f.converted[:0], to-from)[:to-from]
		s.Rewards.sumRows(from, n, f.converted)
		follow(f, s, from, f.converted)
	}
}

// follow adds the rows from one on, as many as there are rewards, to their episodes.
// It runs for every appended row, so all that is unusual lies behind one branch or another.
func follow[T float32 | float64](f *Follower, s *Steps, from int, rewards []T) {
	all, places, flags := f.streams.all, s.Places[from:][:len(rewards)], s.Flags[from:][:len(rewards)]
	first, numbers := s.First+rows.ID(from), rest(s.Numbers, from)
	for i, reward := range rewards {
		p := &all[places[i]].progress
		if i < len(numbers) {
			if numbers[i] != p.nextNumber || numbers[i] == 0 {
				s.checkNumber(p, from+i)
			}
			p.nextNumber = numbers[i] + 1
		} else if s.Placed {
			p.spoilIf(s.startsLate(p, from+i))
			p.nextNumber = 0
		}
		p.sum, p.length, p.last = p.sum+float64(reward), p.length+1, first+rows.ID(i)
		if flags[i]&(EndsEpisode|BeforeGap) != 0 {
			if flags[i]&EndsEpisode != 0 {
				f.end(p)
			}
			p.spoilIf(flags[i]&BeforeGap != 0)
		}
	}
}

// checkNumber looks for missing rows before one whose _step does not count on from its stream's last.
func (s *Steps) checkNumber(p *progress, row int) {
	number := s.Numbers[row]
	if number == 0 && p.length == 0 { // whatever was missed before, the episode starts here
		p.first = s.First + rows.ID(row)
	}
	if p.nextNumber > 0 {
		p.spoilIf(number != 0 || p.length > 0)
	} else {
		p.spoilIf(number > 0 && p.length == 0 || s.startsLate(p, row))
	}
}

// startsLate reports whether a row would start an episode, but has a _position that shows earlier rows of its stream,
// among which the episode may have begun. That is not so if the last of those comes just before it in the batch.
func (s *Steps) startsLate(p *progress, row int) bool {
	return p.length == 0 && s.Positions != nil && s.Positions[row] > 0 && (row == 0 || s.Places[row-1] != s.Places[row])
}

// end counts an episode whose last row has come.
func (f *Follower) end(p *progress) {
	if p.first == partial {
		f.Missed++
	} else {
		f.latest[f.Whole%keptEpisodes] = Summary{p.last, p.length, p.sum}
		f.Whole++
	}
	p.sum, p.length, p.first = 0, 0, p.last+1
}

// Gap says that rows of some streams may be missing before the id next. They may be the first rows of an episode,
// so each stream's next episode to end is missed.
func (f *Follower) Gap(streams []int64, next rows.ID) {
	for _, stream := range streams {
		at := f.streams.place(stream, next)
		f.streams.all[at].progress.first = partial
	}
	f.streams.tidy()
}

// GapBelow is Gap for those of some streams, which may repeat, whose episode in progress has no row from an id on.
func (f *Follower) GapBelow(id rows.ID, streams []int64) {
	for i, stream := range streams {
		if i > 0 && stream == streams[i-1] {
			continue
		}
		if at, known := f.streams.find(stream); known {
			p := &f.streams.all[at].progress
			p.spoilIf(p.length > 0 && p.last < id)
		}
	}
}

// GapInAll is Gap for every stream, including those that the follower has not met.
func (f *Follower) GapInAll() {
	f.streams.suspectUntil = f.streams.arrivals.Get() + mostStreams
	for at := range f.streams.all {
		f.streams.all[at].progress.first = partial
	}
}

// Remove says that some rows, each of the given stream, were removed. An episode in progress that loses one is missed.
func (f *Follower) Remove(streams []int64, ids []rows.ID) {
	for i, stream := range streams {
		if at, known := f.streams.find(stream); known {
			p := &f.streams.all[at].progress
			p.spoilIf(ids[i] >= p.first)
		}
	}
}

// Clear says that all rows were removed.
func (f *Follower) Clear() {
	for at := range f.streams.all {
		p := &f.streams.all[at].progress
		p.spoilIf(p.length > 0)
	}
}
