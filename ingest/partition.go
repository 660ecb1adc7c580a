package ingest

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/replayring/replayring/graph"
)

// unknown stands for an offset or a count that has not been learned yet.
const unknown = -1

// partition is this server's state for one Kafka partition. It is kept while another server owns the partition.
type partition struct {
	source *source
	id     int32

	// Only the goroutine in read uses these.
	streams           streamMap
	unsaved           map[writerID]bool // writers whose marks the next commit must write or delete
	entries           []entry           // reused by each fetch, as is records
	records           []graph.Record
	deadLettersResume time.Time

	// That goroutine changes at and writers under mu, and reads them without it.
	mu      sync.Mutex
	at      position // everything before it is committed to the engine
	writers writers
	counts  counters
	health  health
}

// read feeds the partition to the target until ctx ends. committed is the Kafka group's offset, or nil without a group.
// One goroutine fetches while this one feeds, so at most two fetch results are in memory.
func (p *partition) read(ctx context.Context, committed *committedOffset) {
	p.seek(ctx, committed)
	r := &reader{client: p.source.client, partition: p.id, maxValue: p.source.options.MaxBody, at: p.at}
	results := make(chan *fetchResult)
	go p.fetchLoop(ctx, r, results)
	for f := range results {
		p.ingest(ctx, f.messages)
		f.release()
	}
}

// seek commits the position to start from: the later of the stored one and the Kafka group's, or else the one that
// the source's start names. Committing that at once keeps "latest" from skipping more records after a restart.
func (p *partition) seek(ctx context.Context, committed *committedOffset) {
	switch {
	case committed != nil && committed.Next > p.at.Next:
		// Another server has the records in between, so they are a gap here.
		p.mu.Lock()
		for id, last := range committed.writers {
			p.writers[id], p.unsaved[id] = last, true
		}
		p.mu.Unlock()
		p.ingest(ctx, []message{jumpTo(committed.Next, jump{last: committed.Last, gap: true})})
	case p.at.Next == unknown:
		which := kafka.FirstOffset
		if p.source.config.Start == startLatest && p.id < p.source.initialPartitions {
			which = kafka.LastOffset
		}
		for retry := new(backoff); ctx.Err() == nil; retry.wait(ctx) {
			offset, err := p.source.client.listOffset(ctx, p.id, which, readCommitted)
			if p.reportFetch(ctx, err); err == nil {
				p.ingest(ctx, []message{jumpTo(offset, jump{last: noFingerprint})})
				return
			}
		}
	}
}

// fetchLoop sends each fetch that has messages to results, which it closes when ctx ends or the source fails.
func (p *partition) fetchLoop(ctx context.Context, r *reader, results chan<- *fetchResult) {
	defer close(results)
	for retry := (backoff{}); ctx.Err() == nil; {
		f, err := r.read(ctx)
		if errors.Is(err, errReplaced) {
			p.source.fail(p.wrap(err))
			return
		}
		if p.reportFetch(ctx, err); err != nil {
			retry.wait(ctx)
			continue
		}
		retry = backoff{}
		p.setHealth(func(h *health) { h.end, h.fetched = f.end, true })
		if len(f.messages) == 0 || !p.send(ctx, f, results) {
			f.release()
		}
	}
}

// send reports false if ctx ended first. Nothing is fetched while it waits, so it polls the partition's end
// to keep the reported lag up to date.
func (p *partition) send(ctx context.Context, f *fetchResult, results chan<- *fetchResult) bool {
	for {
		select {
		case results <- f:
			return true
		case <-ctx.Done():
			return false
		case <-time.After(fetchWait):
			if end, err := p.source.client.listOffset(ctx, p.id, kafka.LastOffset, readUncommitted); err == nil {
				p.setHealth(func(h *health) { h.end = end })
			}
		}
	}
}

// wrap adds the topic and the partition to an error.
func (p *partition) wrap(err error) error {
	return fmt.Errorf("topic %q partition %d: %w", p.source.config.Topic, p.id, err)
}

// reportFetch puts the outcome of a request to the partition's leader in the status. err may be nil.
func (p *partition) reportFetch(ctx context.Context, err error) {
	if ctx.Err() != nil {
		return
	}
	if err != nil {
		p.source.report(p.wrap(err))
	}
	p.setHealth(func(h *health) { h.fetchFailed = err != nil })
}
