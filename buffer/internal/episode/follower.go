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
	Flags   []Flags // 0 unless the row ends its episode
	Rewards Rewards
	// These are the rows' _step, _position and _gap. Each may be nil.
	Numbers, Positions []int64
	Gaps               []bool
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
		followPlaced(f, s, 0, rewards)
		return
	}
	const chunk = 1024
	for from, n := 0, len(s.Flags); from < n; from += chunk {
		to := min(from+chunk, n)
		f.converted = slices.Grow(f.converted[:0], to-from)[:to-from]
		s.Rewards.sumRows(from, n, f.converted)
		followPlaced(f, s, from, f.converted)
	}
}

// followPlaced is follow for the rows from one on, as many as there are rewards. It stops at each place where
// the rows' _step, _position or _gap may show that some are missing.
func followPlaced[T float32 | float64](f *Follower, s *Steps, from int, rewards []T) {
	end := from + len(rewards)
	if s.Numbers == nil && s.Positions == nil && s.Gaps == nil {
		follow(f, s.First+rows.ID(from), s.Places[from:end], s.Flags[from:end], rewards)
		return
	}
	for i, to := from, 0; i < end; i = to {
		for to = i + 1; to < end && s.Places[to] == s.Places[i] && s.continues(to); {
			to++
		}
		p := &f.streams.all[s.Places[i]].progress
		if s.Numbers != nil && s.Numbers[i] == 0 && p.length == 0 { // whatever was missed before, the episode starts here
			p.first = s.First + rows.ID(i)
		}
		if s.Numbers != nil && p.nextNumber > 0 {
			p.spoilIf(s.Numbers[i] != p.nextNumber && (s.Numbers[i] != 0 || p.length > 0))
		} else if p.length == 0 { // the stream may have had earlier rows, and the episode may have begun among them
			p.spoilIf(s.Numbers != nil && s.Numbers[i] > 0 || s.Positions != nil && s.Positions[i] > 0)
		}
		follow(f, s.First+rows.ID(i), s.Places[i:to], s.Flags[i:to], rewards[i-from:to-from])
		if p.nextNumber = 0; s.Numbers != nil {
			p.nextNumber = s.Numbers[to-1] + 1
		}
		p.spoilIf(s.Gaps != nil && s.Gaps[to-1])
	}
}

// continues reports whether a row plainly follows the one before it, which is of its stream.
func (s *Steps) continues(row int) bool {
	return (s.Gaps == nil || !s.Gaps[row-1]) && (s.Numbers == nil || s.Numbers[row] == s.Numbers[row-1]+1)
}

// follow adds rows to their episodes. It runs for every appended row, so it is written for speed.
func follow[T float32 | float64](f *Follower, first rows.ID, places []int32, flags []Flags, rewards []T) {
	all, flags, rewards := f.streams.all, flags[:len(places)], rewards[:len(places)]
	if n := len(places); n > 1 && places[n/2] == places[n/2-1] {
		followRuns(f, first, places, flags, rewards)
		return
	}
	for i, at := range places {
		p := &all[at].progress
		p.sum, p.length, p.last = p.sum+float64(rewards[i]), p.length+1, first+rows.ID(i)
		if flags[i] != 0 {
			f.end(p)
		}
	}
}

// followRuns gives the same result as follow's own loop. It is faster if neighbouring rows are of one stream,
// since their sum stays in a register, and slower if streams take turns.
func followRuns[T float32 | float64](f *Follower, first rows.ID, places []int32, flags []Flags, rewards []T) {
	flags, rewards = flags[:len(places)], rewards[:len(places)]
	for i := 0; i < len(places); {
		at, from, ended := places[i], i, false
		p := &f.streams.all[at].progress
		sum := p.sum
		for ; uint(i) < uint(len(places)) && places[i] == at && !ended; i++ {
			sum, ended = sum+float64(rewards[i]), flags[i] != 0
		}
		if p.sum, p.length, p.last = sum, p.length+int64(i-from), first+rows.ID(i-1); ended {
			f.end(p)
		}
	}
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
