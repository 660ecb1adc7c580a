package buffer_test

// placement says where a trial's table is. The model is the same for all.
type placement struct{ onDisk bool }

func init() {
	features = append(features, feature{
		events: []string{"append on disk"},
		choose: func(tr *trial) { stateOf[placement](tr).onDisk = tr.chance(4) },
		define: func(tr *trial, table, _ object) {
			if stateOf[placement](tr).onDisk {
				table["device"] = "disk"
			}
		},
		appended: func(tr *trial) {
			if tr.Info("table/t")["disk_bytes"] != nil {
				tr.seen["append on disk"]++
			}
		},
	})
}
