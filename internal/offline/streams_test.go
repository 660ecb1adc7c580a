package offline

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/testing/texttest"
	"github.com/replayring/replayring/tensor"
)

const stepTable = `{"capacity": %d, "episodes": {"truncated": ""} %s, "fields": {"x": {"dtype": "int64"}, "next_x": {"dtype": "int64"},
	"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}}}`

func stepRows(xs []int64, terminated []bool) []tensor.Tensor {
	n := len(xs)
	return []tensor.Tensor{
		client.Tensor("x", xs, n), client.Tensor("next_x", xs, n), client.Tensor("reward", make([]float32, n), n), client.Tensor("terminated", terminated, n),
	}
}

// drawable returns each distinct x and next_x, with the last row's x for a return, in a sample large enough to hold them all.
func drawable(ctx context.Context, c *client.Client, table string, options ...client.Option) []string {
	const n = 2000
	batch, err := c.Sample(ctx, table, n, append(options, client.Param("seed", 1))...)
	if errors.Is(err, client.NotReady) {
		return nil
	}
	xs, next, seen := must(client.Values[int64](batch, "x")), must(client.Values[int64](batch, "next_x")), map[string]bool{}
	for i, width := 0, len(xs)/n; i < len(xs); i += width {
		seen[fmt.Sprint(xs[i:i+width], next[i:i+width])] = true
	}
	return slices.Sorted(maps.Keys(seen))
}

func TestACopyDrawsWhatTheOriginalDid(t *testing.T) {
	ctx, c, drawn := t.Context(), serve(t, 1), 0
	for seed := range uint64(32) {
		random, name := rand.New(rand.NewPCG(seed, 0)), fmt.Sprint("t", seed)
		sequence, options := "", []client.Option{client.Param("n_step", 100)}
		if ends := []string{"", "stop", "pad", "cross"}[seed%4]; ends != "" {
			sequence, options = fmt.Sprintf(`, "sequence": {"length": 3, "stride": %d, "ends": %q}`, 2+random.IntN(2), ends), nil
		}
		must(c.Define(ctx, client.Table, name, fmt.Sprintf(stepTable, 40, sequence)))
		for x := range int64(55) {
			row := append(stepRows([]int64{x + 1}, []bool{random.IntN(10) == 0}),
				client.Tensor("_stream", []int64{random.Int64N(2)}, 1), client.Tensor("_gap", []bool{random.IntN(15) == 0}, 1))
			must(c.Append(ctx, name, row))
		}
		must(c.Remove(ctx, name, []int64{random.Int64N(55), random.Int64N(55), random.Int64N(55)}))
		path := filepath.Join(t.TempDir(), []string{"a.safetensors", "a.npz"}[seed/4%2])
		must(Export{Server: c, Table: name, Path: path, Progress: quiet}.Run(ctx))

		want := drawable(ctx, c, name, options...)
		drawn += len(want)
		for range 2 { // a second import joins nothing to the first
			must(Import{Server: c, Table: name + "-copy", Path: path, Capacity: 80, Progress: quiet}.Run(ctx))
			if got := drawable(ctx, c, name+"-copy", options...); !slices.Equal(got, want) {
				t.Fatalf("seed %d: the copy draws\n%s, want\n%s", seed, got, want)
			}
		}
	}
	if drawn < 300 {
		t.Errorf("only %d draws were compared", drawn)
	}
}

func TestAnImportJoinsOnlyRowsThatFollowEachOther(t *testing.T) {
	column := func(name string, values ...int64) tensor.Tensor { return client.Tensor(name, values, len(values)) }
	ctx, c, stream := t.Context(), serve(t, 1), column("_stream", 0, 0, 0, 0)
	for i, test := range []struct {
		more    []tensor.Tensor
		ignored string
		lasts   string // the last row of each row's return
	}{
		{[]tensor.Tensor{stream, column("_weight", 1, 1, 1, 1)}, "_weight", "4444"},
		{[]tensor.Tensor{stream, column("_step", 0, 1, 3, 4)}, "", "2244"},
		{[]tensor.Tensor{stream, column("_position", 5, 7, 8, 9)}, "", "1444"},
		{[]tensor.Tensor{stream, column("_id", 0, 5, 9, 2)}, "_id", "3334"},
		{[]tensor.Tensor{column("_id", 0, 1, 3, 4)}, "_id", "2244"},
	} {
		name, path := fmt.Sprint("t", i), filepath.Join(t.TempDir(), "a.safetensors")
		must(0, os.WriteFile(path, slices.Concat(tensor.EncodeSafetensors(append(stepRows([]int64{1, 2, 3, 4}, make([]bool, 4)), test.more...))...), 0o600))
		must(c.Define(ctx, client.Table, name, fmt.Sprintf(stepTable, 8, "")))
		done := must(Import{Server: c, Table: name, Path: path, OneStream: true, Progress: quiet}.Run(ctx))
		must(c.Append(ctx, name, append(stepRows([]int64{5}, []bool{false}), column("_stream", 0)))) // an actor with the same stream
		var want []string
		for row, last := range test.lasts + "5" {
			want = append(want, fmt.Sprintf("[%d] [%c]", row+1, last))
		}
		if got := drawable(ctx, c, name, client.Param("n_step", 9)); !slices.Equal(got, want) || strings.Join(done.Ignored, " ") != test.ignored {
			t.Errorf("case %d: got %s without %q, want %s without %q", i, got, done.Ignored, want, test.ignored)
		}
	}
}

// wideSteps writes a file of the rows 1, 2 and 3 of stream 0, each of which is a chunk, and returns its path and a table for it.
func wideSteps(t *testing.T) (path, definition string) {
	path = filepath.Join(t.TempDir(), "a.safetensors")
	must(0, os.WriteFile(path, slices.Concat(tensor.EncodeSafetensors(wideStepRows(1, 2, 3))...), 0o600))
	return path, strings.Replace(fmt.Sprintf(stepTable, 8, ""), `"fields": {`,
		fmt.Sprintf(`"fields": {"truncated": {"dtype": "bool"}, "pad": {"dtype": "uint8", "shape": [%d]}, `, wide), 1)
}

func wideStepRows(xs ...int64) []tensor.Tensor {
	n := len(xs)
	return append(stepRows(xs, make([]bool, n)), client.Tensor("truncated", make([]bool, n), n),
		client.Tensor("pad", make([]uint8, n*wide), n, wide), client.Tensor("_stream", make([]int64, n), n))
}

var returnsOfX = []client.Option{client.Param("n_step", 9), client.Param("fields", "x,next_x")}

func TestNothingContinuesAnInterruptedImport(t *testing.T) {
	c := serve(t, 1)
	path, definition := wideSteps(t)
	must(c.Define(t.Context(), client.Table, "steps", definition))
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	must(c.Append(ctx, "steps", wideStepRows(0, 0, 0, 0, 0, 0))) // the file overwrites these, so its rows stay
	_, err := Import{Server: c, Table: "steps", Path: path, Overwrite: true, Progress: func(stage string, done, _ int) {
		if stage == "importing" && done == 2 {
			interrupt()
		}
	}}.Run(ctx)
	texttest.WantWords(t, err, "stopped after 2 of 3 rows")

	ctx = t.Context()
	must(c.Append(ctx, "steps", wideStepRows(7))) // an actor with the same stream
	must(c.Remove(ctx, "steps", []int64{0, 1, 2, 3, 4, 5}))
	must(Import{Server: c, Table: "steps", Path: path, Overwrite: true, Progress: quiet}.Run(ctx))
	want := []string{"[1] [2]", "[1] [3]", "[2] [2]", "[2] [3]", "[3] [3]", "[7] [7]"}
	if got := drawable(ctx, c, "steps", returnsOfX...); !slices.Equal(got, want) {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestAnImportThatMakesItsTableIsNotJoinedToAnActorsNumberedSteps(t *testing.T) {
	ctx, c := t.Context(), serve(t, 1)
	path, _ := wideSteps(t)
	must(Import{Server: c, Table: "steps", Path: path, Capacity: 8, Progress: func(stage string, done, _ int) {
		if stage == "importing" && done == 2 {
			must(c.Append(ctx, "steps", append(wideStepRows(7), client.Tensor("_step", []int64{0}, 1))))
		}
	}}.Run(ctx))
	want := []string{"[1] [2]", "[2] [2]", "[3] [3]", "[7] [7]"}
	if got := drawable(ctx, c, "steps", returnsOfX...); !slices.Equal(got, want) {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestOnlyItsOwnerCanReadAnExport(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("files have no modes")
	}
	folder, files := t.TempDir(), 0
	look := func(string, int, int) {
		for _, entry := range must(os.ReadDir(folder)) {
			if files++; must(entry.Info()).Mode().Perm() != 0o600 {
				t.Errorf("%s has the mode %s", entry.Name(), must(entry.Info()).Mode())
			}
		}
	}
	must(Export{Server: serve(t, 1), Table: "t", Path: filepath.Join(folder, "a.npz"), Progress: look}.Run(t.Context()))
	if look("", 0, 0); files < 4 {
		t.Errorf("saw only %d files, want the temporary ones too", files)
	}
}
