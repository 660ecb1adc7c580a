package buffer_test

// defaulting says whether a trial's table has defaults, which are for its reward and one of its end flags.
type defaulting struct{ on bool }

func init() {
	features = append(features, feature{
		events: []string{"default"},
		choose: func(tr *trial) { stateOf[defaulting](tr).on = tr.chance(3) },
		define: func(tr *trial, _, fields object) {
			if stateOf[defaulting](tr).on {
				fields["reward"].(object)["default"], fields["truncated"].(object)["default"] = 2.5, false
			}
		},
		batch: func(tr *trial, rows []row, columns map[string][]any) {
			if !stateOf[defaulting](tr).on || tr.chance(2) {
				return
			}
			delete(columns, "reward")
			delete(columns, "truncated")
			for i := range rows {
				rows[i].reward, rows[i].truncated = 2.5, false
			}
			tr.seen["default"]++
		},
	})
}
