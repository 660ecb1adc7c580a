package episode

import (
	"cmp"
	"math/bits"
	"slices"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/buffer/internal/state"
)

// Besides the streams with an open segment, a table is sure to keep as many as it has rows, within these bounds.
const leastStreams, mostStreams = 1 << 12, 1 << 16

// stream is all that a table keeps about a stream. It fills one cache line, which linking a row brings in for the follower.
type stream struct {
	id       int64
	tail     tail     // the links change it within a transaction
	progress progress // the follower changes it at Commit
}

// streams is the table of streams that the links and the follower share.
// A stream keeps its place until the transaction has ended, so each row is looked up only once.
type streams struct {
	all   []stream
	index map[int64]int32 // each stream's place in all
	hints []int32         // a cache of index, by a hash of the stream, which is several times as fast
	shift uint8           // which takes a hash to its hint
	saved *state.Saved[savedTail]
	limit int // how many streams without an open segment are sure to be kept
	room  int // the length of all at which streams are dropped

	// A stream that is not in all starts a new episode, unless it was forgotten or is a suspect.
	forgotten *filter // the streams that were dropped in the middle of an episode; nil if none were
	// A new stream is a suspect if it may have lost rows in a gap that was put in all streams. That runs out
	// with the count of arrivals, or a table that has a new stream for each episode would never again have a whole one.
	arrivals     *state.Value[int64]
	suspectUntil int64
}

type savedTail struct {
	at   int32
	tail tail
}

func newStreams(set *state.Set, capacity int) *streams {
	s := &streams{limit: min(max(capacity, leastStreams), mostStreams), arrivals: state.NewValue[int64](set, 0)}
	s.saved = state.NewSaved(set, func(old savedTail) { s.all[old.at].tail = old.tail }, s.tidy)
	s.reindex()
	return s
}

func (s *streams) hint(id int64) *int32 { return &s.hints[hash(id)>>(s.shift&63)] }

// find returns a stream's place, if it has one.
func (s *streams) find(id int64) (at int32, known bool) {
	if at = *s.hint(id); int(at) < len(s.all) && s.all[at].id == id {
		return at, true
	}
	at, known = s.index[id]
	return at, known
}

// tailOf returns a stream's tail, which is closed if the stream is unknown, and its place.
func (s *streams) tailOf(id int64) (_ tail, at int32) {
	if at, known := s.find(id); known {
		return s.all[at].tail, at
	}
	return closed, -1
}

// edit returns a stream's tail, which the caller may change until the next stream is added.
func (s *streams) edit(at int32) *tail {
	t := &s.all[at].tail
	s.saved.Add(savedTail{at, *t})
	return t
}

// placeRows is place for the streams of a batch's rows, and counts the new ones as arrivals.
func (s *streams) placeRows(ids []int64, next rows.ID, places []int32) {
	// The guesses come first, in a loop with no calls, whose cache misses overlap. The streams of a vector environment
	// come in the order of their places, and need no hints for as long as they do.
	all, hints, shift, wrong := s.all, s.hints, s.shift&63, false
	isAt := func(at int32, id int64) bool { return uint(at) < uint(len(all)) && all[at].id == id }
	places, guess, inOrder := places[:len(ids)], int32(0), false
	for i, id := range ids {
		at := guess
		if !inOrder || !isAt(at, id) {
			if at = hints[hash(id)>>shift]; !isAt(at, id) {
				at, wrong = -1, true
			}
		}
		places[i], guess, inOrder = at, at+1, at == guess
	}
	if !wrong {
		return
	}
	arrived := s.arrivals.Get()
	for i, id := range ids {
		if places[i] < 0 {
			places[i] = s.place(id, next)
			*s.hint(id) = places[i]
			s.arrivals.Set(arrived + int64(len(s.all)-len(all)))
		}
	}
}

// place returns a stream's place. If the stream is new, it is added, and stays even after an undo.
// So next must be an id from which all its new rows will count in either case.
func (s *streams) place(id int64, next rows.ID) int32 {
	at, known := s.find(id)
	if !known {
		p := progress{first: next, last: next}
		p.spoilIf(s.hasSuspects() || s.forgotten.mayHave(id))
		at = int32(len(s.all))
		s.all, s.index[id] = append(s.all, stream{id, closed, p}), at
	}
	return at
}

func (s *streams) hasSuspects() bool { return s.arrivals.Get() < s.suspectUntil }

// tidy drops streams if there is no more room. That moves the others, so it does nothing while a transaction has changed tails.
//
// It keeps those with an open segment, and drops the idle ones unless they would come back as suspects, or with a
// _step above 0, which would look like the middle of an episode.
// If too many others remain, it forgets those that have been silent for longest.
func (s *streams) tidy() {
	if len(s.all) < s.room || s.saved.Len() > 0 {
		return
	}
	var kept, others []stream
	for _, one := range s.all {
		if one.tail.isOpen() {
			kept = append(kept, one)
		} else if !one.progress.isIdle() || one.progress.nextNumber > 0 || s.hasSuspects() {
			others = append(others, one)
		}
	}
	if excess := len(others) - s.limit; excess > 0 {
		slices.SortFunc(others, func(a, b stream) int { return cmp.Compare(a.progress.last, b.progress.last) })
		if s.forgotten == nil {
			s.forgotten = &filter{}
		}
		for _, one := range others[:excess] {
			if !one.progress.isIdle() {
				s.forgotten.add(one.id)
			}
		}
		others = others[excess:]
	}
	s.all = slices.Concat(kept, others)
	s.reindex()
}

func (s *streams) reindex() {
	s.room, s.index = max(2*len(s.all), 256), make(map[int64]int32, len(s.all))
	hintBits := bits.Len(uint(4*min(s.room, mostStreams) - 1))
	s.hints, s.shift = make([]int32, 1<<hintBits), uint8(64-hintBits)
	for at := range s.all {
		id := s.all[at].id
		s.index[id], *s.hint(id) = int32(at), int32(at)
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
