package ingest

import (
	"context"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
)

// A source's marks are committed with its rows:
//
//	source/NAME/PARTITION         a bookmark, as JSON
//	source/NAME/PARTITION/WRITER  the seq and its offset, as two little-endian int64; WRITER is a writerID in hex

// bookmark is a partition's stored position, with enough context to tell whether it still applies after a restart.
type bookmark struct {
	position
	Topic             string   `json:"topic"`
	Epochs            []string `json:"epochs"` // of the tables and variables that the rows went into
	InitialPartitions int32    `json:"original"`
	Named             bool     `json:"named,omitempty"` // streamMap.named
}

func (s *source) markPrefix() string { return "source/" + s.name + "/" }

// marks returns what must be committed with the entries' rows: the position after them, and the writers that changed.
// It changes nothing, since the run may yet be undone.
func (p *partition) marks(entries []entry) []effect.Mark {
	s := p.source
	key := s.markPrefix() + strconv.Itoa(int(p.id))
	value, _ := json.Marshal(bookmark{
		position: entries[len(entries)-1].after(), Topic: s.config.Topic, Epochs: s.target.epochs,
		InitialPartitions: s.initialPartitions, Named: p.streams.named,
	})
	seqs := map[writerID][]byte{}
	for id := range p.unsaved {
		seqs[id] = nil // deletes the mark of a writer that has been forgotten
		if last, known := p.writers[id]; known {
			seqs[id] = elem.Bytes([]int64{last.seq, last.offset})
		}
	}
	for i := range entries {
		if e := &entries[i]; e.advancesSeq() {
			seqs[e.writer] = append(seqs[e.writer][:0], elem.Bytes([]int64{e.seq, e.offset})...)
		}
	}
	marks := []effect.Mark{{Key: key, Value: value}}
	for id, value := range seqs {
		marks = append(marks, effect.Mark{Key: key + "/" + strconv.FormatUint(uint64(id), 16), Value: value})
	}
	return marks
}

// restore loads the stored offsets. It drops them if they are for another topic, or if every table and variable
// that their rows went into is gone.
func (s *source) restore() error {
	marks := s.engine.Marks(s.markPrefix())
	for key, value := range marks {
		usable, err := s.restoreMark(strings.TrimPrefix(key, s.markPrefix()), value)
		if err != nil {
			return fmt.Errorf("stored offset %q: %w", key, err)
		}
		if !usable {
			s.log.Warn("the stored offsets are for another topic or an earlier table, so the source starts afresh")
			return s.startAfresh(marks)
		}
	}
	if len(marks) == 0 && s.target.episodes {
		return s.startAfresh(nil)
	}
	return nil
}

// restoreMark loads one mark, given its key without the source's prefix. It reports false for a stale bookmark.
func (s *source) restoreMark(key string, value []byte) (usable bool, err error) {
	number, writer, isWriter := strings.Cut(key, "/")
	id, err := strconv.ParseInt(number, 10, 32)
	if err != nil {
		return false, err
	}
	p := s.partition(int32(id))
	if isWriter {
		id, err := strconv.ParseUint(writer, 16, 64)
		if err != nil || len(value) != 16 {
			return false, fmt.Errorf("%d bytes, want a writer's 16", len(value))
		}
		numbers := unpack(value)
		p.writers[writerID(id)] = lastSeq{seq: numbers[0], offset: numbers[1]}
		return true, nil
	}
	var b bookmark
	if err := json.Unmarshal(value, &b); err != nil {
		return false, err
	}
	p.at, s.initialPartitions = b.position, b.InitialPartitions
	p.streams.named, p.streams.incomplete = b.Named, true
	return b.Topic == s.config.Topic && s.target.continues(b.Epochs), nil
}

// startAfresh deletes the stale marks, and puts a gap in all streams: the next records do not continue
// any rows that the tables already hold.
func (s *source) startAfresh(stale map[string][]byte) error {
	clear(s.partitions)
	s.initialPartitions = unknown
	var deletions []effect.Mark
	for key := range stale {
		deletions = append(deletions, effect.Mark{Key: key})
	}
	gap := []graph.Record{{Skip: true, GapAll: s.target.episodes}}
	_, _, err := s.target.program.Feed(context.Background(), gap, func(int) []effect.Mark { return deletions })
	return err
}
