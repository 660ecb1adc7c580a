package schema

import (
	"errors"
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/fault"
)

const stepFields = `"capacity": 8, "fields": {"obs": {"dtype": "uint8", "shape": [4, 2]}, "next_obs": {"dtype": "uint8", "shape": [4, 2]},
	"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}`

func encoded(t *testing.T, text string) []byte {
	t.Helper()
	table, err := ParseTable([]byte(text), 256, 8)
	if err != nil {
		t.Fatal(err)
	}
	return Encode(table)
}

func TestDefaultsAreFilledIn(t *testing.T) {
	short := encoded(t, `{`+stepFields+`, "sampler": {"kind": "prioritized"}, "episodes": {}, "sequence": {"length": 2e0},
		"frames": {"fields": ["obs", "next_obs"], "stack": 4.0}}`)
	long := encoded(t, `{`+stepFields+`, "sampler": {"kind": "prioritized", "alpha": 0.60, "epsilon": 0.000001}, "min_size": 1,
		"episodes": {"reward": "reward", "terminated": "terminated", "truncated": "truncated", "next": ["next_obs"]},
		"sequence": {"length": 2, "stride": 1, "ends": "stop"}, "frames": {"fields": ["next_obs", "obs"], "stack": 4, "capacity": 16}}`)
	if found := Difference(short, long); found != "" {
		t.Error(found)
	}
	if again := encoded(t, string(short)); string(again) != string(short) {
		t.Errorf("%s reads back as %s", short, again)
	}
}

func TestDifferenceNamesThePlace(t *testing.T) {
	have := encoded(t, `{"capacity": 4, "fields": {"x": {"dtype": "int8", "shape": [2]}}}`)
	for text, want := range map[string]string{
		`{"capacity": 5, "fields": {"x": {"dtype": "int8", "shape": [2]}}}`:                "capacity is 4, not 5",
		`{"capacity": 4, "fields": {"x": {"dtype": "int8", "shape": [3]}}}`:                "fields.x.shape is [2], not [3]",
		`{"capacity": 4, "fields": {"a": {"dtype": "int8"}}}`:                              `fields.a is absent, not {"dtype":"int8","shape":[]}`,
		`{"capacity": 4, "fields": {"x": {"dtype": "int8", "shape": [2]}}, "min_size": 3}`: "",
	} {
		if got := Difference(have, encoded(t, text), "min_size"); got != want {
			t.Errorf("%s: %q, want %q", text, got, want)
		}
	}
}

func TestTablesThatCannotWorkAreRefusedWithTheReason(t *testing.T) {
	one := `"capacity": 4, "fields": {"x": {"dtype": "int8"}}`
	for text, words := range map[string]string{
		`"fields": {"x": {"dtype": "int8"}}`:                                                    `"capacity" is missing`,
		`"capacity": 1.5`:                                                                       `"capacity": got 1.5, want a whole number`,
		`"capacity": "4"`:                                                                       `"capacity": got "4"`,
		`"capacity": 4`:                                                                         `"fields" is missing`,
		`"capacity": 4, "fields": []`:                                                           `"fields": got a list, want an object`,
		`"capacity": 4, "fields": {"_x": {"dtype": "int8"}}`:                                    `field name "_x"`,
		`"capacity": 4, "fields": {"x": {}}`:                                                    `field "x": "dtype" is missing`,
		`"capacity": 4, "fields": {"x": {"dtype": "float"}}`:                                    `"fields.x.dtype": unknown dtype "float"`,
		`"capacity": 4, "fields": {"x": {"dtype": "int8", "shape": [-1]}}`:                      "every length must be 1 or more",
		one + `, "sampler": {"kind": "prioritized", "alhpa": 1}`:                                `unknown key "sampler.alhpa", want one of kind, alpha, epsilon`,
		one + `, "sampler": {"kind": "heap"}`:                                                   `unknown kind "heap"`,
		one + `, "sampler": {"alpha": 1}`:                                                       `need the kind "prioritized"`,
		one + `, "sampler": {"kind": "prioritized", "alpha": -1}`:                               "alpha is -1",
		one + `, "sampler": {"kind": "prioritized", "epsilon": -1}`:                             "epsilon is -1",
		one + `, "min_size": 5`:                                                                 "min_size is 5, want 0 to 4",
		one + `, "rate_limit": {"samples_per_insert": 1}`:                                       "tolerance is 0",
		one + `, "episodes": {}`:                                                                `there is no field "terminated"`,
		one + `, "sequence": {"length": 2}`:                                                     `needs "episodes"`,
		stepFields + `, "episodes": {"reward": "r"}`:                                            `episodes.reward: there is no field "r"`,
		stepFields + `, "episodes": {"truncated": "obs"}`:                                       "want one value",
		stepFields + `, "episodes": {"next": ["goal"]}`:                                         `episodes.next: there is no field "goal"`,
		stepFields + `, "episodes": {}, "sequence": {"length": 9}`:                              "want 1 to the capacity, 8",
		stepFields + `, "episodes": {}, "sequence": {"length": 4}, "min_size": 6`:               "want 0 to 5",
		stepFields + `, "episodes": {}, "sequence": {"length": 2, "stride": 2}`:                 "ends spelled out",
		stepFields + `, "episodes": {}, "sequence": {"length": 2, "stride": 0}`:                 "stride is 0",
		stepFields + `, "frames": {"fields": ["obs", "reward"], "stack": 4}`:                    "want one dtype and shape",
		stepFields + `, "frames": {"fields": ["obs"], "stack": 3}`:                              "frames.stack is 3",
		stepFields + `, "frames": {"fields": ["obs"], "stack": 4, "capacity": 7}`:               "the frames of two rows",
		stepFields + `, "frames": {"fields": ["obs"], "stack": 4}, "sampler": {"kind": "fifo"}`: "a fifo queue takes no",
	} {
		_, err := ParseTable([]byte("{"+text+"}"), 256, 8)
		if !errors.Is(err, fault.Invalid) || !strings.Contains(err.Error(), words) {
			t.Errorf("%s: %v, want invalid with %q", text, err, words)
		}
	}
}

func TestSizesPastTheLimitsAreTooLarge(t *testing.T) {
	for _, fields := range []string{
		`"a": {"dtype": "int8"}, "b": {"dtype": "int8"}, "c": {"dtype": "int8"}`,
		`"a": {"dtype": "int8", "shape": [1, 1, 1]}`,
		`"a": {"dtype": "int8", "shape": [4294967296, 4294967296]}`,
	} {
		if _, err := ParseTable([]byte(`{"capacity": 1, "fields": {`+fields+`}}`), 2, 2); !errors.Is(err, fault.TooLarge) {
			t.Errorf("%s: %v, want too large", fields, err)
		}
	}
}

func TestAVariableTakesOrChecksTheShapeOfItsValue(t *testing.T) {
	v, initial, err := ParseVariable([]byte(`{"dtype": "uint8", "value": [[1, 2]]}`), 8, 1<<20)
	if err != nil || string(Encode(v)) != `{"dtype":"uint8","shape":[1,2]}` || string(initial) != "\x01\x02" {
		t.Errorf("got %v, %v, %v", v, initial, err)
	}
	for _, text := range []string{`{"dtype": "uint8", "shape": [3], "value": [1, 2]}`, `{"dtype": "uint8", "value": 256}`, `{"value": 1}`} {
		if _, _, err := ParseVariable([]byte(text), 8, 1<<20); !errors.Is(err, fault.Invalid) {
			t.Errorf("%s: %v, want invalid", text, err)
		}
	}
}

func TestBrokenJSONIsReportedByLine(t *testing.T) {
	_, err := ParseTable([]byte("{\r\n  \"capacity\": 4,\r\n  fields: {}\r\n}"), 256, 8)
	if !errors.Is(err, fault.Malformed) || !strings.Contains(err.Error(), "line 3") {
		t.Errorf("got %v, want malformed on line 3", err)
	}
}

func TestPythonsBareNaNInADefinitionIsNamed(t *testing.T) {
	for _, value := range []string{"NaN", "[1, -Infinity]"} {
		_, _, err := ParseVariable([]byte(`{"dtype": "float32", "value": `+value+`}`), 8, 1<<20)
		if !errors.Is(err, fault.Malformed) || !strings.Contains(err.Error(), "no bare NaN") {
			t.Errorf("%s: got %v", value, err)
		}
	}
}
