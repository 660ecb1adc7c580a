package episode

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
)

// A follower is sure to follow as many streams at once as its table has rows, within these bounds.
// It keeps at most twice as many, at about 100 bytes each.
const leastStreams, mostStreams = 1 << 12, 1 << 16

// progress is a stream's episode so far.
type progress struct {
	stream     int64
	sum        float64
	length     int64
	first      rows.ID // the stream's rows from this id on are of this episode
	last       rows.ID // the stream's newest row
	nextNumber int64   // the _step that would continue it, or 0 if it has none
	partial    bool    // some of the episode's rows may not have been seen
}

// isIdle reports whether the stream is between episodes, as a new one is.
func (p *progress) isIdle() bool { return !p.partial && p.length == 0 }

// streams has each stream's progress.
type streams struct {
	all   []progress // in the order in which the streams came
	index map[int64]int32
	// hints is a cache of index, by a hash of the stream. A lookup in the map for each row would slow some appends by a fifth.
	hints []int32
	shift uint8 // which takes a hash to its hint
	limit int   // how many streams are sure to be kept
	room  int   // the length of all at which streams are dropped

	// A stream that is not in all starts a new episode, unless one of these two casts doubt on that.
	forgotten *filter // the streams that were dropped in the middle of an episode; nil if none were
	// suspects is how many of the next new streams may have lost rows in a gap that was put in all streams.
	// It runs out, or a table that has a new stream for each episode would never again have a whole one.
	suspects int
}

func (s *streams) hintOf(stream int64) uint64 { return hash(stream) >> (s.shift & 63) }

// holds reports whether a guess at a stream's place in all is right.
func (s *streams) holds(at int, stream int64) bool {
	return uint(at) < uint(len(s.all)) && s.all[at].stream == stream
}

// hint returns a guess at a stream's place in all.
func (s *streams) hint(stream int64) int {
	if h := s.hintOf(stream); h < uint64(len(s.hints)) {
		return int(s.hints[h])
	}
	return 0
}

// find returns a stream's place in all, which is valid until the next call. A new stream's rows have ids from next on.
func (s *streams) find(stream int64, next rows.ID) int {
	i, known := s.index[stream]
	if !known {
		if len(s.all) >= s.room {
			s.makeRoom()
		}
		i = int32(len(s.all))
		partial := s.suspects > 0 || s.forgotten.mayHave(stream)
		s.all, s.index[stream] = append(s.all, progress{stream: stream, first: next, last: next, partial: partial}), i
		s.suspects = max(s.suspects-1, 0)
	}
	s.hints[s.hintOf(stream)] = i
	return int(i)
}

// makeRoom drops the idle streams, unless they would come back as suspects. If too many remain,
// it forgets those that have been silent for longest.
func (s *streams) makeRoom() {
	if s.suspects == 0 {
		s.all = slices.DeleteFunc(s.all, func(p progress) bool { return p.isIdle() })
	}
	if len(s.all) > s.limit {
		slices.SortFunc(s.all, func(a, b progress) int { return cmp.Compare(a.last, b.last) })
		forgotten := len(s.all) - s.limit
		if s.forgotten == nil {
			s.forgotten = &filter{}
		}
		for _, p := range s.all[:forgotten] {
			if !p.isIdle() {
				s.forgotten.add(p.stream)
			}
		}
		s.all = slices.Delete(s.all, 0, forgotten)
	}
	s.room, s.index = max(2*len(s.all), 1024), make(map[int64]int32, len(s.all))
	hintBits := bits.Len(uint(4*s.room - 1))
	s.hints, s.shift = make([]int32, 1<<hintBits), uint8(64-hintBits)
	for i, p := range s.all {
		s.index[p.stream] = int32(i)
	}
}

// suspectAll makes the next episode of every stream partial, whether or not the stream is known.
func (s *streams) suspectAll() {
	s.suspects = mostStreams
	for i := range s.all {
		s.all[i].partial = true
	}
}

// filter is a Bloom filter of streams, with one hash function. It may claim a stream that was never added.
type filter [1 << filterBits / 64]uint64

const filterBits = 22 // for 512 KiB

func (f *filter) add(stream int64) {
	bit := hash(stream) >> (64 - filterBits)
	f[bit/64] |= 1 << (bit % 64)
}

func (f *filter) mayHave(stream int64) bool {
	bit := hash(stream) >> (64 - filterBits)
	return f != nil && f[bit/64]&(1<<(bit%64)) != 0
}

// hash is Fibonacci hashing, whose top bits keep consecutive streams apart.
func hash(stream int64) uint64 { return uint64(stream) * 0x9e3779b97f4a7c15 }
