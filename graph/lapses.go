package graph

import (
	"sync"
	"sync/atomic"
	"time"
)

// renewalTime is how soon after a timeout a client must ask again for that to count as the same wait.
const renewalTime = time.Second

// lapses remembers the waits that have just timed out. Clients make a long wait of several requests,
// and monitoring shows it as one.
type lapses struct {
	any atomic.Bool // whether there are some, which spares most requests the lock

	mu sync.Mutex
	// Each is kept for one or two periods of renewalTime. A process may have several sessions under one name.
	recent, older map[asker][]lapse
	turned        time.Time // when recent was last made older
}

type lapse struct{ since, ended time.Time }

// add notes that a wait has timed out. A client with no name cannot be known again.
func (l *lapses) add(a asker, since, now time.Time) {
	if a.client == "" {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.expire(now); l.recent == nil {
		l.recent = map[asker][]lapse{}
	}
	l.recent[a] = append(l.recent[a], lapse{since, now})
	l.any.Store(true)
}

// take returns the start of the wait that a new request goes on with, or now if there is none. It forgets that wait.
func (l *lapses) take(a asker, now time.Time) time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.expire(now)
	l.any.Store(len(l.recent)+len(l.older) > 0)
	for _, some := range []map[asker][]lapse{l.older, l.recent} {
		for len(some[a]) > 0 {
			first := some[a][0]
			if some[a] = some[a][1:]; len(some[a]) == 0 {
				delete(some, a)
			}
			if now.Sub(first.ended) <= renewalTime {
				return first.since
			}
		}
	}
	return now
}

func (l *lapses) expire(now time.Time) {
	if now.Sub(l.turned) > renewalTime {
		l.older, l.recent, l.turned = l.recent, nil, now
	}
}
