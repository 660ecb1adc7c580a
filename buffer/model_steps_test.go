package buffer_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func init() {
	features = append(features, feature{
		events: []string{"step behind", "step ahead", "repeated edge", "steps of a window", "steps of a queue", "steps with n-step", "whole episode"},
		actions: func(tr *trial) []func() {
			if !tr.episodes {
				return nil
			}
			return []func(){tr.getSteps, tr.sampleSteps, tr.scanEpisode}
		},
	})
}

// segment returns the rows that a row is linked to, with itself, and its place among them.
func (m *model) segment(origin *row) (rows []*row, at int) {
	rows = slices.DeleteFunc(slices.Clone(m.rows), func(r *row) bool { return r.run != origin.run })
	return rows, slices.Index(rows, origin)
}

// around returns the rows at some offsets from another, with nil where there is none, and the nearest row to each.
func (m *model) around(origin *row, from, to int) (there, nearest []*row) {
	there, nearest = make([]*row, to-from), make([]*row, to-from)
	if origin == nil {
		return there, nearest
	}
	segment, at := m.segment(origin)
	for i := range there {
		place := min(max(at+from+i, 0), len(segment)-1)
		if nearest[i] = segment[place]; place == at+from+i {
			there[i] = segment[place]
		}
	}
	return there, nearest
}

// episode returns the rows of a row's episode, as far as the gaps on either side.
func (m *model) episode(member *row) (rows []*row) {
	if member == nil {
		return nil
	}
	segment, _ := m.segment(member)
	for _, r := range segment {
		if rows = append(rows, r); r.ends() && r.id >= member.id {
			break
		} else if r.ends() {
			rows = nil
		}
	}
	return rows
}

// stepsQuery is the parameters of a read with steps.
type stepsQuery struct {
	ranges map[string][2]int // by field
	edge   bool
	nStep  int
	text   string
}

func (tr *trial) newStepsQuery() stepsQuery {
	q := stepsQuery{ranges: map[string][2]int{}, edge: tr.chance(2)}
	from, length := 0, 0
	for i := range 1 + tr.random.IntN(4) {
		if i == 0 || tr.chance(2) { // or else two fields share their offsets
			from, length = tr.random.IntN(9)-5+pick(tr.random, 0, 0, 0, 0, -68, 68, -1<<40), 1+tr.random.IntN(5)
		}
		q.ranges[pick(tr.random, tr.fields()...)] = [2]int{from, from + length}
	}
	var items []string
	for _, field := range slices.Backward(slices.Sorted(maps.Keys(q.ranges))) {
		offsets := q.ranges[field]
		item := fmt.Sprint(field, ":", offsets[0])
		if offsets[1] > offsets[0]+1 || tr.chance(2) {
			item += fmt.Sprint(":", offsets[1])
		}
		items = append(items, item)
	}
	if q.text = "steps=" + strings.Join(items, ","); q.edge {
		q.text += "&pad=edge"
	}
	if tr.length == 0 && tr.chance(2) {
		q.nStep = pick(tr.random, 1, 3, 100)
		q.text += fmt.Sprint("&gamma=0.5&n_step=", q.nStep)
		tr.seen["steps with n-step"]++
	}
	return q
}

func (tr *trial) getSteps() {
	q, width := tr.newStepsQuery(), 1
	if tr.length > 0 && tr.chance(2) {
		width = 2
	}
	var windows [][]int
	var named, origins []*row
	for range 1 + tr.random.IntN(6) {
		window := make([]int, width)
		for i := range window {
			window[i] = tr.someID()
			named = append(named, tr.find(window[i]))
		}
		windows, origins = append(windows, window), append(origins, tr.find(window[0]))
	}
	ids := list(windows)
	if width == 1 {
		ids = list(slices.Concat(windows...))
	}
	reply := tr.Do("table/t/get?"+q.text, `{"_id": `+ids+`}`)
	tr.compareRows(reply, named, "_found")
	tr.compareSteps(reply, q, named, origins)
}

func (tr *trial) sampleSteps() {
	q, n := tr.newStepsQuery(), 1+tr.random.IntN(min(8, max(1, len(tr.rows))))
	path := fmt.Sprintf("table/t/sample?n=%d&seed=%d&%s", n, tr.random.Int(), q.text)
	if total, _ := tr.masses(tr.starts(tr.capacity)); total == 0 {
		tr.Refuse(path, "", fault.NotReady)
		return
	}
	reply := tr.Do(path, "")
	var drawn, origins []*row
	for i, id := range reply.Numbers("_id") {
		if drawn = append(drawn, tr.find(int(id))); i%max(tr.length, 1) == 0 {
			origins = append(origins, tr.find(int(id)))
		}
	}
	tr.compareSteps(reply, q, drawn, origins)
	if tr.sampled += n; tr.kind == "fifo" {
		tr.rows = tr.rows[n:]
		tr.seen["steps of a queue"]++
	} else if tr.length > 0 {
		tr.seen["steps of a window"]++
	}
}

// compareSteps checks every field of a read. Those that steps does not name come from own, or from its transitions.
func (tr *trial) compareSteps(reply graphtest.Reply, q stepsQuery, own, origins []*row) {
	tr.t.Helper()
	if q.nStep > 0 {
		discounts := make([]float64, len(own))
		for i, r := range own {
			if r != nil {
				own[i], discounts[i] = tr.nStep(r, q.nStep, 0.5)
			}
		}
		tr.Match(reply, `{"_discount": `+list(discounts)+`}`)
	}
	for _, field := range tr.fields() {
		offsets, isNamed := q.ranges[field]
		if !isNamed {
			tr.compareRows(reply, own, field)
			continue
		}
		var there, given []*row
		for _, origin := range origins {
			rows, nearest := tr.around(origin, offsets[0], offsets[1])
			tr.countSteps(q, origin, rows)
			if there = append(there, rows...); q.edge {
				rows = nearest
			}
			given = append(given, rows...)
		}
		tr.compareRows(reply, given, field)
		tr.compareRows(graphtest.Reply{"_mask": reply["_mask."+field]}, there, "_mask")
	}
}

func (tr *trial) countSteps(q stepsQuery, origin *row, rows []*row) {
	for _, r := range rows {
		switch {
		case r == nil && origin != nil && q.edge:
			tr.seen["repeated edge"]++
		case r != nil && r.id < origin.id:
			tr.seen["step behind"]++
		case r != nil && r.id > origin.id:
			tr.seen["step ahead"]++
		}
	}
}

func (tr *trial) scanEpisode() {
	id := tr.someID()
	path, want := fmt.Sprint("table/t/scan?episode=", id), tr.episode(tr.find(id))
	if len(want) > 1 {
		tr.seen["whole episode"]++
	}
	if from := max(0, tr.someID()); tr.chance(3) {
		path, want = fmt.Sprint(path, "&from=", from), slices.DeleteFunc(want, func(r *row) bool { return r.id < from })
	}
	if newest := 1 + tr.random.IntN(tr.capacity); tr.chance(3) {
		among := tr.rows[max(0, len(tr.rows)-newest):]
		path, want = fmt.Sprint(path, "&newest=", newest), slices.DeleteFunc(want, func(r *row) bool { return !slices.Contains(among, r) })
	}
	if n := tr.random.IntN(4); tr.chance(3) {
		path, want = fmt.Sprint(path, "&n=", n), want[:min(n, len(want))]
	}
	tr.compareRows(tr.Do(path, ""), want, append(tr.fields(), "_id", "_stream")...)
}
