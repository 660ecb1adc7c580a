package retry

import (
	"encoding/binary"
	"maps"
	"slices"
	"strings"

	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// MarkPrefix starts the key of each mark that Replay takes.
const MarkPrefix = "writer/"

// Mark encodes the request for the journal: Seq, FirstID and Rows as little-endian int64, then Target.
func (a AppliedRequest) Mark(key Key) effect.Mark {
	value := make([]byte, 0, 24+len(a.Target))
	for _, n := range []int64{a.Seq, a.FirstID, a.Rows} {
		value = binary.LittleEndian.AppendUint64(value, uint64(n))
	}
	if value = append(value, a.Target...); key.Token != "" {
		return effect.Mark{Key: MarkPrefix + key.Writer + "@" + key.Token, Value: value}
	}
	return effect.Mark{Key: MarkPrefix + key.Writer, Value: value}
}

// Replay remembers the request of a mark, with a position that needs no wait. Replies are not stored.
func (c *Cache) Replay(mark effect.Mark, position int64) error {
	name, value := strings.TrimPrefix(mark.Key, MarkPrefix), mark.Value
	if len(value) < 24 {
		return fault.Malformed.Errorf("the mark of writer %.140q has %d bytes, want 24 or more", name, len(value))
	}
	number := func(i int) int64 { return int64(binary.LittleEndian.Uint64(value[8*i:])) }
	name, token, _ := strings.Cut(name, "@")
	c.Remember(Key{token, name}, AppliedRequest{number(0), string(value[24:]), number(1), number(2), position}, nil, false)
	return nil
}

// Dump returns the writers' marks, each token's longest idle first, so that a replay keeps their order.
func (c *Cache) Dump() []effect.Mark {
	c.mu.Lock()
	defer c.mu.Unlock()
	marks := make([]effect.Mark, 0, len(c.byKey))
	for _, token := range slices.Sorted(maps.Keys(c.byToken)) {
		for e := c.byToken[token].idle.Front(); e != nil; e = e.Next() {
			known := e.Value.(*writer)
			marks = append(marks, known.Mark(known.key))
		}
	}
	return marks
}
