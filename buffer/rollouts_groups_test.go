package buffer_test

func (ro *rollout) someVersion() int {
	return max(0, ro.below+pick(ro.random, -1, -1, 0, 0, 1, 1, 2, 3))
}

// someGroup returns the id of an open group, or sometimes of one that is sealed, gone or still to come.
func (ro *rollout) someGroup() int {
	if open := filter(ro.groups, func(g *group) bool { return g.open }); len(open) > 0 && !ro.chance(8) {
		return pick(ro.random, open...).id
	}
	return max(0, ro.opened-ro.random.IntN(6))
}

// onGroups returns a request that names some different groups.
func (ro *rollout) onGroups(op string) request {
	ids := []any{ro.someGroup()}
	if other := ro.someGroup(); other != ids[0] {
		ids = append(ids, other)
	}
	return request{op: op, columns: map[string][]any{"_group": ids}}
}

func (ro *rollout) openGroups() {
	n, version := 1+ro.random.IntN(3), ro.someVersion()
	if ro.maxOpen > 0 {
		n = min(n, ro.maxOpen)
	}
	q := request{op: "open", params: object{"n": n, "version": version}}
	if code := ro.admitOpen(n, version); code != "" {
		ro.refuse(q, code)
		return
	}
	var ids []int
	for range n {
		ids = append(ids, ro.open(version).id)
	}
	ro.Match(ro.do(q), toJSON(object{"_group": ids}))
}

// abandonGroup is a generator that dies after a few rows, which most batches are too large to be.
func (ro *rollout) abandonGroup() {
	ro.openGroups()
	for range ro.min {
		ro.appendBatch(ro.newBatchOf(1, false))
	}
	ro.wait()
}

// changeGroups sends an op on some groups. Change does the same to each that the model has, and reports whether it is found.
func (ro *rollout) changeGroups(op, event string, change func(*group) bool) {
	q, found := ro.onGroups(op), []bool{}
	for i, id := range q.columns["_group"] {
		g := ro.group(id.(int))
		if found = append(found, g != nil && change(g)); found[i] {
			ro.seen[event]++
		}
	}
	ro.settle()
	ro.Match(ro.do(q), toJSON(object{"_found": found}))
}

func (ro *rollout) seal() {
	ro.changeGroups("seal", "sealed early", func(g *group) (wasOpen bool) {
		wasOpen, g.open = g.open, false
		return wasOpen
	})
}

func (ro *rollout) removeGroups() {
	ro.changeGroups("remove", "group removed", func(g *group) bool {
		ro.dropGroup(g, "removed")
		return true
	})
}

func (ro *rollout) expire() {
	below := ro.someVersion()
	ro.do(request{op: "expire", params: object{"below": below}})
	ro.below = max(ro.below, below)
	for _, g := range filter(ro.groups, func(g *group) bool { return g.version < below }) {
		ro.dropGroup(g, "stale")
		ro.seen["group expired"]++
	}
}
