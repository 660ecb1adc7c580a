package ingest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"

	"github.com/replayring/replayring/internal/fault"
)

const (
	deadLetterBatchBytes = 512 << 10
	reasonBytes          = 1024
	// deadLetterTimeout is the longest that dead letters may hold up a partition. It allows for a change of leader.
	deadLetterTimeout = 5 * time.Second
	// deadLetterCooldown is how long dead letters are dropped, untried, after a timeout.
	deadLetterCooldown = 30 * time.Second
)

// reject logs entries that have a rejection, and sends their dead letters.
// That comes before their offsets are committed, so a crash can repeat a letter but not lose it.
func (p *partition) reject(ctx context.Context, rejected []*entry) {
	for _, e := range rejected {
		subject := fmt.Sprintf("offset %d is", e.Offset)
		if e.Jump != nil {
			subject = fmt.Sprintf("%d records up to offset %d are", e.Jump.Unreadable, e.Offset)
		}
		p.source.report(p.wrap(fmt.Errorf("%s rejected: %w", subject, e.rejection)))
	}
	if len(rejected) > 0 && p.source.config.DeadLetterTopic != "" {
		p.sendDeadLetters(ctx, rejected)
	}
}

// sendDeadLetters copies rejected records to the dead-letter topic. Those that it cannot deliver are counted.
func (p *partition) sendDeadLetters(ctx context.Context, letters []*entry) {
	s := p.source
	s.mu.Lock()
	resume := s.deadLettersResume
	s.mu.Unlock()
	for len(letters) > 0 && time.Now().After(resume) {
		n, size := 1, letters[0].deadLetterSize()
		for ; n < len(letters) && size+letters[n].deadLetterSize() <= deadLetterBatchBytes; n++ {
			size += letters[n].deadLetterSize()
		}
		if err := p.produceWithRetries(ctx, letters[:n]); ctx.Err() != nil {
			return
		} else if err != nil {
			s.report(fmt.Errorf("dead_letter_topic %q: %w", s.config.DeadLetterTopic, err))
			resume = time.Now().Add(deadLetterCooldown)
			break
		}
		letters = letters[n:]
	}
	if len(letters) > 0 {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.counts.Undelivered, s.deadLettersResume = s.counts.Undelivered+int64(len(letters)), resume
	}
}

// deadLetterSize estimates the bytes of the entry's dead letter.
func (e *entry) deadLetterSize() int {
	size := len(e.Key) + len(e.Value) + reasonBytes
	for _, header := range e.Headers {
		size += len(header.Key) + len(header.Value)
	}
	return size
}

// produceWithRetries tries until deadLetterTimeout, and then returns the first error.
func (p *partition) produceWithRetries(ctx context.Context, letters []*entry) error {
	ctx, cancel := context.WithTimeout(ctx, deadLetterTimeout)
	defer cancel()
	var first error
	for retry := new(backoff); ctx.Err() == nil; retry.wait(ctx) {
		err := p.produceLetters(ctx, letters, true)
		if err == nil {
			return nil
		}
		first = cmp.Or(first, err)
	}
	return cmp.Or(first, ctx.Err())
}

// produceLetters sends one batch. If the broker finds it too large, it sends the halves. If a single letter is too
// large, it sends that again with whole false, which leaves out the record's key, value and headers.
func (p *partition) produceLetters(ctx context.Context, letters []*entry, whole bool) error {
	records := make([]protocol.Record, len(letters))
	for i, e := range letters {
		records[i] = p.deadLetter(e, whole && e.ReadErr == nil && len(e.Value) == e.Size)
	}
	err := p.source.client.Produce(ctx, p.source.config.DeadLetterTopic, p.id, records, deadLetterTimeout)
	switch half := len(letters) / 2; {
	case !errors.Is(err, kafka.MessageSizeTooLarge) && !errors.Is(err, kafka.RecordListTooLarge) || !whole:
		return err
	case half > 0:
		return cmp.Or(p.produceLetters(ctx, letters[:half], true), p.produceLetters(ctx, letters[half:], true))
	}
	return p.produceLetters(ctx, letters, false)
}

// deadLetter copies the key and the value, since kafka-go may still be sending them after the request has timed out
// and the fetch's memory has been reused.
func (p *partition) deadLetter(e *entry, whole bool) protocol.Record {
	reason := e.rejection.Error()
	added := []protocol.Header{
		{Key: "replayring-reason", Value: []byte(strings.ToValidUTF8(reason[:min(len(reason), reasonBytes)], "?"))},
		{Key: "replayring-code", Value: []byte(fault.CodeOf(e.rejection))},
		{Key: "replayring-topic", Value: []byte(p.source.config.Topic)},
		{Key: "replayring-partition", Value: strconv.AppendInt(nil, int64(p.id), 10)},
		{Key: "replayring-offset", Value: strconv.AppendInt(nil, e.Offset, 10)},
	}
	if !whole {
		return protocol.Record{Headers: append(added, protocol.Header{Key: "replayring-omitted", Value: []byte(strconv.Itoa(e.Size))})}
	}
	return protocol.Record{
		Key:     protocol.NewBytes(slices.Clone(e.Key)),
		Value:   protocol.NewBytes(slices.Clone(e.Value)),
		Headers: slices.Concat(e.Headers, added),
	}
}
