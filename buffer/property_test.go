package buffer_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/go-json-experiment/json"

	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// trial puts one random table, "t", and its model through the same random history.
type trial struct {
	model
	*graphtest.Rig
	t       *testing.T
	device  device.Device
	journal *graphtest.Journal
	clock   *graphtest.Clock
	random  *rand.Rand
	frames  int               // the capacity of the ring of frames; 0 for none
	tight   bool              // whether that ring may be too small for the rows
	cramped bool              // whether a ragged axis may be
	limited bool              // whether the table has a rate limit
	streams int               // how many there are
	stacks  map[int][]float64 // each stream's latest
	numbers map[int]int       // each stream's latest _step
	seen    map[string]int    // how often each event has come up
	states  map[any]any       // see stateOf
}

// newTrial chooses the settings of a random table.
func newTrial(t *testing.T, dev device.Device, random *rand.Rand) *trial {
	tr := &trial{t: t, device: dev, random: random, stacks: map[int][]float64{}, numbers: map[int]int{}, seen: map[string]int{}, states: map[any]any{}}
	tr.choose()
	return tr
}

// create starts an engine, and makes the table.
func (tr *trial) create(definition object) {
	tr.start()
	text := toJSON(definition)
	tr.t.Log(text)
	tr.Make("table/t", text)
}

// feature adds something to every trial, from a file model_NAME_test.go. Any hook may be nil.
// Hooks take their random numbers from the trial, and never let the order of a map decide.
type feature struct {
	// events are keys of trial.seen. The test fails unless each comes up often enough.
	events []string
	// without are events that no trial with this feature can have. It must meet all other features.
	without []string
	// choose picks the feature's settings, after the table's other ones and before the table is made.
	choose func(tr *trial)
	// define puts the settings into a definition, which has these fields. It picks nothing.
	define func(tr *trial, table, fields object)
	// batch may change new rows, and the columns that will be sent. The rows may never be stored.
	batch func(tr *trial, rows []row, columns map[string][]any)
	// appended follows each append that the table and the model have taken.
	appended func(tr *trial)
	// actions are what a step may do now. Each leaves the table and the model in agreement.
	actions func(tr *trial) []func()
	// compare follows each step, and only reads.
	compare func(tr *trial)
}

// features is filled by each file's init, and so in the order of the files' names.
var features []feature

// stateOf returns a trial's one value of a type, in which a feature keeps what it must. It starts as zero.
func stateOf[T any](tr *trial) *T {
	key := (*T)(nil)
	if tr.states[key] == nil {
		tr.states[key] = new(T)
	}
	return tr.states[key].(*T)
}

func TestTablesAgreeWithASlowModel(t *testing.T) {
	seen := runTrials(t, 240, func(tr *trial) {
		tr.create(tr.definition())
		for range 50 {
			tr.act()
			tr.compare()
		}
	})
	if seen != nil {
		checkEvents(t, seen)
		checkMixing(t, features, seen, "episodes", "window", "removal", "undone", "restart")
	}
}

// runTrials returns the events of each trial, or nil if some did not pass: they failed, were thinned out, or -run picked a seed.
func runTrials(t *testing.T, trials int, run func(*trial)) (seen []map[string]int) {
	dev := devicetest.Device(t)
	for seed := range uint64(trials / thinning) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			tr := newTrial(t, dev, rand.New(rand.NewPCG(seed, 0)))
			run(tr)
			seen = append(seen, tr.seen)
		})
	}
	if len(seen) < trials {
		return nil
	}
	return seen
}

// act does one thing at random to the table and to the model.
func (tr *trial) act() {
	actions := []func(){
		tr.appendRows, tr.appendRows, tr.appendRows, tr.appendRows, tr.sample, tr.sample, tr.sample, tr.sample,
		tr.update, tr.removeRows, tr.gap, tr.separateRows, tr.failedGraph, tr.refusedByJournal, tr.seldom(tr.clear), tr.seldom(tr.restart), tr.seldom(tr.rewind),
		tr.seldom(func() {
			tr.restartFromBusyDump(tr.appendRows, tr.appendRows, tr.removeRows, tr.gap, tr.separateRows, tr.refusedByJournal)
		}),
	}
	for _, f := range features {
		if f.actions != nil {
			actions = append(actions, f.actions(tr)...)
		}
	}
	pick(tr.random, actions...)()
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (tr *trial) chance(n int) bool { return tr.random.IntN(n) == 0 }

func (tr *trial) seldom(action func()) func() {
	return func() {
		if tr.chance(3) {
			action()
		}
	}
}

// choose picks the table's settings.
func (tr *trial) choose() {
	tr.model = model{
		capacity: pick(tr.random, 1, 3, 8, 13, 40, 70), kind: pick(tr.random, "uniform", "uniform", "prioritized", "prioritized", "fifo"),
		alpha: pick(tr.random, 1, 0.5), episodes: !tr.chance(5), maxPriority: 1, extra: map[string]int{},
	}
	tr.streams = pick(tr.random, 1, 3, 3, 9)
	if tr.chooseEviction(); tr.kind != "fifo" && tr.episodes && !tr.chance(3) {
		tr.length, tr.stride, tr.ends = pick(tr.random, 1, 2, 3, 3, 4), 1+tr.random.IntN(3), pick(tr.random, "stop", "pad", "cross")
		tr.capacity = max(tr.capacity, pick(tr.random, tr.length, 13, 40)) // or else most tables would seldom hold a window
	}
	for _, f := range features {
		if f.choose != nil {
			f.choose(tr)
		}
	}
}

// object is a JSON object.
type object = map[string]any

// definition returns the table's definition, as the settings are now.
func (tr *trial) definition() object {
	fields := object{
		"x": object{"dtype": "int16"}, "reward": object{"dtype": "float32"}, "terminated": object{"dtype": "bool"}, "truncated": object{"dtype": "bool"},
		"obs": object{"dtype": "int32", "shape": []int{2}}, "next_obs": object{"dtype": "int32", "shape": []int{2}},
	}
	table := object{"capacity": tr.capacity, "fields": fields, "sampler": object{"kind": tr.kind}}
	if tr.kind == "prioritized" {
		table["sampler"] = object{"kind": tr.kind, "alpha": tr.alpha, "epsilon": 0}
	}
	if tr.episodes {
		table["episodes"] = object{}
	}
	if tr.length > 0 {
		table["sequence"] = object{"length": tr.length, "stride": tr.stride, "ends": tr.ends}
	}
	for _, f := range features {
		if f.define != nil {
			f.define(tr, table, fields)
		}
	}
	return table
}

func toJSON(value any) string {
	text, err := json.Marshal(value, json.Deterministic(true))
	if err != nil {
		panic(err)
	}
	return string(text)
}

// fields returns the names of the table's fields.
func (tr *trial) fields() []string {
	return append([]string{"x", "reward", "obs", "next_obs", "terminated", "truncated"}, slices.Sorted(maps.Keys(tr.extra))...)
}

// compare checks all that can be read of the table against the model.
func (tr *trial) compare() {
	tr.t.Helper()
	tr.Check(tr.Engine.Check())
	stored := tr.Do("table/t/scan", "")
	tr.compareRows(stored, tr.rows, append(tr.fields(), "_id", "_priority")...)
	from, newest := max(0, tr.next-tr.random.IntN(tr.capacity+2)), 1+tr.random.IntN(tr.capacity)
	tr.compareRows(tr.Do(fmt.Sprintf("table/t/scan?from=%d&newest=%d", from, newest), ""),
		slices.DeleteFunc(slices.Clone(tr.rows[max(0, len(tr.rows)-newest):]), func(r *row) bool { return r.id < from }), "_id")
	if tr.episodes || tr.frames > 0 {
		tr.compareRows(stored, tr.rows, "_stream")
	}
	if tr.episodes && !tr.tight && !tr.cramped {
		tr.compareRows(tr.Do("table/t/scan?gaps=true", ""), tr.rows, "_gap", "_position")
	}
	info, starts := tr.Info("table/t"), tr.starts(tr.capacity)
	tr.Match(info, fmt.Sprintf(`{"size": %d, "ready": %d, "appended": %d, "sampled": %d}`, len(tr.rows), len(starts), tr.next, tr.sampled))
	if total, _ := tr.masses(starts); tr.kind == "prioritized" {
		tr.Match(info, fmt.Sprintf(`{"mass": %v}`, total))
	}
	for _, f := range features {
		if f.compare != nil {
			f.compare(tr)
		}
	}
}

// compareRows checks some tensors of a reply against rows, of which a nil one is missing.
func (tr *trial) compareRows(reply graphtest.Reply, rows []*row, names ...string) {
	tr.t.Helper()
	for _, name := range names {
		var want []float64
		for _, r := range rows {
			want = append(want, tr.value(r, name)...)
		}
		if name == "_priority" && !tr.hasPriorities() {
			want = nil
		}
		got := reply.Numbers(name)
		if name == "text" { // the one string field, which the model keeps as bytes
			got = bytesOf(strings.Join(reply.Strings(name), ""))
		}
		if !graphtest.Near(got, want) {
			tr.t.Fatalf("%s is %s, want %v", name, reply[name], want)
		}
	}
}
