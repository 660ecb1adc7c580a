// Package ingest feeds the records of Kafka topics to tables and graphs.
//
// Each partition has a lane, whose broker.Reader fetches its messages, and which decodes those into
// entries. One goroutine merges the lanes' entries by timestamp and feeds them to the engine. Within each run, an
// attempt decides which records are duplicates (writers.go) and where streams have gaps (streams.go).
//
// The run that stores some records' rows also stores the offsets after them and all that the attempt has learned, as
// marks, and the journal keeps a run whole or not at all. So whenever the server crashes, it comes back with offsets
// that match its rows, and takes each record exactly once.
//
// Offsets are committed to Kafka only in a Kafka consumer group, to tell a partition's next owner where to start.
package ingest

import (
	"cmp"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
)

// Sources is a set of running sources.
type Sources struct {
	byName  map[string]*source
	running sync.WaitGroup
	close   func() error
}

// New checks the sources and starts them. It does not wait for a broker: errors show in Status.
// Their tables and graphs must exist, and cannot be removed until Close.
func New(engine *graph.Engine, sources map[string]Source, options Options) (*Sources, error) {
	options.Logger = cmp.Or(options.Logger, slog.Default())
	options.MaxBody = cmp.Or(options.MaxBody, 256<<20)
	options.timing = cmp.Or(options.timing, defaultTiming)
	options.bounds = cmp.Or(options.bounds, defaultBounds)
	all := &Sources{byName: map[string]*source{}}
	all.close = sync.OnceValue(all.shutDown)
	for _, name := range slices.Sorted(maps.Keys(sources)) {
		s, err := openSource(engine, name, sources[name], options)
		if err != nil {
			return nil, errors.Join(fault.Invalid.Errorf("source %q: %w", name, err), all.Close())
		}
		all.byName[name] = s
	}
	for name, s := range all.byName {
		if err := s.restore(); err != nil {
			return nil, errors.Join(fault.CodeOf(err).Errorf("source %q: %w", name, err), all.Close())
		}
	}
	introduceSiblings(all.byName)
	if options.CheckOnly {
		return all, nil
	}
	for _, s := range all.byName {
		all.running.Go(s.read)
	}
	return all, nil
}

// Names returns the sources' names, sorted.
func (s *Sources) Names() []string { return slices.Sorted(maps.Keys(s.byName)) }

// Status returns a value that marshals to the JSON of GET /v1/sources/NAME, or false if there is no such source.
func (s *Sources) Status(name string) (any, bool) {
	source, ok := s.byName[name]
	if !ok {
		return nil, false
	}
	return source.status(), true
}

// Close stops the sources and hands their partitions back to their Kafka groups.
// Call it before the store and the engine close.
// An error means that a handoff failed, so another server may take some records again.
func (s *Sources) Close() error { return s.close() }

func (s *Sources) shutDown() error {
	for _, source := range s.byName {
		source.stop()
	}
	s.running.Wait()
	var errs []error
	for name, source := range s.byName {
		source.client.Close()
		source.target.release()
		if source.handoffErr != nil {
			errs = append(errs, fault.Unavailable.Errorf("source %q: %w", name, source.handoffErr))
		}
	}
	return errors.Join(errs...)
}
