package monitor

import (
	"cmp"
	"encoding/json"
	"errors"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/local"
)

// State is what a scrape reads of a server.
type State struct {
	Engine  *graph.Engine  // nil unless the server is ready
	Sources []any          // each marshals to a source's status
	Store   *inspect.Store // nil without a data directory
	Shared  local.Usage
}

type collector func() State

// Describe sends nothing. That makes the collector unchecked, so its metrics may differ from one scrape to the next.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(metrics chan<- prometheus.Metric) {
	state, out := c(), output{metrics: metrics}
	out.add("ready", "1 if the server is serving.", indicator(state.Engine != nil))
	out.add("shared_memory_sessions", "Sessions of clients on this machine.", float64(state.Shared.Sessions))
	out.add("shared_memory_bytes", "Memory shared with clients on this machine.", float64(state.Shared.Bytes))
	if state.Engine != nil {
		out.engine(state.Engine)
	}
	for _, status := range state.Sources {
		out.check(out.source(status))
	}
	if s := state.Store; s != nil {
		out.add("store_log_bytes", "Bytes of log that a restart would replay.", float64(s.LogBytes))
		out.add("store_unsynced_seconds", "Time since all changes were last known to be on disk.", s.Unsynced.Seconds())
		out.add("store_snapshots_total", "Snapshots taken.", float64(s.Snapshots))
		out.add("store_snapshot_failures_total", "Snapshots that failed.", float64(s.Failed))
		out.add("store_snapshot_bytes", "Size of the current snapshot.", float64(s.SnapshotBytes))
		out.add("store_snapshot_seconds", "Time that this process's last snapshot took.", s.SnapshotTook.Seconds())
	}
}

// output sends metrics that have some labels in common.
type output struct {
	metrics        chan<- prometheus.Metric
	labels, values []string
}

func (o output) with(label, value string) output {
	n := len(o.labels)
	return output{o.metrics, append(o.labels[:n:n], label), append(o.values[:n:n], value)}
}

// add sends a counter if the name ends in _total, and otherwise a gauge.
func (o output) add(name, help string, value float64) {
	kind := prometheus.GaugeValue
	if strings.HasSuffix(name, "_total") {
		kind = prometheus.CounterValue
	}
	o.metrics <- prometheus.MustNewConstMetric(prometheus.NewDesc("replayring_"+name, help, o.labels, nil), kind, value, o.values...)
}

// check sends an error as an invalid metric, which the handler logs. It ignores a table that was removed during the scrape.
func (o output) check(err error) {
	if err != nil && !errors.Is(err, fault.NotFound) {
		o.metrics <- prometheus.NewInvalidMetric(prometheus.NewInvalidDesc(err), err)
	}
}

func (o output) engine(e *graph.Engine) {
	memory, onDisk := e.Reserved()
	o.add("reserved_bytes", "Memory reserved by all tables and variables.", float64(memory))
	o.add("reserved_disk_bytes", "Size of the files of all tables on disk.", float64(onDisk))
	waiters, _ := e.SomeWaiters(0, func(graph.Kind, string) bool { return true })
	o.add("waiters", "Requests that are waiting.", float64(waiters))
	for _, kind := range graph.Kinds {
		o.with("kind", string(kind)).add("definitions", "Tables, variables and graphs that exist.", float64(len(e.Names(kind))))
	}
	for _, name := range e.Names(graph.Table) {
		o.check(o.with("table", name).table(e, name))
	}
}

func (o output) table(e *graph.Engine, name string) error {
	description, err := e.Describe(graph.Table, name)
	var t struct {
		buffer.Figures
		Capacity, Bytes float64
		DiskBytes       float64 `json:"disk_bytes"`
	}
	if err := cmp.Or(err, json.Unmarshal(description.JSON, &t)); err != nil {
		return err
	}
	o.add("table_rows", "Rows held.", float64(t.Size))
	o.add("table_ready_rows", "Rows that a draw can start at.", float64(t.Ready))
	o.add("table_capacity_rows", "Rows that the table can hold.", t.Capacity)
	o.add("table_bytes", "Memory reserved, on all devices.", t.Bytes)
	o.add("table_disk_bytes", "Size of the table's file, which is 0 unless it is on disk.", t.DiskBytes)
	o.add("table_appended_rows_total", "Rows appended.", float64(t.Appended))
	o.add("table_sampled_rows_total", "Draws made; a window is one.", float64(t.Sampled))
	o.add("table_evicted_early_rows_total", "Rows that went because a ring of frames or an axis was full.", float64(t.EvictedEarly))
	o.add("table_waiters", "Requests that wait on the table.", float64(t.Waiting))
	if t.Mass != nil {
		o.add("table_priority_mass", "Sum over the rows of (priority + epsilon)^alpha.", *t.Mass)
	}
	if t.Balance != nil {
		o.add("table_rate_limit_balance", "Draws that are due under the rate limit.", *t.Balance)
	}
	return o.flow(description.JSON)
}

// flow sends the figures of a table's axes, consumers, groups and dropped rows.
func (o output) flow(description []byte) error {
	var t struct {
		Ragged    map[string]struct{ Used, Capacity float64 }
		Consumers map[string]struct{ Available, Leased, Finished, Expired float64 }
		Dropped   map[string]float64
		Groups    *struct {
			Open, Sealed, Live, Dropped float64
			MaxOpen                     *float64 `json:"max_open"`
			OldestOpen                  float64  `json:"oldest_open"`
		}
	}
	if err := json.Unmarshal(description, &t); err != nil {
		return err
	}
	for reason, rows := range t.Dropped {
		o.with("reason", reason).add("table_dropped_rows_total", "Rows dropped, by reason.", rows)
	}
	for name, axis := range t.Ragged {
		o := o.with("axis", name)
		o.add("axis_steps", "Steps that an axis holds; a string's are bytes.", axis.Used)
		o.add("axis_capacity_steps", "Steps that an axis can hold.", axis.Capacity)
	}
	for name, consumer := range t.Consumers {
		o := o.with("consumer", name)
		o.add("consumer_available", "Rows, windows or groups that a consume could get now.", consumer.Available)
		o.add("consumer_leased", "Rows, windows or groups that are out on a lease.", consumer.Leased)
		o.add("consumer_finished_total", "Rows, windows or groups finished.", consumer.Finished)
		o.add("consumer_expired_total", "Leases that ran out.", consumer.Expired)
	}
	if g := t.Groups; g != nil {
		o.add("groups_open", "Groups that are open.", g.Open)
		o.add("groups_sealed", "Sealed groups in the table.", g.Sealed)
		o.add("groups_live", "Groups that are open, or sealed and not finished by a consumer that holds.", g.Live)
		o.add("groups_dropped_total", "Groups dropped.", g.Dropped)
		o.add("groups_oldest_open_seconds", "Age of the oldest open group.", g.OldestOpen)
		if g.MaxOpen != nil {
			o.add("groups_max_open", "Groups that may be live at once.", *g.MaxOpen)
		}
	}
	return nil
}

// source reads a status through its JSON, since this package may not import ingest.
func (o output) source(status any) error {
	var s struct {
		Name, State                                                     string
		Rows, Records, Rejected, Duplicates, Lost, Undelivered, Refused float64
		Partitions                                                      []struct{ Partition, Lag int }
	}
	text, err := json.Marshal(status)
	if err := cmp.Or(err, json.Unmarshal(text, &s)); err != nil {
		return err
	}
	o = o.with("source", s.Name)
	o.add("source_rows_total", "Rows appended.", s.Rows)
	o.add("source_refused_rows_total", "Rows that their group refused.", s.Refused)
	o.add("source_undelivered_total", "Dead letters that could not be delivered.", s.Undelivered)
	for outcome, n := range map[string]float64{"accepted": s.Records, "rejected": s.Rejected, "duplicate": s.Duplicates, "lost": s.Lost} {
		o.with("outcome", outcome).add("source_records_total", "Records, by what became of them.", n)
	}
	for _, state := range []string{"running", "starting", "paused", "rejecting", "retrying", "failed"} {
		o.with("state", state).add("source_state", "1 for the state that the source is in.", indicator(state == s.State))
	}
	for _, p := range s.Partitions {
		o.with("partition", strconv.Itoa(p.Partition)).add("source_lag_records", "Offsets that are still to be taken.", float64(p.Lag))
	}
	return nil
}

func indicator(set bool) float64 {
	if set {
		return 1
	}
	return 0
}
