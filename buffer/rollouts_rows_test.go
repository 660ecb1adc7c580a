package buffer_test

import (
	"errors"
	"slices"

	"github.com/replayring/replayring/internal/fault"
)

// batch is an append.
type batch struct {
	request
	rows    []*row
	whole   bool // whether it opens its own groups
	version int
}

func widthOf(field string) int { return map[string]int{"logp": 1}[field] + 1 }

// newValue returns the numbers of a ragged field of some length. Those of a string are valid UTF-8.
func (ro *rollout) newValue(field string, length int) []float64 {
	numbers := []float64{}
	for len(numbers) < length*widthOf(field) {
		if field != "text" {
			numbers = append(numbers, float64(1+ro.random.IntN(99)))
		} else if piece := pick(ro.random, "a", "7", "NaN", "é", "日", `"`, "\n", "[", ","); len(numbers)+len(piece) <= length {
			numbers = append(numbers, bytesOf(piece)...)
		}
	}
	return numbers
}

func (ro *rollout) newBatch() batch {
	return ro.newBatchOf(1+ro.random.IntN(pick(ro.random, 2, 5, 5, 8, ro.capacity+1)), ro.size > 0 && ro.chance(3))
}

// newBatchOf returns a batch of n rows, or of as many more as make whole groups.
func (ro *rollout) newBatchOf(n int, whole bool) batch {
	b := batch{whole: whole, version: ro.someVersion()}
	if b.op = "append"; b.whole {
		n, b.params = (n+ro.size-1)/ro.size*ro.size, object{"version": b.version}
	}
	var rows []row
	rows, b.columns = ro.newColumns(n)
	for i := range rows {
		r := &rows[i]
		set := func(name string, value []float64, sent any) {
			r.extra[name], b.columns[name] = value, append(b.columns[name], sent)
		}
		for _, a := range ro.axes {
			length := ro.random.IntN(a.max + 1)
			r.extra["_length."+a.name] = []float64{float64(length)}
			for _, field := range a.fields {
				value := ro.newValue(field, length)
				set(field, value, value)
			}
		}
		if score := float64(1 + ro.random.IntN(9)); ro.extra["score"] > 0 {
			set("score", []float64{score}, score)
		}
		if ro.size > 0 && !b.whole {
			id := ro.someGroup()
			set("_group", []float64{float64(id)}, id)
		}
		b.rows = append(b.rows, r)
	}
	for _, field := range ro.late {
		ro.leaveOut(b, field)
	}
	return b
}

// leaveOut takes a late field from all of a batch's rows, from some, or from none.
func (ro *rollout) leaveOut(b batch, field string) {
	from := pick(ro.random, "all", "some", "none", "none")
	for _, r := range b.rows {
		has := from == "none" || from == "some" && ro.chance(2)
		if r.extra["_has."+field] = []float64{1}; !has {
			r.extra["_has."+field], r.extra[field] = []float64{0}, make([]float64, len(r.extra[field]))
		}
		if from == "some" {
			b.columns["_has."+field] = append(b.columns["_has."+field], has)
			ro.seen["some rows have it"]++
		}
	}
	if from == "all" {
		delete(b.columns, field)
	}
}

func (ro *rollout) appendRows() { ro.appendBatch(ro.newBatch()) }

func (ro *rollout) appendBatch(b batch) {
	if len(ro.axes) > 0 && ro.chance(20) {
		ro.appendLongRow(b)
		return
	}
	if ro.limited && ro.balance >= tolerance && len(ro.starts(ro.capacity)) > 0 {
		ro.sample() // the limit has its own tests, and here only keeps count
		return
	}
	if ro.fillsAndOverwrites(b) {
		return
	}
	before, ready := slices.Clone(ro.rows), len(ro.starts(ro.capacity))
	reply, err := ro.try(b.request)
	if ro.tight && len(ro.holders()) > 0 && (errors.Is(err, fault.NotReady) || errors.Is(err, fault.Invalid)) {
		return // the model does not know when that ring is full
	}
	if ro.length > 0 && len(ro.holders()) > 0 && errors.Is(err, fault.Invalid) &&
		slices.ContainsFunc(ro.displaced(b.rows), func(r *row) bool { return r.id > ro.next-ro.length }) {
		ro.seen["batch never fits"]++
		return // it may complete a window whose first row it pushes out
	}
	if code := ro.admit(b); code != "" {
		if b.whole && b.version < ro.below && errors.Is(err, fault.Aborted) { // a batch may be both stale and too large
			code = fault.Aborted
		}
		ro.Refused(err, code)
		return
	}
	ro.Check(err)
	first, displaced := ro.next, ro.displaced(ro.admitted(b))
	held := filter(ro.rows, func(r *row) bool { return ro.isHeld(r, nil) })
	ids, early := ro.store(b)
	ro.Match(reply, toJSON(object{"_id": ids}))
	if ro.length == 0 && len(ro.holders()) > 0 { // a window is held only once an append has completed it
		held = append(held, ro.find(first))
	}
	if ro.followEvictions(early, len(displaced)+len(ids)); ro.tight && len(held) > 0 && ro.find(held[0].id) == nil {
		ro.t.Fatalf("a ring of frames has evicted row %d, which a consumer holds", held[0].id)
	}
	for _, r := range displaced {
		if slices.ContainsFunc(ro.consumers, func(c *consumer) bool { return ro.size == 0 && ro.length == 0 && !c.isDone(r.id) }) {
			ro.seen["row missed"]++
		}
	}
	if ro.limited {
		ro.followBalance(ro.next-first, ready > 0 && len(before)+ro.next-first == len(ro.rows))
	}
	for _, a := range ro.axes {
		ro.seen[map[string]string{"tokens": "ragged", "text": "string"}[a.name]]++
	}
}

// fillsAndOverwrites reports whether a batch brings the last row of a group, and pushes out one of its first.
// The group is sealed or times out, whichever the table comes to first, and the model does not know which.
func (ro *rollout) fillsAndOverwrites(b batch) bool {
	admitted := ro.admitted(b)
	return !b.whole && slices.ContainsFunc(ro.displaced(admitted), func(r *row) bool {
		g := ro.groupOf(r)
		return g != nil && g.open && len(ro.members(g))+len(g.among(admitted)) == ro.size
	})
}

// appendLongRow sends a batch in which one row is longer than its axis allows.
func (ro *rollout) appendLongRow(b batch) {
	a, i := pick(ro.random, ro.axes...), ro.random.IntN(len(b.rows))
	for _, field := range filter(a.fields, func(field string) bool { return b.columns[field] != nil }) {
		b.columns[field][i] = ro.newValue(field, a.max+1)
	}
	ro.refuse(b.request, fault.Invalid, a.name)
	ro.seen["row too long"]++
}

// followEvictions takes from the table what the model cannot know of an append's evictions, and checks what it can.
// A row that an axis evicts is counted or not if the rest of its batch would have overwritten it anyway.
func (ro *rollout) followEvictions(least, most int) {
	ro.seen["evicted by an axis"] += least
	ro.evictedEarly += least
	if ro.tight {
		ro.evictEarly()
	} else if counted := ro.figure("evicted_early"); counted < ro.evictedEarly || counted > ro.evictedEarly-least+most {
		ro.t.Fatalf("evicted_early is %d, want %d to %d", counted, ro.evictedEarly, ro.evictedEarly-least+most)
	} else {
		ro.evictedEarly = counted
	}
	if ro.isPool() {
		ro.settleEvictions()
	}
}

// followBalance checks what an append has added to the balance: nothing for a refused row, or for one that came before the table was ready.
func (ro *rollout) followBalance(stored int, wasReady bool) {
	most, balance := ro.balance+drawsPerRow*stored, ro.figure("balance")
	if balance < ro.balance || balance > most || wasReady && balance != most {
		ro.t.Fatalf("the balance went from %d to %d with %d rows", ro.balance, balance, stored)
	}
	ro.balance = balance
	ro.seen["rate limit"]++
}

func (ro *rollout) sample() {
	if ro.limited && ro.balance <= -tolerance {
		ro.refuse(request{op: "sample", params: object{"n": 1}}, fault.NotReady)
		return
	}
	if slices.ContainsFunc(ro.rows, func(r *row) bool { return !r.has(ro.late) }) {
		ro.seen["row not ready"]++
	}
	before := ro.sampled
	ro.note("sample")
	ro.trial.sample()
	ro.balance -= ro.sampled - before
}

// write is an update or an ack, with new values for some fields.
type write struct {
	request
	fields []string
}

func (ro *rollout) someIDs() (ids []int) {
	for range 1 + ro.random.IntN(6) {
		ids = append(ids, ro.someID())
	}
	return ids
}

func (ro *rollout) newWrite(op string, ids []int) write {
	w := write{request{op: op, columns: map[string][]any{"_id": column(ids)}}, nil}
	add := func(field string, value func(i int) any) {
		if slices.Contains(ro.late, field) && !ro.chance(4) || ro.chance(4) {
			for i := range ids {
				w.columns[field] = append(w.columns[field], value(i))
			}
			w.fields = append(w.fields, field)
		}
	}
	for field, has := range []bool{true, ro.extra["score"] > 0, ro.hasPriorities() && ro.length == 0} {
		if has {
			add([]string{"x", "score", "_priority"}[field], func(int) any { return float64(ro.random.IntN(9)) })
		}
	}
	for _, a := range ro.axes {
		for _, field := range a.fields {
			add(field, func(i int) any {
				if r := ro.find(ids[i]); r != nil {
					return ro.newValue(field, a.length(r))
				}
				return ro.newValue(field, i%a.max) // a row that is gone may be given any length
			})
		}
	}
	return w
}

// apply writes to the rows that were found, and which stand in the order of the ids.
func (ro *rollout) apply(w write, found []*row) {
	for i, r := range found {
		for _, field := range w.fields {
			switch value := w.columns[field][i]; {
			case r == nil:
				continue
			case field == "x":
				r.x = value.(float64)
			case field == "_priority":
				r.priority = value.(float64)
			case field == "score":
				r.extra[field] = []float64{value.(float64)}
			default:
				r.extra[field] = value.([]float64)
			}
			if slices.Contains(ro.late, field) {
				r.extra["_has."+field] = []float64{1}
				ro.seen[map[string]string{"score": "late field set", "ref": "late ragged field set"}[field]]++
			}
		}
	}
	for _, r := range filter(found, func(r *row) bool { return r != nil }) {
		ro.maxPriority = max(ro.maxPriority, r.priority)
	}
}

func (ro *rollout) update() {
	ids := ro.someIDs()
	w, old := ro.newWrite("update", ids), ro.findAll(ids)
	ro.compareRows(ro.do(request{op: "get", columns: map[string][]any{"_id": column(ids)}}), old, append(ro.fields(), "_found")...)
	if len(w.fields) == 0 {
		return
	}
	names := append(slices.Clone(w.fields), "_found")
	for _, field := range w.fields {
		if slices.Contains(ro.late, field) {
			names = append(names, "_has."+field)
		}
	}
	if w.columns["text"] != nil && old[0] != nil && ro.chance(2) || w.columns["ids"] != nil && old[0] != nil && ro.chance(4) {
		ro.changeLength(w, old[0])
		return
	}
	ro.compareRows(ro.do(w.request), old, names...)
	ro.apply(w, old)
}

// changeLength sends an update whose first row has other lengths than the stored one.
func (ro *rollout) changeLength(w write, stored *row) {
	for _, a := range ro.axes {
		for _, field := range filter(a.fields, func(field string) bool { return w.columns[field] != nil }) {
			w.columns[field][0] = ro.newValue(field, (a.length(stored)+1)%a.max)
		}
	}
	ro.refuse(w.request, fault.Invalid, "length")
	ro.seen["length changed"]++
}

func (ro *rollout) removeRows() {
	ids := ro.someIDs()
	old := ro.findAll(ids)
	ro.compareRows(ro.do(request{op: "remove", columns: map[string][]any{"_id": column(ids)}}), old, "_found")
	ro.drop(old, "removed")
	ro.settle()
	ro.seen["removal"] += len(filter(old, func(r *row) bool { return r != nil }))
}

func (ro *rollout) clear() {
	ro.do(request{op: "clear"})
	ro.rows, ro.groups, ro.below, ro.balance = nil, nil, 0, 0
	ro.seen["clear"]++
}
