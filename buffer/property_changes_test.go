package buffer_test

import (
	"context"
	"fmt"
	"strings"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
)

// newRows returns rows, and the same as the members of a JSON object.
func (tr *trial) newRows(n int) (rows []row, members string) {
	rows, columns := tr.newColumns(n)
	var parts []string
	for name, values := range columns {
		parts = append(parts, fmt.Sprintf("%q: %s", name, list(values)))
	}
	return rows, strings.Join(parts, ", ")
}

// newColumns returns rows whose streams take turns or come at random, and the same as columns.
func (tr *trial) newColumns(n int) (rows []row, columns map[string][]any) {
	columns, ranked, rarity := map[string][]any{}, tr.hasPriorities() && tr.chance(2), pick(tr.random, 6, 60)
	numbered, placed, inTurns := tr.chance(2), tr.chance(5), tr.chance(3) // a table without episodes ignores the first two
	for i := range n {
		r := row{
			stream: pick(tr.random, 0, tr.random.IntN(tr.streams)), x: float64(tr.random.IntN(999)), reward: float64(tr.random.IntN(9)), priority: -1,
			terminated: tr.chance(rarity), truncated: tr.chance(2 * rarity), extra: map[string][]float64{},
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
	for _, f := range features {
		if f.batch != nil {
			f.batch(tr, rows, columns)
		}
	}
	return rows, columns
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
	if tr.episodes {
		tr.seen["episodes"]++
	}
	for _, f := range features {
		if f.appended != nil {
			f.appended(tr)
		}
	}
}

// someID returns an id that the table may hold.
func (tr *trial) someID() int {
	id := tr.next - tr.random.IntN(len(tr.rows)+3)
	if tr.isPool() && len(tr.rows) > 0 && tr.chance(2) { // most of its rows are older than that
		id = pick(tr.random, tr.rows...).id
	}
	return id
}

func (tr *trial) newUpdate() (ids []int, xs, priorities []float64, members string) {
	for range 1 + tr.random.IntN(6) {
		ids = append(ids, tr.someID())
		xs, priorities = append(xs, float64(tr.random.IntN(999))), append(priorities, float64(tr.random.IntN(9)))
	}
	members = `"_id": ` + list(ids) + `, "x": ` + list(xs)
	if tr.hasPriorities() {
		members += `, "_priority": ` + list(priorities)
	}
	return ids, xs, priorities, members
}

func (tr *trial) update() {
	ids, xs, priorities, members := tr.newUpdate()
	old := tr.findAll(ids)
	tr.compareRows(tr.Do("table/t/get", `{"_id": `+list(ids)+`}`), old, "_found", "_priority", "x", "obs")
	if tr.chance(3) {
		tr.Do("table/t/sample?n=0", "{"+members+"}")
	} else {
		tr.compareRows(tr.Do("table/t/update", "{"+members+"}"), old, "_found", "_priority", "x")
	}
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
	old := tr.findAll(ids)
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
