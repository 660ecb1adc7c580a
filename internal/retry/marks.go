package retry

import (
	"encoding/binary"
	"maps"
	"slices"
	"strings"

	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
)

// The starts of the marks' keys.
const (
	appliedPrefix  = "writer/"
	reservedPrefix = "reserved/"
)

// IsMark reports whether Replay takes the mark with a key.
func IsMark(key string) bool {
	return strings.HasPrefix(key, appliedPrefix) || strings.HasPrefix(key, reservedPrefix)
}

func (k Key) mark(prefix string) string {
	if k.Token != "" {
		return prefix + k.Writer + "@" + k.Token
	}
	return prefix + k.Writer
}

// Mark encodes the request for the journal: Seq, FirstID and Rows as little-endian int64, then Route, a newline and Epochs.
func (a AppliedRequest) Mark(key Key) effect.Mark {
	value := make([]byte, 0, 24+len(a.Route)+1+len(a.Epochs))
	for _, n := range []int64{a.Seq, a.FirstID, a.Rows} {
		value = binary.LittleEndian.AppendUint64(value, uint64(n))
	}
	value = append(append(append(value, a.Route...), '\n'), a.Epochs...)
	return effect.Mark{Key: key.mark(appliedPrefix), Value: value}
}

// Replay remembers what a mark says, with a position that needs no wait. Replies are not stored.
func (c *Cache) Replay(mark effect.Mark, position int64) error {
	_, name, _ := strings.Cut(mark.Key, "/")
	value, reserves, least := mark.Value, strings.HasPrefix(mark.Key, reservedPrefix), 24
	if reserves {
		least = 8
	}
	if len(value) < least {
		return fault.Malformed.Errorf("the mark of writer %.140q has %d bytes, want %d or more", name, len(value), least)
	}
	number := func(i int) int64 { return int64(binary.LittleEndian.Uint64(value[8*i:])) }
	name, token, _ := strings.Cut(name, "@")
	if reserves {
		c.reserve(Key{token, name}, number(0))
		return nil
	}
	route, epochs, _ := strings.Cut(string(value[24:]), "\n")
	applied := AppliedRequest{Seq: number(0), Target: Target{route, epochs}, FirstID: number(1), Rows: number(2), Position: position}
	c.Remember(Key{token, name}, applied, nil, false)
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
			if known.Seq != noSeq {
				marks = append(marks, known.Mark(known.key))
			}
			if known.reserved > known.Seq {
				marks = append(marks, reservation(known.key, known.reserved))
			}
		}
	}
	return marks
}
