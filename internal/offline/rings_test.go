package offline

import (
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/tensor"
)

// stacksOfStreams returns the rows of streams that take turns. A stack has four frames of two pixels, on the last axis.
// The first stream's picture is still.
func stacksOfStreams(rows, streams, length int) []tensor.Tensor {
	var obs []int32
	var ids []int64
	var ends []bool
	for row := range rows {
		stream, step := row%streams, row/streams
		for _, sign := range []int32{1, -1} {
			for back := 3; back >= 0; back-- {
				obs = append(obs, sign*int32(stream*(rows+max(step-back, step-step%length))))
			}
		}
		ids, ends = append(ids, int64(stream)), append(ends, step%length == length-1)
	}
	return []tensor.Tensor{
		client.Tensor("obs", obs, rows, 2, 4), client.Tensor("_stream", ids, rows), client.Tensor("reward", make([]float32, rows), rows),
		client.Tensor("terminated", ends, rows), client.Tensor("truncated", make([]bool, rows), rows),
	}
}

func TestAnImportIntoASmallRingNamesACapacityThatDoes(t *testing.T) {
	const definition = `{"capacity": 1000, "episodes": {}, "frames": {"fields": ["obs"], "stack": 4, "axis": -1, "capacity": %v},
		"fields": {"obs": {"dtype": "int32", "shape": [2, 4]}, "reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}}`
	ctx, c, path := t.Context(), serve(t, 1), filepath.Join(t.TempDir(), "a.safetensors")
	importInto := func(table string) (Imported, error) {
		return Import{Server: c, Table: table, Path: path, Progress: quiet}.Run(ctx)
	}
	for _, shape := range [][2]int{{2, 10}, {16, 25}, {64, 1000}} {
		name := func(role string) string { return fmt.Sprint(role, shape[0]) }
		must(c.Define(ctx, client.Table, name("source"), fmt.Sprintf(definition, 1500)))
		must(c.Append(ctx, name("source"), stacksOfStreams(2990, shape[0], shape[1])))
		must(Export{Server: c, Table: name("source"), Path: path, Overwrite: true, Progress: quiet}.Run(ctx))

		must(c.Define(ctx, client.Table, name("cramped"), fmt.Sprintf(definition, 400+5*shape[0])))
		_, err := importInto(name("cramped"))
		advice := regexp.MustCompile(`raise frames.capacity from \d+ to ([5-9]\d\d|1[0-3]\d\d),`).FindStringSubmatch(fmt.Sprint(err))
		if !errors.Is(err, fault.Conflict) || advice == nil || must(c.Describe(ctx, client.Table, name("cramped"))).Appended != 0 {
			t.Fatalf("%v: got %v, want a conflict that names a capacity near the rows, and changes nothing", shape, err)
		}
		must(c.Define(ctx, client.Table, name("advised"), fmt.Sprintf(definition, advice[1])))
		if done := must(importInto(name("advised"))); done.Size != 1000 {
			t.Errorf("%v: a ring of %s holds %d rows, want 1000", shape, advice[1], done.Size)
		}
	}
}

// The table shares a picture among its streams, as only an append with an index can.
func TestANewTableGetsARingThatHoldsTheFile(t *testing.T) {
	ctx, c, path := t.Context(), serve(t, 1), filepath.Join(t.TempDir(), "a.safetensors")
	must(c.Define(ctx, client.Table, "source", `{"capacity": 40, "fields": {"obs": {"dtype": "int32"}}, "frames": {"fields": ["obs"], "stack": 1, "capacity": 8}}`))
	streams := make([]int64, 40)
	for i := range streams {
		streams[i] = int64(i)
	}
	must(c.Append(ctx, "source", []tensor.Tensor{
		client.Tensor("_frames", []int32{7}, 1), client.Tensor("_frame_index", make([]int32, 40), 40, 1), client.Tensor("_stream", streams, 40),
	}))
	must(Export{Server: c, Table: "source", Path: path, Progress: quiet}.Run(ctx))
	for _, overwrite := range []bool{false, true} {
		if done := must(Import{Server: c, Table: fmt.Sprint("new-", overwrite), Path: path, Overwrite: overwrite, Progress: quiet}.Run(ctx)); done.Size != 40 {
			t.Errorf("with overwrite %v the new table holds %d rows, want 40", overwrite, done.Size)
		}
	}
}
