package rows

import (
	"fmt"

	"github.com/replayring/replayring/buffer/internal/state"
	"github.com/replayring/replayring/internal/elem"
)

// Rank orders the slots of a Tournament. A higher Major wins, and then a higher Minor. The zero Rank takes no part.
type Rank struct{ Major, Minor uint64 }

func (r Rank) beats(other Rank) bool {
	return r.Major > other.Major || r.Major == other.Major && r.Minor > other.Minor
}

// Earliest returns the rank by which the least of some numbers wins. They must not be negative.
func Earliest[T ~int64](n T) Rank { return Rank{Major: ^uint64(n)} }

// Least returns the least number in a tournament whose ranks are from Earliest, if any slot takes part.
func Least[T ~int64](t *Tournament) (_ T, ok bool) {
	rank, ties := t.Best()
	return T(^rank.Major), ties > 0
}

// Tournament gives each slot of a domain a rank, and finds those with the highest in logarithmic time.
// What it finds depends only on the ranks, never on the order in which they were set. It is undone, and not stored.
type Tournament struct {
	ranks  []Rank
	levels [][]winner // each node stands for arity of the level below, and the last level is the root
	saved  *state.Saved[rankedSlot]
}

const arity = 8

// winner is the highest rank among some slots, and how many have it.
type winner struct {
	Rank
	ties int
}

func (w *winner) meet(other winner) {
	if other.beats(w.Rank) {
		*w = other
	} else if other.Rank == w.Rank {
		w.ties += other.ties
	}
}

type rankedSlot struct {
	slot Slot
	rank Rank
}

// NewTournament declares one in which no slot takes part.
func NewTournament(s *state.Set, slots *state.Domain) *Tournament {
	t := &Tournament{}
	t.saved = state.NewSaved(s, func(old rankedSlot) { t.put(old.slot, old.rank) }, func() {})
	slots.AddUndoBytes(3 * elem.Size[rankedSlot]())
	state.HostMemory(s, state.RoundUp(slots.Len(), arity), func(ranks []Rank) { t.ranks = ranks })
	for nodes := slots.Len(); nodes > 1 || t.levels == nil; {
		level := len(t.levels)
		nodes, t.levels = (nodes+arity-1)/arity, append(t.levels, nil)
		state.HostMemory(s, state.RoundUp(nodes, arity), func(winners []winner) { t.levels[level] = winners })
	}
	return t
}

// Rank returns a slot's rank.
func (t *Tournament) Rank(slot Slot) Rank { return t.ranks[slot] }

// Set changes a slot's rank.
func (t *Tournament) Set(slot Slot, rank Rank) {
	if old := t.ranks[slot]; old != rank {
		t.saved.Add(rankedSlot{slot, old})
		t.put(slot, rank)
	}
}

func (t *Tournament) put(slot Slot, rank Rank) {
	t.ranks[slot] = rank
	for level, node := 0, int(slot)/arity; level < len(t.levels); level, node = level+1, node/arity {
		best := t.play(level, node)
		if best == t.levels[level][node] {
			return
		}
		t.levels[level][node] = best
	}
}

// play works out a node from its children.
func (t *Tournament) play(level, node int) (best winner) {
	if level > 0 {
		for _, child := range t.levels[level-1][node*arity:][:arity] {
			best.meet(child)
		}
		return best
	}
	for _, rank := range t.ranks[node*arity:][:arity] {
		if rank != (Rank{}) {
			best.meet(winner{rank, 1})
		}
	}
	return best
}

// Best returns the highest rank, and how many slots have it. That is 0 if none takes part.
func (t *Tournament) Best() (_ Rank, ties int) {
	root := t.levels[len(t.levels)-1][0]
	return root.Rank, root.ties
}

// Winner returns one of the slots with the highest rank, which are numbered from 0 in the order of their slots.
func (t *Tournament) Winner(number int) Slot {
	best, _ := t.Best()
	at := 0
	for level := len(t.levels) - 2; level >= 0; level-- {
		nodes := t.levels[level]
		for at *= arity; nodes[at].Rank != best || number >= nodes[at].ties; at++ {
			if nodes[at].Rank == best {
				number -= nodes[at].ties
			}
		}
	}
	for at *= arity; t.ranks[at] != best || number > 0; at++ {
		if t.ranks[at] == best {
			number--
		}
	}
	return Slot(at)
}

// All yields the slots that take part, in a time that follows their number. The ranks must not change meanwhile.
func (t *Tournament) All(yield func(Slot) bool) { t.visit(len(t.levels)-1, 0, yield) }

func (t *Tournament) visit(level, node int, yield func(Slot) bool) (more bool) {
	if level < 0 {
		return t.ranks[node] == Rank{} || yield(Slot(node))
	}
	for child := node * arity; child < (node+1)*arity && t.levels[level][node].ties > 0; child++ {
		if !t.visit(level-1, child, yield) {
			return false
		}
	}
	return true
}

// Check compares each node with its children.
func (t *Tournament) Check() error {
	children := len(t.ranks)
	for level, nodes := range t.levels {
		for node := range children / arity {
			if want := t.play(level, node); nodes[node] != want {
				return fmt.Errorf("node %d at level %d of a tournament is %v, want %v", node, level, nodes[node], want)
			}
		}
		children = len(nodes)
	}
	return nil
}
