package buffer_test

import (
	"fmt"
	"slices"
)

// A trial with frames keeps obs and next_obs in one ring. It may have a second camera, wrist, with a ring of its own:
// two frames of two pixels and two planes, joined on the last axis.
func init() {
	features = append(features, feature{
		events: []string{"early eviction", "indexed frames", "second camera"},
		choose: (*trial).chooseFrames,
		define: (*trial).defineFrames,
		batch: func(tr *trial, rows []row, columns map[string][]any) {
			if tr.frames > 0 && tr.chance(2) {
				tr.indexFrames(columns, rows, "", func(r row) []float64 { return slices.Concat(r.nextObs, r.obs) }, func(frame float64) any { return frame })
				delete(columns, "obs")
				delete(columns, "next_obs")
			}
			if tr.extra["wrist"] > 0 {
				tr.addWrist(rows, columns)
			}
		},
		appended: (*trial).evictEarly,
		compare: func(tr *trial) {
			if tr.frames > 0 {
				tr.Match(tr.Info("table/t"), fmt.Sprintf(`{"evicted_early": %d}`, tr.evictedEarly))
			}
		},
	})
}

func (tr *trial) chooseFrames() {
	if tr.kind == "fifo" || tr.isPool() || tr.chance(2) {
		return
	}
	if tr.frames, tr.tight = 100*tr.capacity, tr.chance(2); tr.tight {
		// The model does not know when, within a batch, a stream is forgotten and its stride starts anew.
		tr.frames, tr.stride = 8+tr.random.IntN(tr.capacity), 1
	}
	if tr.chance(2) {
		tr.extra["wrist"] = 8
		tr.seen["second camera"]++
	}
}

func (tr *trial) defineFrames(table, fields object) {
	groups := []object{{"fields": []string{"obs", "next_obs"}, "stack": 2, "capacity": tr.frames}}
	if tr.extra["wrist"] > 0 {
		fields["wrist"] = object{"dtype": "int16", "shape": []int{2, 4}}
		groups = append(groups, object{"fields": []string{"wrist"}, "stack": 2, "axis": -1, "capacity": (tr.frames + 1) / 2})
	}
	if tr.frames > 0 {
		table["frames"] = groups
	}
}

// addWrist gives rows their second camera. Its frames often repeat less than the first one's, so that either ring may fill first.
func (tr *trial) addWrist(rows []row, columns map[string][]any) {
	noise := pick(tr.random, 0.0, 1)
	frames := func(r row) []float64 { return []float64{r.obs[1], r.nextObs[1] + noise*r.x} }
	pixels := func(frame float64) [][]float64 { return [][]float64{{frame, frame + 2000}, {-frame, 7}} }
	for _, r := range rows {
		a, b := pixels(frames(r)[0]), pixels(frames(r)[1])
		stack := [][]float64{slices.Concat(a[0], b[0]), slices.Concat(a[1], b[1])}
		r.extra["wrist"], columns["wrist"] = slices.Concat(stack...), append(columns["wrist"], stack)
	}
	if tr.frames > 0 && tr.chance(2) {
		tr.indexFrames(columns, rows, ".wrist", frames, func(frame float64) any { return pixels(frame) })
		delete(columns, "wrist")
	}
}

// indexFrames adds a group's _frames and _frame_index to a batch. A frame is known by a number, and sent as its value.
// Some frames are sent twice, some are not used, and their order is random.
func (tr *trial) indexFrames(columns map[string][]any, rows []row, suffix string, framesOf func(row) []float64, value func(float64) any) {
	frames := []float64{-1}
	for _, r := range rows {
		for _, frame := range framesOf(r) {
			if !slices.Contains(frames, frame) || tr.chance(20) {
				frames = slices.Insert(frames, tr.random.IntN(len(frames)+1), frame)
			}
		}
	}
	for _, r := range rows {
		var numbers []int
		for _, frame := range framesOf(r) {
			from := tr.random.IntN(len(frames))
			numbers = append(numbers, (from+slices.Index(slices.Concat(frames[from:], frames), frame))%len(frames))
		}
		columns["_frame_index"+suffix] = append(columns["_frame_index"+suffix], numbers)
	}
	for _, frame := range frames {
		columns["_frames"+suffix] = append(columns["_frames"+suffix], value(frame))
	}
	tr.seen["indexed frames"]++
}

// evictEarly lets the model lose the rows that the table has, if a tight ring may have needed their frames.
func (tr *trial) evictEarly() {
	if !tr.tight {
		return
	}
	info := tr.Info("table/t")
	size, counted := int(info.Numbers("size")[0]), int(info.Numbers("evicted_early")[0])
	lost := len(tr.rows) - size
	// However frames are shared, a row has four, and one is shared for at most two thirds of the ring.
	// The second camera has half the frames in half the ring.
	if lost > 0 && tr.next-1-tr.rows[lost-1].id >= tr.frames/3/4 {
		tr.rows = tr.rows[lost:]
		tr.seen["early eviction"]++
	}
	// The count also has the rows that went early, and that the rest of their batch would have overwritten anyway.
	if counted < tr.evictedEarly+lost || counted > tr.next-size {
		tr.t.Fatalf("evicted_early went from %d to %d as %d rows were lost", tr.evictedEarly, counted, lost)
	}
	tr.evictedEarly = counted
}
