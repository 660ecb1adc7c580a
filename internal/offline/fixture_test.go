package offline

import (
	"bytes"
	"encoding/json"
	"path/filepath"
	"reflect"
	"testing"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

// The files in testdata/v0.1.0 were written by `replayring export` of release 0.1.0. Never write them again:
// they stand for the files that users have kept.
var releasedExports = map[string]struct {
	definition, rows string
	ready            int64
}{
	// Its ring had wrapped, so the file's ids start at 2. One priority was updated after the append.
	"replay": {
		definition: `{"capacity": 5, "min_size": 2,
			"fields": {"obs": {"dtype": "uint8", "shape": [2, 2]}, "next_obs": {"dtype": "uint8", "shape": [2, 2]},
				"logits": {"dtype": "bfloat16", "shape": [2]}, "reward": {"dtype": "float32", "shape": []},
				"terminated": {"dtype": "bool", "shape": []}, "truncated": {"dtype": "bool", "shape": []}},
			"sampler": {"kind": "prioritized", "alpha": 0.5, "epsilon": 0.001},
			"rate_limit": {"samples_per_insert": 2, "tolerance": 100},
			"episodes": {"reward": "reward", "terminated": "terminated", "truncated": "truncated", "next": ["next_obs"]},
			"frames": {"fields": ["next_obs", "obs"], "stack": 2, "capacity": 32}}`,
		rows: `{"_id": [0, 1, 2, 3, 4], "_priority": [0.25, 2.0, 0.0, 0.5, 8.0], "_stream": [7, -3, 7, -3, 7],
			"obs": [[[1, 1], [2, 2]], [[20, 20], [21, 21]], [[2, 2], [3, 3]], [[21, 21], [22, 22]], [[9, 9], [9, 9]]],
			"next_obs": [[[2, 2], [3, 3]], [[21, 21], [22, 22]], [[3, 3], [4, 4]], [[22, 22], [23, 23]], [[9, 9], [10, 10]]],
			"logits": [[0.5, -1.0], [1.5, -2.0], [2.5, -4.0], [3.5, -8.0], [256.0, 0.125]], "reward": [1.0, 10.0, 2.0, 20.0, 4.0],
			"terminated": [false, false, true, false, false], "truncated": [false, false, false, true, false]}`,
		ready: 5,
	},
	// It has every dtype. Its first row had been taken.
	"queue": {
		definition: `{"capacity": 4, "min_size": 1, "sampler": {"kind": "fifo"}, "fields": {
			"bool": {"dtype": "bool", "shape": []}, "u8": {"dtype": "uint8", "shape": []}, "i8": {"dtype": "int8", "shape": []},
			"u16": {"dtype": "uint16", "shape": []}, "i16": {"dtype": "int16", "shape": []},
			"u32": {"dtype": "uint32", "shape": []}, "i32": {"dtype": "int32", "shape": []},
			"u64": {"dtype": "uint64", "shape": []}, "i64": {"dtype": "int64", "shape": []},
			"f16": {"dtype": "float16", "shape": []}, "bf16": {"dtype": "bfloat16", "shape": []},
			"f32": {"dtype": "float32", "shape": []}, "nested/f64": {"dtype": "float64", "shape": []}}}`,
		rows: `{"_id": [0, 1], "bool": [true, false], "u8": [1, 255], "i8": [-128, 127], "u16": [1, 65535], "i16": [-32768, 32767],
			"u32": [1, 4294967295], "i32": [-2147483648, 2147483647],
			"u64": [1, 18446744073709551615], "i64": [-9223372036854775808, 9223372036854775807],
			"f16": [-0.5, 65504.0], "bf16": [-0.5, "Infinity"], "f32": [0.1, "NaN"], "nested/f64": [0.1, -1e+300]}`,
		ready: 2,
	},
	// Its first episode has two windows, and its second none yet.
	"windows": {
		definition: `{"capacity": 8, "min_size": 1, "sampler": {"kind": "uniform"},
			"fields": {"x": {"dtype": "int16", "shape": []}, "done": {"dtype": "bool", "shape": []}, "cut": {"dtype": "bool", "shape": []}},
			"episodes": {"reward": "", "terminated": "done", "truncated": "cut", "next": []},
			"sequence": {"length": 2, "stride": 1, "ends": "stop"}}`,
		rows: `{"_id": [0, 1, 2, 3], "_stream": [1, 1, 1, 1], "x": [1, 2, 3, 4],
			"done": [false, false, true, false], "cut": [false, false, false, false]}`,
		ready: 2,
	},
}

// wantJSON compares numbers by their digits, so that 64-bit integers are not rounded.
func wantJSON(t *testing.T, got []byte, want string) {
	t.Helper()
	parse := func(text []byte) (value any) {
		decoder := json.NewDecoder(bytes.NewReader(text))
		decoder.UseNumber()
		if err := decoder.Decode(&value); err != nil {
			t.Fatal(err)
		}
		return value
	}
	if !reflect.DeepEqual(parse(got), parse([]byte(want))) {
		t.Errorf("got %s\nwant %s", got, want)
	}
}

func TestTheFirstReleasesExportsImportWhole(t *testing.T) {
	for name, want := range releasedExports {
		for _, file := range []string{name + ".safetensors", name + ".npz"} {
			t.Run(file, func(t *testing.T) {
				ctx, c := t.Context(), serve(t, 1)
				done := must(Import{Server: c, Table: name, Path: filepath.Join("testdata", "v0.1.0", file), Progress: quiet}.Run(ctx))
				table := must(c.Describe(ctx, client.Table, name))
				if len(done.Ignored) > 0 || table.Ready != want.ready {
					t.Errorf("the import left out %q and %d rows are ready, want nothing and %d", done.Ignored, table.Ready, want.ready)
				}
				wantJSON(t, schema.Encode(must(definitionOf(table))), want.definition)
				var rows bytes.Buffer
				if err := tensor.WriteJSON(&rows, must(c.Scan(ctx, name)).Tensors); err != nil {
					t.Fatal(err)
				}
				wantJSON(t, rows.Bytes(), want.rows)
			})
		}
	}
}
