package ingest

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// state is how a source or a partition is doing, from best to worst. A source shows the worst of its own and
// its partitions'.
type state int

const (
	running   state = iota
	starting        // nothing has been fetched yet, or the Kafka group is rebalancing
	paused          // the target is holding records back
	rejecting       // nothing that it reads is accepted
	retrying
	failed
)

func (s state) MarshalText() ([]byte, error) {
	return []byte([...]string{"running", "starting", "paused", "rejecting", "retrying", "failed"}[s]), nil
}

const (
	// pausedAfter is how long a record waits for its target before the partition shows as paused.
	pausedAfter = 250 * time.Millisecond
	// rejectingAfter is how many records in a row a source must reject to show that, unless it has never accepted one.
	rejectingAfter = 10
	// A source logs at most logBurst errors in each logPeriod.
	logBurst  = 20
	logPeriod = 10 * time.Second
)

// status is the reply to GET /v1/sources/NAME.
type status struct {
	Name  string `json:"name"`
	Topic string `json:"topic"`
	Table string `json:"table,omitempty"`
	Graph string `json:"graph,omitempty"`
	Group string `json:"group,omitempty"`
	State state  `json:"state"`
	counters
	Lag        int64             `json:"lag"`
	LastError  string            `json:"last_error"`
	Waiting    string            `json:"waiting,omitempty"`
	Partitions []partitionStatus `json:"partitions"`
}

type partitionStatus struct {
	Partition int32 `json:"partition"`
	State     state `json:"state"`
	Offset    int64 `json:"offset"`
	Lag       int64 `json:"lag"`
}

// counters count from the start of the process.
type counters struct {
	Rows        int64 `json:"rows"`
	Refused     int64 `json:"refused"` // rows, by their groups
	Records     int64 `json:"records"`
	Rejected    int64 `json:"rejected"`
	Duplicates  int64 `json:"duplicates"`
	Lost        int64 `json:"lost"`
	Undelivered int64 `json:"undelivered"`
}

func (c *counters) add(more counters) {
	c.Rows += more.Rows
	c.Refused += more.Refused
	c.Records += more.Records
	c.Rejected += more.Rejected
	c.Duplicates += more.Duplicates
	c.Lost += more.Lost
	c.Undelivered += more.Undelivered
}

// health is how the reading of a partition is going. It is reset each time the partition is assigned to this server.
type health struct {
	owned       bool  // this server is reading the partition
	fetched     bool  // a fetch has succeeded
	fetchFailed bool  // the last request to the leader failed
	end         int64 // the partition's high watermark
}

func (p *partition) setHealth(change func(*health)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	change(&p.health)
}

func (h *health) state() state {
	switch {
	case h.fetchFailed:
		return retrying
	case !h.fetched:
		return starting
	}
	return running
}

// feeding is how the target is taking a source's records.
type feeding struct {
	since  time.Time // when the next record began to wait for the target, or zero
	failed bool      // the engine has refused it, and not as back-pressure
	reason error     // the error of its last attempt, or nil
}

func (f feeding) state() state {
	switch {
	case f.failed:
		return retrying
	case !f.since.IsZero() && time.Since(f.since) > pausedAfter:
		return paused
	}
	return running
}

func (s *source) setFeeding(to feeding) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.feeding = to
}

func (s *source) status() status {
	waiting := s.engine.WhyWaiting(s.clientName()) // it may lock a table, so s.mu must be free
	s.mu.Lock()
	defer s.mu.Unlock()
	c, accepted := s.config, false
	all := status{
		Name: s.name, Topic: c.Topic, Table: c.Table, Graph: c.Graph, Group: c.Group,
		State: s.state, counters: s.counts, LastError: s.lastError, Partitions: []partitionStatus{},
	}
	for _, id := range slices.Sorted(maps.Keys(s.partitions)) {
		p := s.partitions[id]
		p.mu.Lock()
		if accepted = accepted || p.accepted; p.health.owned {
			one := partitionStatus{Partition: p.id, State: p.health.state(), Offset: p.at.Next, Lag: max(p.health.end-max(p.at.Next, 0), 0)}
			if s.state == failed {
				one.State = failed
			} else if one.Lag > 0 {
				one.State = max(one.State, s.feeding.state())
			}
			all.Partitions, all.State, all.Lag = append(all.Partitions, one), max(all.State, one.State), all.Lag+one.Lag
		}
		p.mu.Unlock()
	}
	if waiting = cmp.Or(waiting, s.feeding.reason); waiting != nil && s.feeding.state() == paused {
		all.Waiting = waiting.Error()
	}
	if all.State = max(all.State, s.feeding.state()); s.rejectedLast >= rejectingAfter || s.rejectedLast > 0 && !accepted {
		all.State = max(all.State, rejecting)
	}
	return all
}

// knownPartitions returns all that the source has a state for.
func (s *source) knownPartitions() map[int32]*partition {
	s.mu.Lock()
	defer s.mu.Unlock()
	return maps.Clone(s.partitions)
}

func (s *source) setState(to state) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state != failed {
		s.state = to
	}
}

// report makes err the status's last error. It logs it too, unless it repeats the last one or logBurst is used up.
func (s *source) report(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state == failed {
		return
	}
	if time.Since(s.logSince) > logPeriod {
		s.logSince, s.logged = time.Now(), 0
	}
	text := err.Error()
	switch {
	case text == s.lastError && s.logged > 0:
	case s.logged < logBurst:
		s.log.Warn("trouble in a source", "error", text, "unlogged", s.unlogged)
		s.logged, s.unlogged = s.logged+1, 0
	default:
		s.unlogged++
	}
	s.lastError = text
}

// fail keeps the source from reading until it is revived.
func (s *source) fail(err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state != failed {
		s.state, s.lastError = failed, err.Error()
		s.log.Error("a source has stopped", "error", s.lastError)
	}
}

func (s *source) hasFailed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state == failed
}

func (s *source) revive() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.state, s.rejectedLast = starting, 0
}
