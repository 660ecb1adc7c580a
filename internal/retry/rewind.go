package retry

import (
	"encoding/binary"

	"github.com/replayring/replayring/internal/effect"
)

// A writer's seq shows whether the server has lost any of its requests. That works only if the journal knows of every
// seq that was used, also by requests that changed nothing. Those reserve theirs.

// used returns the highest seq that the writer may have used, or -1. The writer may be nil.
func (w *writer) used() int64 {
	if w == nil {
		return noSeq
	}
	return max(w.Seq, w.reserved)
}

// SkipsAtStart reports whether this is a writer's first request since start-up, and one before it is missing.
func (c *Cache) SkipsAtStart(key Key, seq int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	known := c.byKey[key]
	if known == nil {
		return seq > 0
	}
	known.restored = known.restored && seq-1 > known.used() // it stays set, so a concurrent retry also waits for the gaps
	return known.restored
}

// Lacks reports whether a writer has not reached a seq.
func (c *Cache) Lacks(key Key, seq int64) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return seq > c.byKey[key].used()
}

// A reservation reaches ahead by a share of the writer's requests since it last appended to a stream. So a trainer
// seldom needs a record, while the count of an actor stays exact.
const (
	reserveOneIn = 16
	mostReserved = 64
)

// Reservation returns the mark that a request needs if it changes nothing, unless an earlier one covers its seq.
// Once that is in the journal, pass it to Replay.
func (c *Cache) Reservation(key Key, seq int64) (_ effect.Mark, needed bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	known, fed := c.byKey[key], int64(0)
	if seq <= known.used() {
		return effect.Mark{}, false
	} else if known != nil {
		fed = known.fed
	}
	ahead := min((seq-fed)/reserveOneIn, mostReserved)
	return reservation(key, max(seq, seq+ahead)), true // the sum may overflow
}

func reservation(key Key, upTo int64) effect.Mark {
	return effect.Mark{Key: key.mark(reservedPrefix), Value: binary.LittleEndian.AppendUint64(nil, uint64(upTo))}
}

func (c *Cache) reserve(key Key, upTo int64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	known := c.byKey[key]
	if known == nil {
		known = newWriter(key)
		c.add(known)
	}
	known.reserved = upTo
	c.byToken[key.Token].idle.MoveToBack(known.idle)
}

// Resume ends the replay: the next request of each writer is its first since start-up.
func (c *Cache) Resume() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, known := range c.byKey {
		known.restored, known.fed = true, max(known.Seq, 0)
	}
}
