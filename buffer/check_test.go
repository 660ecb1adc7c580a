package buffer_test

import (
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// Replaying one column into a table that is in use changes what is stored, and leaves what follows from it out of date.
func TestCheckNoticesStateThatIsOutOfStep(t *testing.T) {
	for words, column := range map[string]effect.Column{
		"has the mass":         {Name: "_priority", Data: elem.Bytes([]float32{7})},
		"has the priority":     {Name: "_priority", Data: elem.Bytes([]float32{-1})},
		"wrongly linked":       {Name: "_marks", Data: []byte{4}},
		"open streams":         {Name: "_stream", Data: elem.Bytes([]int64{9})},
		"could be overwritten": {Name: "_frames", Data: elem.Bytes([]int32{0})},
		"a bitmap has":         {Name: "_removed", Data: elem.Bytes([]uint64{2})},
	} {
		r := graphtest.On(t, host.New(0), graph.Limits{})
		journal := r.Restore()
		r.Make("table/t", definition(8, `"x": {"dtype": "float32"}`, byPriority,
			`"episodes": {"terminated": "", "truncated": ""}`, `"frames": {"fields": ["x"], "stack": 1}`))
		r.Do("table/t/append", `{"x": [1, 2, 3], "_stream": [0, 0, 0]}`)
		r.Check(r.Engine.Check())

		change, slot := journal.Sets[1].Changes[0], int32(1)
		if column.Name == "_removed" {
			slot = 0
		}
		change.Writes = []effect.Write{{Slots: []int32{slot}, Columns: []effect.Column{column}}}
		r.Check(r.Replay(&effect.Set{Changes: []effect.Change{change}}))
		if err := r.Engine.Check(); err == nil || !strings.Contains(err.Error(), words) {
			t.Errorf("after a stray %s: got %v, want %q", column.Name, err, words)
		}
		r.Check(r.Remove(graph.Table, "t"))
	}
}
