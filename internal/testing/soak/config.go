package main

import (
	"encoding/json"

	"github.com/replayring/replayring/tensor"
)

const (
	replayCapacity  = 50_000
	windowsCapacity = 20_000
	queueCapacity   = 256
	batchSize       = 64
	logFactor       = 1
	topic           = "soak"
)

// configuration returns the server's --config.
func configuration(brokers []string) ([]byte, error) {
	type object = map[string]any
	fields, inputs := object{}, object{}
	appended, drawn := object{"_stream": "stream"}, object{"_id": "batch._id", "_discount": "batch._discount", "runs": "runs.new"}
	for _, t := range rowsOf(nil) {
		fields[t.Name] = tensor.Spec{DType: t.DType, Shape: t.Shape[1:]}
		inputs[t.Name] = tensor.Spec{DType: t.DType, Shape: append([]int{-1}, t.Shape[1:]...)}
		appended[t.Name], drawn[t.Name] = t.Name, "batch."+t.Name
	}
	return json.MarshalIndent(object{
		"tables": object{
			"replay": object{
				"capacity": replayCapacity, "fields": fields, "sampler": object{"kind": "prioritized"}, "episodes": object{},
				"frames": object{"fields": []string{"obs", "next_obs"}, "stack": stack, "capacity": 2 * replayCapacity},
			},
			"windows": object{"capacity": windowsCapacity, "fields": fields, "episodes": object{}, "sequence": object{"length": windowLength}},
			"queue":   object{"capacity": queueCapacity, "fields": fields, "sampler": object{"kind": "fifo"}},
		},
		"variables": object{"observed": object{"dtype": "int64"}, "learned": object{"dtype": "int64"}},
		"graphs": object{
			// observe counts the rows that it appends, so the count before it is the first new id.
			"observe": object{
				"inputs": inputs,
				"nodes": []object{
					{"id": "added", "op": "append", "table": "windows", "in": appended},
					{"id": "lengths", "op": "shape", "in": []any{"step"}},
					{"id": "n", "op": "reduce_sum", "in": []any{"lengths"}},
					{"id": "count", "op": "assign_add", "variable": "observed", "in": []any{"n"}},
				},
				"outputs": object{"_id": "added._id", "before": "count.old"},
			},
			// learn counts its run before it may have to wait, so a wait must undo that.
			"learn": object{
				"nodes": []object{
					{"id": "runs", "op": "assign_add", "variable": "learned", "in": []any{1}},
					{"id": "batch", "op": "sample", "table": "replay", "n": batchSize, "n_step": returnSteps, "gamma": gamma},
				},
				"outputs": drawn,
			},
		},
		"sources": object{"actors": object{"brokers": brokers, "topic": topic, "table": "replay"}},
	}, "", "  ")
}
