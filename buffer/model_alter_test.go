package buffer_test

import (
	"cmp"
	"context"
	"maps"
	"reflect"
	"slices"
	"strings"

	"github.com/replayring/replayring/buffer"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// A trial copies its table, and alters it to other random settings, often with changes between the steps of the copying.
// An alter may add a field, bonus, which appends then send or leave out.
func init() {
	features = append(features, feature{
		events: []string{"copy", "alter", "busy copying", "alter refused", "alter lost rows", "field added", "segments changed", "frames changed", "evict changed", "pool shrunk"},
		define: func(tr *trial, _, fields object) {
			if tr.extra["bonus"] > 0 {
				fields["bonus"] = object{"dtype": "float32", "shape": []int{2}, "default": 0.5}
			}
		},
		batch: func(tr *trial, rows []row, columns map[string][]any) {
			sent := tr.chance(2)
			for _, r := range rows[:min(tr.extra["bonus"], 1)*len(rows)] {
				if r.extra["bonus"] = []float64{0.5, 0.5}; sent {
					r.extra["bonus"] = []float64{r.x, r.reward}
					columns["bonus"] = append(columns["bonus"], r.extra["bonus"])
				}
			}
		},
		actions: func(tr *trial) []func() {
			return []func(){func() { pick(tr.random, tr.copyUnchanged, tr.alter, tr.alter, tr.alter, tr.alter)() }}
		},
	})
}

// between is a context that calls a function whenever it is asked whether it has ended, as it is between a copy's steps.
type between struct {
	context.Context
	do func()
}

func (b between) Err() error {
	b.do()
	return nil
}

// holdsWriters reports whether a change of the table "t" would wait for a copy to go on.
func holdsWriters(r *graphtest.Rig) (holds bool) {
	r.Check(r.Inspect("t", func(table inspect.Table) error {
		holds = buffer.HoldsWriters(table)
		return nil
	}))
	return holds
}

// copyTo copies the table in small steps. If it is to be busy, it changes the table between some, and then calls changed.
func (tr *trial) copyTo(name string, patch object, busy bool, changed func()) error {
	return tr.copyDuring(name, patch, busy, func() {
		pick(tr.random, tr.appendRows, tr.appendRows, tr.update, tr.update, tr.removeRows, tr.removeRows, tr.gap, tr.separateRows, tr.seldom(tr.clear), tr.sample)()
		changed()
	})
}

// copyDuring is copyTo with changes of the caller's own.
func (tr *trial) copyDuring(name string, patch object, busy bool, change func()) error {
	defer buffer.CopyInSteps(1+tr.random.IntN(12), pick(tr.random, 1, 100, 400))()
	left := 0
	if busy {
		left = 1 + tr.random.IntN(6)
	}
	ctx := between{context.Background(), func() {
		if left > 0 && tr.chance(3) && !holdsWriters(tr.Rig) {
			left--
			change()
			tr.seen["busy copying"]++
		}
	}}
	return tr.Copy(ctx, graph.CopyRequest{From: "t", To: name, Patch: []byte(toJSON(patch))})
}

func (tr *trial) copyUnchanged() {
	tr.Check(tr.copyTo("c", object{}, tr.chance(2), func() {}))
	original, copied := tr.Info("table/t"), tr.Info("table/c")
	for _, own := range []string{"name", "epoch", "timeline", "altered"} {
		delete(original, own)
		delete(copied, own)
	}
	if !reflect.DeepEqual(original, copied) {
		tr.t.Fatalf("the table is %s, and its copy %s", original, copied)
	}
	reads := []string{"scan?gaps=true"}
	if total, _ := tr.masses(tr.starts(tr.capacity)); total > 0 && tr.kind != "fifo" {
		reads, tr.sampled = append(reads, "sample?n=20&seed=7"), tr.sampled+20
	}
	for _, read := range reads {
		if was, is := tr.Do("table/t/"+read, ""), tr.Do("table/c/"+read, ""); !reflect.DeepEqual(was, is) {
			tr.t.Fatalf("%s gives %s, and on a copy %s", read, was, is)
		}
	}
	tr.Check(tr.Engine.Check())
	tr.Check(tr.Remove(graph.Table, "c"))
	tr.seen["copy"]++
}

// otherSettings returns a trial that has some other settings, which go together.
func (tr *trial) otherSettings() *trial {
	to := *tr
	if to.extra = maps.Clone(tr.extra); tr.chance(2) {
		to.capacity = pick(tr.random, 1, 3, 8, 13, 40, 70)
	}
	if tr.chance(4) && tr.kind != "fifo" { // no table becomes a queue in place, or ceases to be one
		to.kind, to.alpha = pick(tr.random, "uniform", "prioritized"), pick(tr.random, 1, 0.5)
	}
	if tr.chance(6) || tr.isPool() && tr.chance(2) {
		to.evict = pick(tr.random, "", "", "random", "reservoir", "lowest")
	}
	if tr.chance(8) || !tr.episodes && tr.chance(3) {
		to.episodes = !tr.episodes
	}
	if tr.chance(2) {
		to.length, to.stride, to.ends = pick(tr.random, 0, 1, 2, 4), 1+tr.random.IntN(3), pick(tr.random, "stop", "pad", "cross", "cross")
	}
	if tr.episodes && tr.ends != "cross" && tr.chance(6) {
		to.length, to.stride, to.ends = 2, 2, "cross"
	}
	if tr.chance(4) || tr.frames > 0 && !tr.tight {
		to.frames = pick(tr.random, 0, 100, 100, 100) * to.capacity
	}
	if tr.tight { // the model does not know all of this table's steps, so it stays tight
		to.frames, to.stride, to.evict = pick(tr.random, tr.frames, 8+tr.random.IntN(to.capacity)), 1, ""
	}
	if to.kind == "fifo" {
		to.evict, to.frames, to.length = "", 0, 0
	}
	if to.isPool() {
		if to.episodes, to.frames = false, 0; len(tr.rows) > 2 && tr.chance(2) {
			to.capacity = len(tr.rows) - 1 - tr.random.IntN(len(tr.rows)/2)
		}
	}
	if to.length = min(to.length, to.capacity); to.length == 0 || !to.episodes {
		to.length, to.ends = 0, ""
	}
	switch name := pick(tr.random, "bonus", "bonus", "wrist", "", "", ""); {
	case to.extra[name] > 0:
		delete(to.extra, name)
	case name == "bonus":
		to.extra[name] = 2
	}
	return &to
}

func (tr *trial) alter() {
	to := tr.otherSettings()
	was, is, patch := tr.definition(), to.definition(), object{}
	for _, key := range slices.Concat(slices.Collect(maps.Keys(was)), slices.Collect(maps.Keys(is))) {
		if toJSON(was[key]) != toJSON(is[key]) || key == "frames" {
			patch[key] = is[key]
		}
	}
	tr.t.Log("patch", toJSON(patch))
	smallerRing := tr.tight && to.frames < tr.frames // the model does not know what that holds
	if tr.chance(6) && !tr.wouldLose(to) && !smallerRing && to.capacity != tr.capacity {
		tr.journal.Refusal = fault.OutOfSpace.Errorf("the disk is full")
		tr.Refused(tr.copyTo("t", patch, false, nil), fault.OutOfSpace)
		tr.journal.Refusal = nil
		tr.seen["alter refused"]++
		return
	}
	// Where segments change, a row's new step depends on which earlier rows were there when it was copied.
	resegments := tr.episodes && to.episodes && (tr.ends == "cross") != (to.ends == "cross")
	busy, mayRefuse, before := !resegments && tr.chance(2), tr.wouldLose(to), tr.Timeline("table/t")
	err := tr.copyTo("t", patch, busy, func() { mayRefuse, before = mayRefuse || tr.wouldLose(to), tr.Timeline("table/t") })
	if tr.wouldLose(to) || err != nil && mayRefuse {
		tr.Refused(err, map[bool]fault.Code{true: fault.Invalid, false: fault.Conflict}[tr.isPool()], "capacity")
		tr.seen["alter refused"]++
		return
	}
	if err != nil && smallerRing {
		tr.Refused(err, fault.Conflict, "give it one of")
		tr.seen["alter refused"]++
		return
	}
	tr.Check(err)
	if after := tr.Timeline("table/t"); !slices.Equal(strings.Split(after, ".")[:2], strings.Split(before, ".")[:2]) {
		tr.t.Fatalf("the timeline was %s, and after an alter is %s", before, after)
	}
	tr.keepRowsFor(to)
	tr.convertRows(to)
	if resegments {
		tr.resegment(to.ends)
	}
	tr.capacity, tr.kind, tr.alpha, tr.evict, tr.extra = to.capacity, to.kind, to.alpha, to.evict, to.extra
	tr.episodes, tr.length, tr.stride, tr.ends, tr.frames = to.episodes, to.length, to.stride, to.ends, to.frames
	tr.seen["alter"]++
}

// newestFor returns the newest rows, as many as another table has room for, and those of them whose ids it can hold.
func (tr *trial) newestFor(to *trial) (newest, held []*row) {
	newest = tr.rows[max(0, len(tr.rows)-to.capacity):]
	return newest, slices.DeleteFunc(slices.Clone(newest), func(r *row) bool { return !to.isPool() && r.id < tr.next-to.capacity })
}

// wouldLose reports whether an alter would lose rows that it must not.
func (tr *trial) wouldLose(to *trial) bool {
	newest, held := tr.newestFor(to)
	return tr.isPool() && len(held) < len(newest) || tr.kind == "fifo" && to.kind == "fifo" && len(held) < len(tr.rows)
}

// keepRowsFor drops the rows that an alter has had no room for.
func (tr *trial) keepRowsFor(to *trial) {
	_, held := tr.newestFor(to)
	if len(held) < len(tr.rows) {
		if tr.seen["alter lost rows"]++; to.isPool() {
			held = tr.keptByPool(to)
			tr.seen["pool shrunk"]++
		}
	}
	if tr.rows = held; tr.tight && tr.extra["wrist"] > to.extra["wrist"] { // its ring's count goes with it
		tr.evictedEarly = min(tr.evictedEarly, int(tr.Info("table/t").Numbers("evicted_early")[0]))
	}
}

// keptByPool returns the rows that a smaller pool keeps. It follows a random choice, whose odds convert_test.go tests.
func (tr *trial) keptByPool(to *trial) []*row {
	kept := slices.Clone(tr.rows)
	if to.evict != "lowest" {
		ids := tr.Do("table/t/scan?fields=_id", "").Numbers("_id")
		if kept = slices.DeleteFunc(kept, func(r *row) bool { return !slices.Contains(ids, float64(r.id)) }); len(kept) != to.capacity {
			tr.t.Fatalf("a pool of %d keeps %d of the model's %d rows", to.capacity, len(kept), len(tr.rows))
		}
		return kept
	}
	if tr.hasPriorities() {
		slices.SortStableFunc(kept, func(a, b *row) int { return cmp.Compare(a.priority, b.priority) })
	}
	return slices.SortedFunc(slices.Values(kept[len(kept)-to.capacity:]), func(a, b *row) int { return a.id - b.id })
}

// convertRows gives the rows what the table has newly come to keep of them.
func (tr *trial) convertRows(to *trial) {
	if !tr.hasPriorities() {
		tr.maxPriority = 1
	}
	for _, r := range tr.rows {
		if !tr.hasPriorities() {
			r.priority = 1
		}
		if !tr.episodes && tr.frames == 0 {
			r.stream = 0
		}
		if !tr.episodes {
			r.run, r.step, r.beforeGap, r.numbered = r.id, 0, true, false
		}
		if tr.extra["bonus"] == 0 {
			r.extra["bonus"] = []float64{0.5, 0.5}
		}
	}
	for event, happened := range map[string]bool{
		"field added": to.extra["bonus"] > tr.extra["bonus"], "frames changed": to.frames != tr.frames, "evict changed": to.evict != tr.evict,
	} {
		if happened && len(tr.rows) > 0 {
			tr.seen[event]++
		}
	}
}

// resegment joins the episodes of each stream, or parts them, for windows with other ends.
func (tr *trial) resegment(ends string) {
	latest, oldRuns := map[int]*row{}, map[*row]int{}
	for _, r := range tr.rows {
		before := latest[r.stream]
		latest[r.stream], oldRuns[r] = r, r.run
		followed := before != nil && oldRuns[before] == r.run
		if before != nil && !followed && r.step > 0 && ends == "cross" { // the first rows of its episode are missing
			before.beforeGap = true
		}
		if before != nil && !before.beforeGap && (!before.ends() || ends == "cross") {
			r.run, r.step = before.run, before.step+1
		} else if r.run = r.id; followed {
			r.step = 0
		}
		if ends == "cross" && r.ends() {
			r.number = -2 // which the table has forgotten
		}
	}
	tr.seen["segments changed"]++
}
