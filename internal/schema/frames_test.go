package schema

import (
	"errors"
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/fault"
)

func parseFrames(frames string) (*Table, error) {
	const first, last = `{"dtype": "uint8", "shape": [12, 5, 5]}`, `{"dtype": "uint8", "shape": [5, 5, 12]}`
	return ParseTable([]byte(`{"capacity": 1000, "fields": {"a": `+first+`, "next.a": `+first+`, "b": `+first+`, "c": `+last+`},
		"frames": `+frames+`}`), 256, 8)
}

func TestFramesGetARingForEachCameraAndOneGroupIsAnObject(t *testing.T) {
	for given, want := range map[string]string{
		`[{"fields": ["next.a", "a"], "stack": 4.0, "axis": 0}]`: `{"fields":["a","next.a"],"stack":4,"capacity":1100}`,
		`{"fields": ["next.a", "a", "b"], "stack": 12}`:          `{"fields":["a","b","next.a"],"stack":12,"capacity":2200}`,
		`{"fields": ["next.a"], "stack": 1}`:                     `{"fields":["next.a"],"stack":1,"capacity":1100}`,
		`[{"fields": ["c"], "stack": 3, "axis": -1}, {"fields": ["a"], "stack": 2, "capacity": 1e2}]`: `[{"fields":["c"],"stack":3,"axis":-1,"capacity":1100},` +
			`{"fields":["a"],"stack":2,"capacity":100}]`,
		`[]`: "", `null`: "",
	} {
		table, err := parseFrames(given)
		if err != nil {
			t.Fatalf("%s: %v", given, err)
		}
		if _, got, _ := strings.Cut(string(Encode(table)), `"frames":`); strings.TrimSuffix(got, "}") != want {
			t.Errorf("%s is described as %s, want %s", given, got, want)
		}
	}
}

func TestFramesThatCannotWorkAreRefusedByTheirPlace(t *testing.T) {
	const a = `{"fields": ["a"], "stack": 4}`
	for given, words := range map[string]string{
		`[` + a + `, ` + a + `]`:                     `frames.1.fields: "a" is also in frames.0`,
		`[` + a + `, {"fields": ["c"], "stack": 4}]`: `frames.1.stack is 4, want 1 or a number that divides the first length of "c"`,
		`[` + a + `, {"fields": ["c"], "stak": 4}]`:  `unknown key "frames.1.stak", want one of fields, stack, axis, capacity`,
		`[` + a + `, null]`:                          `frames.1.fields is missing`,
		`{"fields": ["a"], "stack": 4, "axis": -1}`:  `divides the last length`,
		`{"fields": ["a"], "stack": 5, "axis": 1}`:   `frames.axis is 1`,
		`{"fields": ["a"], "stack": -4}`:             `frames.stack is -4`,
		`{"fields": ["a"]}`:                          `frames.stack is 0`,
		`{"fields": ["a", "c"], "stack": 1}`:         `a list with a group for each`,
		`{"fields": ["a"], "stack": "4"}`:            `"frames.stack"`,
		`4`:                                          `"frames": got a number, want an object`,
	} {
		if _, err := parseFrames(given); !errors.Is(err, fault.Invalid) || !strings.Contains(err.Error(), words) {
			t.Errorf("%s: %v, want invalid with %q", given, err, words)
		}
	}
}

func TestResizeScalesEveryRingAndSparesEarlierCopies(t *testing.T) {
	table, err := parseFrames(`[{"fields": ["a", "b"], "stack": 4}, {"fields": ["c"], "stack": 4, "axis": -1, "capacity": 10}]`)
	if err != nil {
		t.Fatal(err)
	}
	resized := *table
	resized.Resize(500)
	if got := [3]int{*resized.Frames[0].Capacity, *resized.Frames[1].Capacity, *table.Frames[0].Capacity}; got != [3]int{1100, 8, 2200} {
		t.Errorf("the capacities are %v", got)
	}
}
