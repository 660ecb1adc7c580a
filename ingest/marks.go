package ingest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kbin"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/ingest/internal/broker"
	"github.com/replayring/replayring/internal/effect"
)

// This file has the marks that a source commits with its rows. docs/reference/formats.md describes them.

// bookmark is a partition's stored position, with enough context to tell whether it still applies after a restart.
type bookmark struct {
	broker.Position
	Topic             string     `json:"topic"`
	Epochs            []string   `json:"epochs"` // of the tables and variables that the rows went into
	InitialPartitions int32      `json:"original"`
	Untried           bool       `json:"untried,omitzero"` // no record has been accepted
	Gaps              gapNumbers `json:"gaps,omitzero"`
	Rewinds           int64      `json:"rewinds,omitzero"`
}

func markPrefix(source string) string { return "source/" + source + "/" }

func (s *source) markPrefix() string { return markPrefix(s.name) }

func (p *partition) markKey() string { return p.source.markPrefix() + strconv.Itoa(int(p.id)) }

func (p *partition) bookmark() effect.Mark {
	s := p.source
	value, _ := json.Marshal(bookmark{p.pending.stored, s.config.Topic, s.target.epochs, s.initialPartitions, !p.pending.accepted, p.pending.gaps, p.pending.rewinds})
	return effect.Mark{Key: p.markKey(), Value: value}
}

func hex[T ~int64 | ~uint64](n T) string { return strconv.FormatUint(uint64(n), 16) }

// forgetAll leaves the source as if it had never read anything.
func (s *source) forgetAll() {
	s.partitions, s.initialPartitions = map[int32]*partition{}, unknown
	s.streams = newLedger[int64, *stream](func(id int64) string { return s.markPrefix() + "stream/" + hex(id) })
	s.findHomes()
	s.histories = newLedger[struct{}, history](func(struct{}) string { return s.markPrefix() + "history" })
	s.unread = newLedger[int32, unreadUntil](func(id int32) string { return s.markPrefix() + "unread/" + hex(int64(id)) })
}

func (s *source) newPartition(id int32) *partition {
	p := &partition{source: s, id: id, progress: progress{at: nowhere, stored: nowhere}}
	key := p.markKey()
	p.writers.sparePages = s.options.bounds.sparePages
	p.writers.all = newLedger[writerID, writer](func(id writerID) string { return key + "/" + hex(id) })
	p.writers.pages = newLedger[pageKey, page](func(k pageKey) string { return key + "/" + hex(k.writer) + "/" + hex(k.from) })
	p.rejectedKeys = newLedger[int64, gapNumber](func(hash int64) string { return key + "/rejected/" + hex(hash) })
	return p
}

// restore loads the marks. It drops them if they are for another topic, or if every table and variable
// that their rows went into is gone.
func (s *source) restore() error {
	marks := s.engine.Marks(s.markPrefix())
	delete(marks, s.markPrefix()+renamingKey)             // the target has read it
	for _, key := range slices.Sorted(maps.Keys(marks)) { // a writer comes before its pages
		err := s.restoreMark(strings.Split(strings.TrimPrefix(key, s.markPrefix()), "/"), marks[key])
		if errors.Is(err, errStale) {
			s.log.Warn("the stored offsets are for another topic or an earlier table, so the source starts afresh")
			return s.startAfresh(marks)
		} else if err != nil {
			return fmt.Errorf("stored offset %q: %w", key, err)
		}
	}
	if s.findHomes(); len(marks) == 0 && s.target.episodes {
		return s.startAfresh(nil)
	}
	return nil
}

var errStale = errors.New("the bookmark no longer applies")

// restoreMark loads one mark, given the parts of its key after the source's name.
func (s *source) restoreMark(key []string, value []byte) error {
	in := &kbin.Reader{Src: value}
	last, notHex := strconv.ParseUint(key[len(key)-1], 16, 64)
	switch key[0] {
	case "history":
		s.histories.values[struct{}{}] = decodeHistory(in)
		return in.Complete()
	case "unread":
		s.unread.values[int32(last)] = unreadUntil(in.Varlong())
		return errors.Join(notHex, in.Complete())
	case "stream":
		s.streams.values[int64(last)] = decodeStream(in)
		return errors.Join(notHex, in.Complete())
	}
	id, err := strconv.ParseInt(key[0], 10, 32)
	if err != nil {
		return err
	}
	switch p := s.partition(int32(id)); {
	case len(key) == 1:
		return p.restoreBookmark(value)
	case len(key) == 2:
		p.writers.all.values[writerID(last)] = decodeWriter(in)
	case key[1] == "rejected":
		p.rejectedKeys.values[int64(last)] = gapNumber(in.Varlong())
	default:
		writer, _ := strconv.ParseUint(key[1], 16, 64)
		err = p.writers.restorePage(pageKey{writerID(writer), int64(last)}, decodePage(in))
	}
	return errors.Join(err, notHex, in.Complete())
}

func (p *partition) restoreBookmark(value []byte) error {
	var b bookmark
	if err := json.Unmarshal(value, &b); err != nil {
		return err
	}
	p.progress, p.source.initialPartitions = progress{at: b.Position, stored: b.Position, accepted: !b.Untried, gaps: b.Gaps, rewinds: b.Rewinds}, b.InitialPartitions
	if b.Topic != p.source.config.Topic || !p.source.target.continues(b.Epochs) {
		return errStale
	}
	return nil
}

func (ws writers) restorePage(key pageKey, holes page) error {
	w, known := ws.all.values[key.writer]
	if !known {
		return errors.New("its writer is missing")
	}
	i, _ := slices.BinarySearch(w.pages, key.from)
	w.pages = slices.Insert(w.pages, i, key.from)
	ws.all.values[key.writer], ws.pages.values[key] = w, holes
	return nil
}

// startAfresh deletes the stale marks, and puts a gap in all streams: the next records do not continue
// any rows that the tables already hold.
func (s *source) startAfresh(stale map[string][]byte) error {
	s.forgetAll()
	var deletions []effect.Mark
	for key := range stale {
		deletions = append(deletions, effect.Mark{Key: key})
	}
	gap := func(f graph.Feeding, _ int) error { f.CutAll(); return nil }
	_, _, err := s.target.program().Feed(context.Background(), 1, gap, func(graph.Feeding) []effect.Mark { return deletions })
	return err
}
