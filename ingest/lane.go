package ingest

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/segmentio/kafka-go"

	"github.com/replayring/replayring/ingest/internal/broker"
)

// laneLoads is one load each for fetching, decoding and feeding.
const laneLoads = 3

// lane fetches and decodes one partition's records, ahead of the merge. Its loads go back and forth between them,
// which bounds the memory.
type lane struct {
	*partition
	empty, full chan *load
	wake        chan<- struct{}
	outage      outage
}

// load is the entries of one fetch, which may be none.
type load struct {
	entries []entry
	fetched *broker.FetchResult // whose memory they share; may be nil
	more    bool                // the partition has more records, which are about to be fetched
}

func newLane(p *partition, wake chan<- struct{}) *lane {
	l := &lane{partition: p, empty: make(chan *load, laneLoads), full: make(chan *load, laneLoads), wake: wake}
	for range laneLoads {
		l.empty <- new(load)
	}
	return l
}

// run goes on until ctx ends. It returns an error if the partition's offsets no longer mean what they did.
func (l *lane) run(ctx context.Context) error {
	fetched := make(chan *load, cap(l.full))
	var decoding sync.WaitGroup
	defer decoding.Wait()
	defer close(fetched)
	decoding.Go(func() { // apart, so that the next fetch does not wait for it
		for next := range fetched {
			l.deliver(ctx, next)
		}
	})
	r := l.source.newReader(l.id, l.position())
	defer r.Close()
	for retry := (backoff{}); ; {
		next := l.awaitEmpty(ctx)
		if next == nil {
			return nil
		}
		fill := l.fetch
		if r.At.Next == unknown {
			fill = l.start
		}
		err := fill(ctx, r, next)
		if errors.Is(err, broker.ErrReplaced) {
			return l.wrap(err)
		}
		if ctx.Err() == nil {
			l.noteOutcome(err)
		}
		if fetched <- next; err == nil {
			retry = backoff{}
		} else {
			retry.wait(ctx)
		}
	}
}

// awaitEmpty returns nil if ctx ends first. Nothing is fetched while it waits, so it polls the partition's end
// to keep the reported lag up to date.
func (l *lane) awaitEmpty(ctx context.Context) *load {
	for ctx.Err() == nil {
		select {
		case empty := <-l.empty:
			return empty
		case <-ctx.Done():
		case <-time.After(broker.FetchWait):
			if end, err := l.source.client.HighWatermark(ctx, l.id); err == nil {
				l.setHealth(func(h *health) { h.end = end })
			}
		}
	}
	return nil
}

// start moves to where the source's start says. Storing that at once keeps "latest" from skipping more records
// after a restart.
func (l *lane) start(ctx context.Context, r *broker.Reader, into *load) error {
	which := kafka.FirstOffset
	if l.source.config.Start == startLatest && l.id < l.source.initialPartitions {
		which = kafka.LastOffset
	}
	at, err := r.Locate(ctx, which)
	if err == nil {
		r.At, into.more = at, true
		into.entries = append(into.entries, *l.moveTo(at, broker.Jump{}, (*attempt).noteUnread))
	}
	return err
}

func (l *lane) fetch(ctx context.Context, r *broker.Reader, into *load) error {
	f, err := r.Read(ctx)
	if err != nil {
		return err
	}
	l.setHealth(func(h *health) { h.end, h.fetched = f.End, true })
	into.fetched, into.more = f, len(f.Messages) > 0 && f.Next < f.End
	return nil
}

// deliver decodes a load's messages, rejects those that it cannot, and hands it to the merge.
func (l *lane) deliver(ctx context.Context, next *load) {
	if next.fetched != nil {
		next.entries = l.decode(next.entries, next.fetched.Messages)
	}
	var rejected []*entry
	for i := range next.entries {
		if e := &next.entries[i]; e.rejection != nil {
			rejected = append(rejected, e)
		}
	}
	l.reject(ctx, rejected)
	l.full <- next
	select {
	case l.wake <- struct{}{}:
	default:
	}
}

// noteOutcome puts the outcome of a request to the partition's leader in the status. err may be nil.
func (l *lane) noteOutcome(err error) {
	serious := l.outage.serious(err, l.source.options.timing.grace)
	if serious {
		l.source.report(l.wrap(err))
	}
	l.setHealth(func(h *health) { h.fetchFailed = serious })
}

// giveBack is for a load whose entries have all been fed.
func (l *lane) giveBack(done *load) {
	if clear(done.entries); done.fetched != nil {
		done.fetched.Release()
	}
	*done = load{entries: done.entries[:0]}
	l.empty <- done
}
