package retry

import (
	"encoding/binary"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// The starts of the marks' keys.
const (
	appliedPrefix  = "writer/"
	replyPrefix    = "reply/"
	reservedPrefix = "reserved/"
)

// IsMark reports whether Replay takes the mark with a key.
func IsMark(key string) bool {
	return strings.HasPrefix(key, appliedPrefix) || strings.HasPrefix(key, replyPrefix) || strings.HasPrefix(key, reservedPrefix)
}

func (k Key) mark(prefix string) string {
	if k.Token != "" {
		return prefix + k.Writer + "@" + k.Token
	}
	return prefix + k.Writer
}

// Marks encodes the request for the journal: Seq, FirstID and Rows as little-endian int64, then Route, a newline and Epochs.
// A reply that is stored follows in a mark of its own, as safetensors.
func (a AppliedRequest) Marks(key Key, reply []tensor.Tensor) []effect.Mark {
	value := make([]byte, 0, 24+len(a.Route)+1+len(a.Epochs))
	for _, n := range []int64{a.Seq, a.FirstID, a.Rows} {
		value = binary.LittleEndian.AppendUint64(value, uint64(n))
	}
	value = append(append(append(value, a.Route...), '\n'), a.Epochs...)
	marks := []effect.Mark{{Key: key.mark(appliedPrefix), Value: value}}
	if a.StoresReply {
		marks = append(marks, effect.Mark{Key: key.mark(replyPrefix), Value: slices.Concat(tensor.EncodeSafetensors(reply)...)})
	}
	return marks
}

// Replay remembers what a mark says, with a position that needs no wait.
func (c *Cache) Replay(mark effect.Mark, position int64) error {
	_, name, _ := strings.Cut(mark.Key, "/")
	name, token, _ := strings.Cut(name, "@")
	if strings.HasPrefix(mark.Key, replyPrefix) {
		return c.replayReply(Key{token, name}, mark.Value)
	}
	value, reserves, least := mark.Value, strings.HasPrefix(mark.Key, reservedPrefix), 24
	if reserves {
		least = 8
	}
	if len(value) < least {
		return fault.Malformed.Errorf("the mark of writer %.140q has %d bytes, want %d or more", name, len(value), least)
	}
	number := func(i int) int64 { return int64(binary.LittleEndian.Uint64(value[8*i:])) }
	if reserves {
		c.reserve(Key{token, name}, number(0))
		return nil
	}
	route, epochs, _ := strings.Cut(string(value[24:]), "\n")
	applied := AppliedRequest{Seq: number(0), Target: Target{route, epochs}, FirstID: number(1), Rows: number(2), Position: position}
	c.Remember(Key{token, name}, applied, nil, false)
	return nil
}

// anyReply lifts the limits on requests, which do not hold for replies.
var anyReply = tensor.Decoder{Limits: tensor.Limits{Rank: math.MaxInt32, Tensors: math.MaxInt32, HeaderBytes: math.MaxInt32}}

func (c *Cache) replayReply(key Key, encoded []byte) error {
	outputs, err := anyReply.Safetensors(encoded)
	if err != nil {
		return fault.Malformed.Errorf("the reply to writer %.140q: %w", key.Writer, err)
	}
	c.mu.Lock()
	known := c.byKey[key]
	c.mu.Unlock()
	if known == nil {
		return fault.Malformed.Errorf("the reply to writer %.140q follows no request", key.Writer)
	}
	known.StoresReply = true
	c.Remember(key, known.AppliedRequest, outputs, true)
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
				marks = append(marks, known.marks()...)
			}
			if known.reserved > known.Seq {
				marks = append(marks, reservation(known.key, known.reserved))
			}
		}
	}
	return marks
}

func (w *writer) marks() []effect.Mark {
	if w.reply != nil {
		return w.Marks(w.key, w.reply.tensors)
	}
	applied := w.AppliedRequest
	applied.StoresReply = false // it has been dropped to make room
	return applied.Marks(w.key, nil)
}
