package buffer_test

func init() {
	features = append(features, feature{
		events: []string{"early eviction", "indexed frames"},
		choose: (*trial).chooseFrames,
		define: func(tr *trial, table, _ object) {
			if tr.frames > 0 {
				table["frames"] = object{"fields": []string{"obs", "next_obs"}, "stack": 2, "capacity": tr.frames}
			}
		},
		batch: func(tr *trial, rows []row, columns map[string][]any) {
			if tr.frames > 0 && tr.chance(2) {
				tr.indexFrames(columns, rows)
			}
		},
		appended: (*trial).evictEarly,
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
}

// evictEarly lets the model lose the rows that the table has, if a tight ring may have needed their frames.
func (tr *trial) evictEarly() {
	// However frames are shared, a row has four, and one is shared for at most a quarter of the ring or one row.
	if size := int(tr.Info("table/t").Numbers("size")[0]); tr.tight && size < len(tr.rows) &&
		tr.next-1-tr.rows[len(tr.rows)-size-1].id >= (tr.frames-max(tr.frames/4, 4))/4 {
		tr.rows = tr.rows[len(tr.rows)-size:]
		tr.seen["early eviction"]++
	}
}
