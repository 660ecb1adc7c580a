package ingest

import (
	"maps"
	"slices"

	"github.com/replayring/replayring/ingest/internal/broker"
)

const (
	maxCommittedWriters = 120
	maxTenures          = 8
)

// committedOffset is what a partition's owner commits to the Kafka group. All but the offset is in the commit's metadata.
// With that, the next owner can notice a replaced topic and tell the recent writers' repeats from their late records.
type committedOffset struct {
	broker.Position
	Tenures []tenure `json:"tenures"`          // oldest first
	Rewinds int64    `json:"rewinds,omitzero"` // as in progress
	writers []handedWriter

	restarts int64 // this server's progress.restarts as of the commit
}

// tenure says that a server has taken the records from an offset up to the next tenure, or else the committed offset.
type tenure struct {
	Server uint64 `json:"server"`
	From   int64  `json:"from"`
}

// handedWriter is as much of a writer as fits in a commit.
type handedWriter struct {
	id             writerID
	highest, floor int64
	holes          []hole // the newest, in order
}

// offsetToCommit returns what is to follow the last commit, or nil if the partition has not moved since.
// Only a stored position is committed.
func (p *partition) offsetToCommit(last *committedOffset) *committedOffset {
	p.mu.Lock()
	defer p.mu.Unlock()
	from, restarted := max(last.Next, 0), p.restarts != last.restarts
	if p.stored.Next == unknown || p.stored.Next <= last.Next && !restarted {
		return nil
	}
	c := &committedOffset{Position: p.stored, Tenures: last.Tenures, Rewinds: p.rewinds, writers: p.writers.recent(), restarts: p.restarts}
	if restarted {
		from = p.restartedAt
		c.Tenures = slices.DeleteFunc(slices.Clone(c.Tenures), func(t tenure) bool { return t.From >= from })
	}
	if n := len(c.Tenures); n == 0 || restarted || c.Tenures[n-1].Server != p.source.serverID {
		c.Tenures = slices.Concat(c.Tenures[max(0, n+1-maxTenures):], []tenure{{p.source.serverID, from}})
	}
	return c
}

// takenBy counts the offsets in a range that a server has committed as its own.
func (c *committedOffset) takenBy(server uint64, from, to int64) (offsets int64) {
	end := c.Next
	for _, t := range slices.Backward(c.Tenures) {
		if t.Server == server {
			offsets += max(0, min(end, to)-max(t.From, from))
		}
		end = t.From
	}
	return offsets
}

// recent returns the most recent writers as they have been committed to the engine, most recent first.
func (ws writers) recent() (recent []handedWriter) {
	all := maps.Collect(ws.all.allCommitted())
	for _, id := range byRecency(all)[:min(len(all), maxCommittedWriters)] {
		h := handedWriter{id: id, highest: all[id].highest, floor: all[id].floor}
		for pages := all[id].pages; len(pages) > 0 && len(h.holes) <= newestHoles; pages = pages[:len(pages)-1] {
			h.holes = slices.Concat(ws.pages.committed(pageKey{id, pages[len(pages)-1]}), h.holes)
		}
		recent = append(recent, h.keeping(newestHoles))
	}
	return recent
}

// keeping forgets all but some of the newest holes.
func (h handedWriter) keeping(holes int) handedWriter {
	if n := len(h.holes) - holes; n > 0 {
		h.floor, h.holes = h.holes[n-1].last+1, h.holes[n:]
	}
	return h
}

// adopt replaces what is known of some writers with what another server has committed at an offset.
func (ws writers) adopt(handed []handedWriter, offset int64) {
	for rank, h := range handed {
		ws.forget(h.id)
		w := writer{highest: h.highest, offset: offset - 1 - int64(rank), previous: h.highest, floor: h.floor}
		for _, hole := range h.holes {
			ws.addHole(h.id, &w, hole)
		}
		ws.all.put(h.id, w)
	}
}
