package ingest

import (
	"fmt"
	"sync"
)

// siblings are the sources that append to a table with episodes that another source writes too. Streams belong to
// the table, so two topics whose keys are alike would otherwise have their rows joined.
//
// A source that shares no table has one of its own, which lists no sources.
type siblings struct {
	sync.Mutex // held to change any of their streams, and to read another's
	sources    []*source
	records    int64 // the latest serial number that one of them has given a record
}

func introduceSiblings(all map[string]*source) {
	shared := new(siblings)
	for _, s := range all {
		for _, other := range all {
			if s != other && s.sharesEpisodesWith(other) && s.siblings != shared {
				s.siblings, shared.sources = shared, append(shared.sources, s)
			}
		}
	}
}

func (s *source) sharesEpisodesWith(other *source) bool {
	return s.target.episodes && other.target.episodes && shareAny(s.target.opened, other.target.opened)
}

// siblingHasFed reports whether another source may have fed a stream since this one's record with a serial number.
func (a *attempt) siblingHasFed(id, serial int64) bool {
	for _, other := range a.siblings.sources {
		if s := other.streams.values[id]; other != a.source && s != nil && s.seenIn >= serial && a.sharesEpisodesWith(other) {
			if s.seenIn > 0 {
				a.warn(func() error {
					return fmt.Errorf("source %q feeds stream %d too, so their rows are not joined: use other keys or another _stream in each topic", other.name, id)
				})
			}
			return true
		}
	}
	return false
}
