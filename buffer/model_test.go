package buffer_test

import (
	"maps"
	"math"
	"slices"
)

// model is a table written the slow, obvious way: a list of rows, searched from end to end.
type model struct {
	capacity       int
	kind           string
	alpha          float64
	episodes       bool
	length, stride int // of a window; 0 without sequences
	ends           string
	evict          string         // empty for a ring
	extra          map[string]int // the fields that features add, and how many numbers each has for a missing row
	late           []string       // those of them that are late

	rows         []*row
	next         int
	maxPriority  float64
	sampled      int
	evictedEarly int
	restored     int // the first id since start-up
}

type row struct {
	id, stream            int
	run, step             int // a run is named by the id of its first row
	x, reward, priority   float64
	obs, nextObs          []float64
	terminated, truncated bool
	beforeGap             bool
	numbered              bool
	number                int                  // its _step
	extra                 map[string][]float64 // the values of the model's extra fields
}

func (r *row) ends() bool { return r.terminated || r.truncated }

// get returns the value of an extra field that has one whole number.
func (r *row) get(name string) int { return int(r.extra[name][0]) }

// has reports whether some late fields are all set.
func (r *row) has(late []string) bool {
	return !slices.ContainsFunc(late, func(name string) bool { return r.get("_has."+name) == 0 })
}

// isPool reports whether the table evicts other rows than the oldest. It then has no episodes, frames or queue.
func (m *model) isPool() bool { return m.evict != "" }

func (m *model) hasPriorities() bool { return m.kind == "prioritized" || m.evict == "lowest" }

// clone returns a model that shares nothing that a step may change.
func (m *model) clone() model {
	c := *m
	c.rows, c.extra = nil, maps.Clone(m.extra)
	for _, r := range m.rows {
		copied := *r
		copied.extra = maps.Clone(r.extra)
		c.rows = append(c.rows, &copied)
	}
	return c
}

// value returns the numbers that a reply has for one row of a tensor. A nil row is missing.
func (m *model) value(r *row, name string) []float64 {
	found, flag := r != nil, map[bool]float64{true: 1}
	if !found {
		r = &row{id: -1, obs: []float64{0, 0}, nextObs: []float64{0, 0}, extra: map[string][]float64{name: make([]float64, m.extra[name])}}
	}
	switch name {
	case "obs":
		return r.obs
	case "next_obs":
		return r.nextObs
	case "_id":
		return []float64{float64(r.id)}
	case "_stream":
		return []float64{float64(r.stream)}
	case "_position":
		return []float64{float64(r.step)}
	case "_priority":
		return []float64{r.priority}
	case "x":
		return []float64{r.x}
	case "reward":
		return []float64{r.reward}
	case "_found", "_mask":
		return []float64{flag[found]}
	case "_gap":
		return []float64{flag[r.beforeGap]}
	case "terminated":
		return []float64{flag[r.terminated]}
	case "truncated":
		return []float64{flag[r.truncated]}
	}
	return r.extra[name]
}

func (m *model) find(id int) *row {
	if i := slices.IndexFunc(m.rows, func(r *row) bool { return r.id == id }); i >= 0 {
		return m.rows[i]
	}
	return nil
}

func (m *model) findAll(ids []int) (rows []*row) {
	for _, id := range ids {
		rows = append(rows, m.find(id))
	}
	return rows
}

func (m *model) newest(stream int) *row {
	for _, r := range slices.Backward(m.rows) {
		if r.stream == stream {
			return r
		}
	}
	return nil
}

// room returns how many rows fit before one must go. In a ring, removed rows that are newer than the oldest keep theirs.
func (m *model) room() int {
	if len(m.rows) == 0 || m.isPool() {
		return m.capacity - len(m.rows)
	}
	return m.capacity - (m.next - m.rows[0].id)
}

// remove takes a row out, if it is there. The rows after it keep their steps, in a run of their own.
func (m *model) remove(id int) {
	gone := m.find(id)
	if gone == nil {
		return
	}
	m.rows = slices.DeleteFunc(m.rows, func(r *row) bool { return r == gone })
	for _, r := range m.rows {
		if r.run == gone.run && r.id > id {
			r.run = -1 - id
		} else if r.run == gone.run && r.step == gone.step-1 {
			r.beforeGap = true
		}
	}
}

// separate puts a gap between neighbours of a stream that reach into a stretch of ids, and returns how many.
func (m *model) separate(stream, from, to int) (gaps int) {
	for _, earlier := range m.rows {
		rest := m.following(earlier, m.capacity)[1:]
		if earlier.stream != stream || len(rest) == 0 || earlier.id >= to || rest[0].id < from {
			continue
		}
		for _, r := range rest {
			r.run = rest[0].id
		}
		earlier.beforeGap, gaps = true, gaps+1
	}
	return gaps
}

// cutBelow puts a gap after a stream's newest row, if that has a lower id and could be continued.
func (m *model) cutBelow(id, stream int) {
	if last := m.newest(stream); last != nil && last.id < id && m.isOpen(last) {
		last.beforeGap = true
	}
}

func (m *model) isOpen(last *row) bool { return !last.beforeGap && (!last.ends() || m.ends == "cross") }

// add appends a row. A negative priority stands for none. Its step is its _position.
// A pool grows beyond its capacity, until settleEvictions.
func (m *model) add(r row) {
	if m.room() == 0 && !m.isPool() {
		m.rows = m.rows[1:]
	}
	r.id, r.run, m.next = m.next, m.next, m.next+1
	if last := m.newest(r.stream); last != nil && m.isOpen(last) {
		if r.numbered && last.numbered && r.number != last.number+1 && (r.number != 0 || !last.ends()) {
			last.beforeGap = true
		} else {
			r.run, r.step = last.run, last.step+1
		}
	}
	if r.priority < 0 {
		r.priority = m.maxPriority
	}
	m.rows, m.maxPriority = append(m.rows, &r), max(m.maxPriority, r.priority)
}

// following returns a row and those after it in its run, up to a number.
func (m *model) following(first *row, most int) (rows []*row) {
	for _, r := range m.rows {
		if r.run == first.run && r.id >= first.id && len(rows) < most {
			rows = append(rows, r)
		}
	}
	return rows
}

// window returns the rows of the window that starts at a row, or nil if none does. Without sequences it is that row alone.
func (m *model) window(first *row, stride int) []*row {
	if m.length == 0 {
		return []*row{first}
	}
	window := m.following(first, m.length)
	if complete := len(window) == m.length || m.ends == "pad" && window[len(window)-1].ends(); !complete || first.step%stride != 0 {
		return nil
	}
	return window
}

// padded returns a window with nil for each row that it lacks.
func (m *model) padded(window []*row) []*row {
	return slices.Concat(window, make([]*row, max(0, m.length-len(window))))
}

// starts returns the rows that a draw can start at, among the newest.
func (m *model) starts(newest int) (starts []*row) {
	for _, r := range m.rows[max(0, len(m.rows)-newest):] {
		if m.window(r, m.stride) != nil && r.has(m.late) {
			starts = append(starts, r)
		}
	}
	return starts
}

func (m *model) mass(r *row) float64 {
	switch {
	case m.kind != "prioritized":
		return 1
	case r.priority == 0:
		return 0
	}
	return math.Pow(r.priority, m.alpha)
}

// masses returns the sum of some rows' masses, and the least that is positive.
func (m *model) masses(rows []*row) (total, least float64) {
	least = math.Inf(1)
	for _, r := range rows {
		if mass := m.mass(r); mass > 0 {
			total, least = total+mass, min(least, mass)
		}
	}
	return total, least
}

// nStep returns the transition that starts at a row, and its discount.
func (m *model) nStep(first *row, steps int, gamma float64) (*row, float64) {
	window := m.following(first, steps)
	joined, last := *first, window[len(window)-1]
	joined.reward, joined.nextObs, joined.terminated, joined.truncated = 0, last.nextObs, last.terminated, last.truncated
	for k, r := range window {
		joined.reward += math.Pow(gamma, float64(k)) * r.reward
	}
	if last.terminated {
		return &joined, 0
	}
	return &joined, math.Pow(gamma, float64(len(window)))
}
