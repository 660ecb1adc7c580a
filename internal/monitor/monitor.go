// Package monitor works out the statistics of tables, and the Prometheus metrics of a server.
package monitor

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
)

const (
	period         = 2 * time.Second
	keptRates      = 450 // a quarter of an hour
	priorityProbes = 2048
)

// Monitor keeps the history that tables do not keep themselves: their past rates.
type Monitor struct {
	engine *graph.Engine

	mu     sync.Mutex
	tables map[string]*past // by name
	timer  *time.Timer      // nil unless started
}

// past is one table's history. A table that is made again has a new epoch, and gets a new one.
type past struct {
	epoch  string
	at     time.Time // when counts were read
	counts inspect.Counts
	rates  []Rate
}

// Rate is the rows appended and sampled per second, in the period that ended at Time, in Unix seconds.
type Rate struct {
	Time     float64 `json:"time"`
	Appended float64 `json:"appended"`
	Sampled  float64 `json:"sampled"`
}

// Statistics describe a table's traffic and contents. Fields that do not apply to the table are left out of the JSON.
type Statistics struct {
	Epoch    string     `json:"epoch"`
	Rates    []Rate     `json:"rates"`
	Age      *Histogram `json:"age"`
	Priority *Histogram `json:"priority,omitzero"`
	*inspect.Episodes
}

// New returns a monitor. It does not use the engine until Start or Statistics is called.
func New(engine *graph.Engine) *Monitor { return &Monitor{engine: engine, tables: map[string]*past{}} }

// Start records the rates until Stop.
func (m *Monitor) Start() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.timer == nil {
		m.timer = time.AfterFunc(0, m.tick)
	}
}

// Stop ends the recording.
func (m *Monitor) Stop() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.timer != nil {
		m.timer.Stop()
		m.timer = nil
	}
}

func (m *Monitor) tick() {
	err := m.record(time.Now)
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.timer != nil && err == nil { // an engine that has failed or closed never comes back
		m.timer.Reset(period)
	}
}

// record adds a rate to every table, and forgets the tables that have gone.
func (m *Monitor) record(now func() time.Time) error {
	names := m.engine.Names(graph.Table)
	for _, name := range names {
		err := m.engine.Inspect(name, func(t inspect.Table) error {
			m.mu.Lock()
			defer m.mu.Unlock()
			m.pastOf(name, t).add(now(), t.Counts())
			return nil
		})
		if err != nil && !errors.Is(err, fault.NotFound) {
			return err
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	maps.DeleteFunc(m.tables, func(name string, _ *past) bool {
		_, exists := slices.BinarySearch(names, name)
		return !exists
	})
	return nil
}

// pastOf returns a table's history, which it makes on first use. The caller holds mu.
func (m *Monitor) pastOf(name string, t inspect.Table) *past {
	if p := m.tables[name]; p == nil || p.epoch != t.Epoch() {
		m.tables[name] = &past{epoch: t.Epoch()}
	}
	return m.tables[name]
}

func (p *past) add(now time.Time, counts inspect.Counts) {
	if seconds := now.Sub(p.at).Seconds(); !p.at.IsZero() && seconds > 0 {
		p.rates = append(newest(p.rates, keptRates-1), Rate{
			Time:     float64(now.UnixMilli()) / 1000,
			Appended: float64(counts.Appended-p.counts.Appended) / seconds,
			Sampled:  float64(counts.Sampled-p.counts.Sampled) / seconds,
		})
	}
	p.at, p.counts = now, counts
}

func newest[T any](values []T, n int) []T { return values[max(len(values)-n, 0):] }

// Statistics returns a table's statistics. It holds the table's lock to read a few thousand values, at most.
func (m *Monitor) Statistics(name string) (s Statistics, err error) {
	var (
		counts           inspect.Counts
		ages, priorities []float64
	)
	err = m.engine.Inspect(name, func(t inspect.Table) error {
		counts, ages, priorities, s.Episodes = t.Counts(), t.Ages(), t.Priorities(priorityProbes), t.Episodes()
		m.mu.Lock()
		defer m.mu.Unlock()
		p := m.pastOf(name, t)
		s.Epoch, s.Rates = p.epoch, append([]Rate{}, p.rates...)
		return nil
	})
	if err != nil {
		return s, err
	}
	s.Age = evenHistogram(ages, counts.Appended-counts.Oldest)
	if priorities != nil {
		s.Priority = logHistogram(priorities)
	}
	return s, nil
}
