package buffer_test

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// trial puts one random table and its model through the same random history.
type trial struct {
	model
	*graphtest.Rig
	t       *testing.T
	device  device.Device
	journal *graphtest.Journal
	random  *rand.Rand
	frames  int // the capacity of the ring of frames; 0 for none
	tight   bool
	streams int               // how many there are
	stacks  map[int][]float64 // each stream's latest
	numbers map[int]int       // each stream's latest _step
	seen    map[string]int
}

func TestTablesAgreeWithASlowModel(t *testing.T) {
	dev, seen := devicetest.Device(t), map[string]int{}
	for seed := range uint64(200) {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			tr := &trial{t: t, device: dev, random: rand.New(rand.NewPCG(seed, 0)), stacks: map[int][]float64{}, numbers: map[int]int{}, seen: seen}
			tr.define()
			for range 50 {
				tr.act()
				tr.compare()
			}
		})
	}
	for _, event := range []string{"window", "padding", "n-step", "future", "early eviction", "restart", "undone", "queue", "newest", "removal", "draw among holes", "since", "lost id", "separation", "indexed frames"} {
		if seen[event] < 20 {
			t.Errorf("%s came up only %d times", event, seen[event])
		}
	}
}

// act does one thing at random to the table and to the model.
func (tr *trial) act() {
	pick(tr.random,
		tr.appendRows, tr.appendRows, tr.appendRows, tr.appendRows, tr.sample, tr.sample, tr.sample,
		tr.update, tr.removeRows, tr.gap, tr.separateRows, tr.failedGraph, tr.refusedByJournal, tr.seldom(tr.clear), tr.seldom(tr.restart), tr.seldom(tr.rewind),
		tr.seldom(tr.restartFromBusyDump),
	)()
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

func (tr *trial) define() {
	tr.model = model{
		capacity: pick(tr.random, 1, 3, 8, 13, 40, 70), kind: pick(tr.random, "uniform", "uniform", "prioritized", "prioritized", "fifo"),
		alpha: pick(tr.random, 1, 0.5), episodes: !tr.chance(5), maxPriority: 1,
	}
	tr.streams = pick(tr.random, 1, 3, 3, 9)
	options := []string{fmt.Sprintf(`"sampler": {"kind": %q}`, tr.kind)}
	if tr.kind == "prioritized" {
		options[0] = fmt.Sprintf(`"sampler": {"kind": "prioritized", "alpha": %v, "epsilon": 0}`, tr.alpha)
	}
	if tr.episodes {
		options = append(options, `"episodes": {}`)
	}
	if tr.kind != "fifo" && tr.chance(2) {
		tr.frames, tr.tight = 100*tr.capacity, tr.chance(2)
		if tr.tight {
			tr.frames = 8 + tr.random.IntN(tr.capacity)
		}
		options = append(options, fmt.Sprintf(`"frames": {"fields": ["obs", "next_obs"], "stack": 2, "capacity": %d}`, tr.frames))
	}
	if tr.kind != "fifo" && tr.episodes && tr.chance(2) {
		tr.length, tr.stride, tr.ends = 1+tr.random.IntN(min(4, tr.capacity)), 1+tr.random.IntN(3), pick(tr.random, "stop", "pad", "cross")
		if tr.tight { // the model does not know when, within a batch, a stream is forgotten and its stride starts anew
			tr.stride = 1
		}
		options = append(options, fmt.Sprintf(`"sequence": {"length": %d, "stride": %d, "ends": %q}`, tr.length, tr.stride, tr.ends))
	}
	tr.t.Log(tr.capacity, options)
	tr.Rig = graphtest.On(tr.t, tr.device, graph.Limits{})
	tr.journal = tr.Restore()
	tr.Make("table/t", definition(tr.capacity, `"x": {"dtype": "int16"}, "reward": {"dtype": "float32"},
		"obs": {"dtype": "int32", "shape": [2]}, "next_obs": {"dtype": "int32", "shape": [2]},
		"terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}`, options...))
}

// newRows returns rows whose streams take turns or come at random, and the same as the members of a JSON object.
func (tr *trial) newRows(n int) (rows []row, members string) {
	columns, ranked, rarity := map[string][]any{}, tr.kind == "prioritized" && tr.chance(2), pick(tr.random, 6, 60)
	numbered, placed, inTurns := tr.chance(2), tr.chance(5), tr.chance(3) // a table without episodes ignores the first two
	for i := range n {
		r := row{
			stream: pick(tr.random, 0, tr.random.IntN(tr.streams)), x: float64(tr.random.IntN(999)), reward: float64(tr.random.IntN(9)), priority: -1,
			terminated: tr.chance(rarity), truncated: tr.chance(2 * rarity),
		}
		if inTurns {
			r.stream = i % tr.streams
		}
		if r.obs = tr.stacks[r.stream]; r.obs == nil || tr.chance(8) {
			r.obs = []float64{0, float64(tr.random.IntN(50))}
		}
		r.nextObs = []float64{r.obs[1], float64(tr.random.IntN(50))}
		tr.stacks[r.stream] = r.nextObs
		if tr.numbers[r.stream]++; tr.chance(rarity) {
			tr.numbers[r.stream] = pick(tr.random, 0, 0, tr.numbers[r.stream]-1, tr.numbers[r.stream]+1)
		}
		if numbered {
			r.numbered, r.number = true, tr.numbers[r.stream]
			columns["_step"] = append(columns["_step"], r.number)
		}
		if placed {
			r.step, r.beforeGap = tr.random.IntN(200), tr.chance(6)
			columns["_position"], columns["_gap"] = append(columns["_position"], r.step), append(columns["_gap"], r.beforeGap)
		}
		if ranked {
			r.priority = float64(tr.random.IntN(6))
			columns["_priority"] = append(columns["_priority"], r.priority)
		}
		for name, value := range map[string]any{
			"_stream": r.stream, "x": r.x, "reward": r.reward, "obs": r.obs, "next_obs": r.nextObs, "terminated": r.terminated, "truncated": r.truncated,
		} {
			columns[name] = append(columns[name], value)
		}
		rows = append(rows, r)
	}
	if tr.frames > 0 && tr.chance(2) {
		tr.indexFrames(columns, rows)
	}
	var parts []string
	for name, values := range columns {
		parts = append(parts, fmt.Sprintf("%q: %s", name, list(values)))
	}
	return rows, strings.Join(parts, ", ")
}

func list(values any) string { return strings.ReplaceAll(fmt.Sprint(values), " ", ",") }

func (tr *trial) batchSize() int {
	if tr.kind == "fifo" {
		return 1 + tr.random.IntN(tr.capacity)
	}
	return 1 + tr.random.IntN(pick(tr.random, 2, 8, 2*tr.capacity))
}

func (tr *trial) appendRows() {
	rows, members := tr.newRows(tr.batchSize())
	if tr.kind == "fifo" && len(rows) > tr.room() {
		tr.Refuse("table/t/append", "{"+members+"}", fault.NotReady)
		return
	}
	path := "table/t/append"
	if since := max(0, tr.next-tr.random.IntN(6)); tr.chance(4) {
		path += fmt.Sprint("?since=", since)
		for _, r := range rows {
			tr.cutBelow(max(since, tr.restored), r.stream)
		}
		tr.seen["since"]++
	}
	var ids []int
	for _, r := range rows {
		ids = append(ids, tr.next)
		tr.add(r)
	}
	tr.Expect(path, "{"+members+"}", `{"_id": `+list(ids)+`}`)
	// However frames are shared, a row has four, and one is shared for at most a quarter of the ring or one row.
	if size := int(tr.Info("table/t").Numbers("size")[0]); tr.tight && size < len(tr.rows) &&
		tr.next-1-tr.rows[len(tr.rows)-size-1].id >= (tr.frames-max(tr.frames/4, 4))/4 {
		tr.rows = tr.rows[len(tr.rows)-size:]
		tr.seen["early eviction"]++
	}
}

func (tr *trial) newUpdate() (ids []int, xs, priorities []float64, members string) {
	for range 1 + tr.random.IntN(6) {
		ids = append(ids, tr.next-tr.random.IntN(len(tr.rows)+3))
		xs, priorities = append(xs, float64(tr.random.IntN(999))), append(priorities, float64(tr.random.IntN(9)))
	}
	members = `"_id": ` + list(ids) + `, "x": ` + list(xs)
	if tr.kind == "prioritized" {
		members += `, "_priority": ` + list(priorities)
	}
	return ids, xs, priorities, members
}

func (tr *trial) update() {
	ids, xs, priorities, members := tr.newUpdate()
	var old []*row
	for _, id := range ids {
		old = append(old, tr.find(id))
	}
	tr.compareRows(tr.Do("table/t/get", `{"_id": `+list(ids)+`}`), old, "_found", "_priority", "x", "obs")
	tr.compareRows(tr.Do("table/t/update", "{"+members+"}"), old, "_found", "_priority", "x")
	for i, r := range old {
		if r != nil {
			r.x, r.priority = xs[i], priorities[i]
		}
	}
	for _, r := range old {
		if r != nil {
			tr.maxPriority = max(tr.maxPriority, r.priority)
		}
	}
}

func (tr *trial) removeRows() {
	ids, _, _, _ := tr.newUpdate()
	var old []*row
	for _, id := range ids {
		old = append(old, tr.find(id))
	}
	tr.compareRows(tr.Do("table/t/remove", `{"_id": `+list(ids)+`}`), old, "_found")
	for i, id := range ids {
		if tr.remove(id); old[i] != nil {
			tr.seen["removal"]++
		}
	}
}

func (tr *trial) gap() {
	cut, all := tr.random.IntN(tr.streams+1), tr.chance(4)
	tr.Check(tr.Feed("t", func(f graph.Feeding) {
		if f.Cut([]int64{int64(cut)}); all {
			f.CutAll()
		}
	}))
	for stream := range tr.streams {
		if all || stream == cut {
			tr.cutBelow(tr.next, stream)
		}
	}
}

// separateRows puts gaps between stored rows, unless the journal refuses them.
func (tr *trial) separateRows() {
	if !tr.episodes {
		return
	}
	stream, from := tr.random.IntN(tr.streams), tr.next-tr.random.IntN(tr.capacity+2)
	to, other := from+pick(tr.random, 0, 0, 3, 100), tr.next-tr.random.IntN(tr.capacity+2)
	if tr.chance(4) {
		tr.journal.Refusal = fault.OutOfSpace
		defer func() { tr.journal.Refusal = nil }()
	}
	err := tr.Feed("t", func(f graph.Feeding) {
		at := func(id int) graph.Point { return graph.Point{{Table: f.Now()[0].Table, ID: int64(id)}} }
		f.Separate([]graph.Doubt{{Streams: []int64{int64(stream)}, Intervals: []graph.Interval{{From: at(other), To: at(other)}, {From: at(from), To: at(to)}}}})
	})
	if tr.journal.Refusal == nil {
		tr.Check(err)
		tr.seen["separation"] += tr.separate(stream, from, to) + tr.separate(stream, other, other)
	}
}

func (tr *trial) clear() {
	tr.Do("table/t/clear", "")
	tr.rows = nil
}

// failedGraph changes the table in every way and then fails, which must leave no trace.
func (tr *trial) failedGraph() {
	var nodes string
	for i := range 1 + tr.random.IntN(5) {
		_, rows := tr.newRows(tr.batchSize())
		ids, _, _, update := tr.newUpdate()
		nodes += fmt.Sprintf(`{"id": "n%d", "table": "t", %s},`, i, pick(tr.random,
			`"op": "append", "in": {`+rows+`}`, `"op": "append", "in": {`+rows+`}`, `"op": "update", "in": {`+update+`}`, `"op": "sample", "n": 1`,
			`"op": "remove", "in": {"_id": `+list(ids)+`}`))
	}
	tr.Make("graph/g", `{"nodes": [`+nodes+`{"id": "rows", "op": "scan", "table": "t"}, {"id": "fail", "op": "check", "in": [false]}], "outputs": {"x": "rows.x"}}`)
	if _, err := tr.Try(context.Background(), "graph/g/run", ""); fault.CodeOf(err) != fault.NotReady {
		tr.Refused(err, fault.Aborted)
		tr.seen["undone"]++
	}
	tr.Check(tr.Remove(graph.Graph, "g"))
}

func (tr *trial) refusedByJournal() {
	tr.journal.Refusal = fault.OutOfSpace
	defer func() { tr.journal.Refusal = nil }()
	tr.Refuse("table/t/clear", "", fault.OutOfSpace)
	if len(tr.rows) > 0 {
		tr.Refuse("table/t/remove", fmt.Sprintf(`{"_id": %d}`, pick(tr.random, tr.rows...).id), fault.OutOfSpace)
	}
	if _, rows := tr.newRows(tr.batchSize()); tr.kind != "fifo" {
		tr.Refuse("table/t/append", "{"+rows+"}", fault.OutOfSpace)
	}
}

// restart goes on with an engine that has only replayed the journal, or a dump, and must give the same batches.
func (tr *trial) restart() {
	sets := tr.journal.Sets
	if tr.chance(2) {
		var dump graphtest.Journal
		tr.Check(tr.Dump(context.Background(), func() error { return nil }, dump.Keep))
		sets = dump.Sets
	}
	tr.restartFrom(sets)
}

// restartFromBusyDump changes the table between the parts of a dump, and replays the journal of that time on top.
func (tr *trial) restartFromBusyDump() {
	var dump graphtest.Journal
	cut := len(tr.journal.Sets)
	tr.Check(tr.Dump(context.Background(), func() error { return nil }, func(part *effect.Set) error {
		err := dump.Keep(part)
		pick(tr.random, tr.appendRows, tr.appendRows, tr.removeRows, tr.gap, tr.separateRows, tr.refusedByJournal)()
		return err
	}))
	tr.restartFrom(append(dump.Sets, tr.journal.Sets[cut:]...))
}

func (tr *trial) restartFrom(sets []*effect.Set) {
	old := tr.Rig
	tr.Rig = graphtest.On(tr.t, tr.device, graph.Limits{})
	tr.journal, tr.restored = tr.Restore(sets...), tr.next
	tr.sampled = int(tr.Info("table/t").Numbers("sampled")[0]) // the count of plain samples may fall back
	if total, _ := tr.masses(tr.starts(tr.capacity)); total > 0 && tr.kind != "fifo" {
		if was, is := old.Do("table/t/sample?n=20&seed=7", ""), tr.Do("table/t/sample?n=20&seed=7", ""); !reflect.DeepEqual(was, is) {
			tr.t.Fatalf("a seed gave %s, and after a restart %s", was, is)
		}
		tr.sampled += 20
		tr.seen["restart"]++
	}
}

// rewind appends rows to a copy of the table, and goes on from a start-up that lacks them. Their ids must find nothing,
// whatever is appended next, and a request that names them as acknowledged must end the streams.
func (tr *trial) rewind() {
	lost := graphtest.On(tr.t, tr.device, graph.Limits{})
	lost.Restore(tr.journal.Sets...)
	before, first := lost.Timeline("table/t"), tr.next
	tr.restart()
	if tr.kind == "fifo" && tr.room() == 0 {
		return
	}
	_, members := tr.newRows(1)
	lost.Do("table/t/append?writer=lost&seq=0", "{"+members+"}")
	if tr.chance(2) {
		tr.Do("table/t/scan?after=lost:0", "")
		for stream := range tr.streams {
			tr.cutBelow(tr.restored, stream)
		}
	}
	tr.appendRows()
	ids := `{"_id": ` + list([]int{first - 1, first}) + `}`
	tr.compareRows(tr.Do("table/t/get?epoch="+before, ids), []*row{tr.find(first - 1), nil}, "_found", "x")
	tr.compareRows(tr.Do("table/t/remove?epoch="+lost.Timeline("table/t"), ids), []*row{nil, nil}, "_found")
	tr.compareRows(tr.Do("table/t/get?epoch="+tr.Timeline("table/t"), ids), []*row{tr.find(first - 1), tr.find(first)}, "_found", "x")
	if tr.find(first) != nil {
		tr.seen["lost id"]++
	}
}

func (tr *trial) sample() {
	n, newest, distinct := 1+tr.random.IntN(30), tr.capacity, tr.kind == "fifo" || tr.kind == "uniform" && tr.chance(3)
	normalize, steps, future := pick(tr.random, "batch", "table", "none"), 0, false
	query := fmt.Sprintf("seed=%d&beta=0.5&normalize=%s", tr.random.Int(), normalize)
	if tr.kind == "uniform" && tr.chance(3) {
		newest = max(tr.length, 1) + tr.random.IntN(tr.capacity)
		query += fmt.Sprint("&newest=", newest)
		tr.seen["newest"]++
	}
	starts := tr.starts(newest)
	if distinct {
		n = 1 + tr.random.IntN(max(1, len(starts)))
		query += map[string]string{"uniform": "&replace=false"}[tr.kind]
	}
	if tr.episodes && tr.length == 0 && tr.chance(2) {
		steps = pick(tr.random, 1, 2, 3, 7, 100)
		query += fmt.Sprint("&gamma=0.5&n_step=", steps)
	} else if future = tr.episodes && tr.length == 0; future {
		query += "&future=x"
	}
	path := fmt.Sprintf("table/t/sample?n=%d&%s", n, query)
	if total, _ := tr.masses(starts); total == 0 {
		tr.Refuse(path, "", fault.NotReady)
		return
	}
	if len(tr.rows)+tr.room() < tr.capacity {
		tr.seen["draw among holes"]++
	}
	batch, drawn := tr.Do(path, ""), []*row{}
	for window := range slices.Chunk(batch.Numbers("_id"), max(tr.length, 1)) {
		r := tr.find(int(window[0]))
		if !slices.Contains(starts, r) || tr.mass(r) == 0 || distinct && slices.Contains(drawn, r) {
			tr.t.Fatalf("%s drew %s", path, batch["_id"])
		}
		drawn = append(drawn, r)
	}
	tr.compareWeights(batch, drawn, starts, normalize)
	tr.compareDraws(batch, drawn, steps, future)
	if tr.sampled += n; tr.kind == "fifo" {
		tr.compareRows(batch, tr.rows[:n], "_id")
		tr.rows = tr.rows[n:]
		tr.seen["queue"]++
	}
}

func (tr *trial) compareWeights(batch graphtest.Reply, drawn, starts []*row, normalize string) {
	total, least := tr.masses(starts)
	_, leastDrawn := tr.masses(drawn)
	base := map[string]float64{"batch": leastDrawn, "table": least, "none": total / float64(len(starts))}[normalize]
	if tr.kind == "fifo" {
		total = 1
	}
	var probabilities, weights []float64
	for _, r := range drawn {
		probabilities, weights = append(probabilities, tr.mass(r)/total), append(weights, math.Pow(tr.mass(r)/base, -0.5))
	}
	tr.Match(batch, `{"_probability": `+list(probabilities)+`, "_weight": `+list(weights)+`}`)
}

func (tr *trial) compareDraws(batch graphtest.Reply, drawn []*row, steps int, future bool) {
	var want []*row
	for i, r := range drawn {
		switch {
		case tr.length > 0:
			window := tr.following(r, tr.length)
			want = append(append(want, window...), make([]*row, tr.length-len(window))...)
			tr.seen["window"]++
			tr.seen["padding"] += tr.length - len(window)
		case steps > 0:
			joined, discount := tr.nStep(r, steps, 0.5)
			if want = append(want, joined); !graphtest.Near(batch.Numbers("_discount")[i:i+1], []float64{discount}) {
				tr.t.Fatalf("the discount of row %d is number %d of %s, want %v", r.id, i, batch["_discount"], discount)
			}
			tr.seen["n-step"]++
		default:
			want = append(want, r)
		}
		if future {
			x := batch.Numbers("_future.x")[i]
			if !slices.ContainsFunc(tr.following(r, tr.capacity), func(later *row) bool { return later.x == x }) {
				tr.t.Fatalf("x = %v is not in the future of row %d", x, r.id)
			}
			tr.seen["future"]++
		}
	}
	tr.compareRows(batch, want, "_id", "x", "reward", "obs", "next_obs", "terminated", "truncated")
	if tr.length > 0 {
		tr.compareRows(batch, want, "_mask")
	}
}

func (tr *trial) compare() {
	tr.t.Helper()
	tr.Check(tr.Engine.Check())
	stored := tr.Do("table/t/scan", "")
	tr.compareRows(stored, tr.rows, "_id", "_priority", "x", "reward", "obs", "next_obs", "terminated", "truncated")
	from, newest := max(0, tr.next-tr.random.IntN(tr.capacity+2)), 1+tr.random.IntN(tr.capacity)
	tr.compareRows(tr.Do(fmt.Sprintf("table/t/scan?from=%d&newest=%d", from, newest), ""),
		slices.DeleteFunc(slices.Clone(tr.rows[max(0, len(tr.rows)-newest):]), func(r *row) bool { return r.id < from }), "_id")
	if tr.episodes || tr.frames > 0 {
		tr.compareRows(stored, tr.rows, "_stream")
	}
	if tr.episodes && !tr.tight {
		tr.compareRows(tr.Do("table/t/scan?gaps=true", ""), tr.rows, "_gap", "_position")
	}
	info, starts := tr.Info("table/t"), tr.starts(tr.capacity)
	tr.Match(info, fmt.Sprintf(`{"size": %d, "ready": %d, "appended": %d, "sampled": %d}`, len(tr.rows), len(starts), tr.next, tr.sampled))
	if total, _ := tr.masses(starts); tr.kind == "prioritized" {
		tr.Match(info, fmt.Sprintf(`{"mass": %v}`, total))
	}
}

// compareRows checks some tensors of a reply against rows, of which a nil one is missing.
func (tr *trial) compareRows(reply graphtest.Reply, rows []*row, names ...string) {
	tr.t.Helper()
	flag := map[bool]float64{true: 1}
	for _, name := range names {
		var want []float64
		for _, r := range rows {
			found := r != nil
			if !found {
				r = &row{id: -1, obs: []float64{0, 0}, nextObs: []float64{0, 0}}
			}
			want = append(want, map[string][]float64{
				"_id": {float64(r.id)}, "_stream": {float64(r.stream)}, "_priority": {r.priority}, "_found": {flag[found]}, "_mask": {flag[found]},
				"_gap": {flag[r.beforeGap]}, "_position": {float64(r.step)},
				"x": {r.x}, "reward": {r.reward}, "obs": r.obs, "next_obs": r.nextObs, "terminated": {flag[r.terminated]}, "truncated": {flag[r.truncated]},
			}[name]...)
		}
		if name == "_priority" && tr.kind != "prioritized" {
			want = nil
		}
		if !graphtest.Near(reply.Numbers(name), want) {
			tr.t.Fatalf("%s is %s, want %v", name, reply[name], want)
		}
	}
}
