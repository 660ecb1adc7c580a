package offline

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/internal/testing/texttest"
	"github.com/replayring/replayring/tensor"
)

// The formats are tested against their own libraries in python/tests. Here, Progress acts between two chunks.

const wide = chunkBytes/2 + 8 // so that a chunk is one row

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func quiet(string, int, int) {}

func rowsOf(count, width int) []tensor.Tensor {
	return []tensor.Tensor{client.Tensor("x", make([]uint8, count*width), count, width)}
}

func serveWith(t *testing.T, limits graph.Limits) *client.Client {
	engine := graph.New(graph.Config{Host: host.New(64 << 20), Limits: limits})
	t.Cleanup(func() { graphtest.Close(t, engine) })
	handler := api.New(api.Config{Engine: engine, Logger: slog.New(slog.DiscardHandler)})
	handler.Start(nil, nil)
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return must(client.New(server.URL, client.Options{}))
}

// serve returns a server whose table "t" is full with three rows.
func serve(t *testing.T, width int) *client.Client {
	c := serveWith(t, graph.Limits{})
	fields := map[string]tensor.Spec{"x": {DType: tensor.Uint8, Shape: []int{width}}}
	must(c.Define(t.Context(), client.Table, "t", schema.Encode(map[string]any{"capacity": 3, "fields": fields})))
	must(c.Append(t.Context(), "t", rowsOf(3, width)))
	return c
}

func TestAnExportThatIsOvertakenLeavesNoFile(t *testing.T) {
	c, folder, pace := serve(t, wide), t.TempDir(), 2
	export := Export{Server: c, Table: "t", Path: filepath.Join(folder, "a.safetensors")}
	export.Progress = func(string, int, int) { must(c.Append(t.Context(), "t", rowsOf(pace, wide))) }
	if _, err := export.Run(t.Context()); !errors.Is(err, fault.Conflict) || len(must(os.ReadDir(folder))) != 0 {
		t.Errorf("got %v and the files %v, want a conflict and none", err, must(os.ReadDir(folder)))
	}
	pace = 1
	if done, err := export.Run(t.Context()); err != nil || done.Rows != 3 || done.Newer != 3 {
		t.Errorf("got %+v and %v, want the 3 first rows and 3 newer", done, err)
	}
}

func TestAnExportLeavesOutRemovedRows(t *testing.T) {
	const rows = 12
	for name, c := range map[string]struct {
		before, meanwhile []int64 // the ids to remove
		want              []int64
	}{
		"before it":         {[]int64{0, 3, 4, 11}, nil, []int64{1, 2, 5, 6, 7, 8, 9, 10}},
		"while it runs":     {nil, []int64{1, 5, 6}, []int64{0, 2, 3, 4, 7, 8, 9, 10, 11}},
		"all but the first": {[]int64{2, 4, 6, 8, 10}, []int64{1, 3, 5, 7, 9, 11}, []int64{0}},
	} {
		for _, file := range []string{"a.safetensors", "a.npz"} {
			ctx, server, path := t.Context(), serve(t, 1), filepath.Join(t.TempDir(), file)
			fields := map[string]tensor.Spec{"x": {DType: tensor.Uint8, Shape: []int{wide}}, "y": {DType: tensor.Int16}}
			must(server.Define(ctx, client.Table, "holes", schema.Encode(map[string]any{"capacity": rows + 1, "fields": fields})))
			add := func(id int) {
				must(server.Append(ctx, "holes", []tensor.Tensor{
					client.Tensor("x", slices.Repeat([]uint8{uint8(id)}, wide), 1, wide), client.Tensor("y", []int16{int16(id)}, 1),
				}))
			}
			for id := range rows {
				add(id)
			}
			must(server.Remove(ctx, "holes", c.before))
			done := must(Export{Server: server, Table: "holes", Path: path, Progress: func(stage string, done, _ int) {
				if stage == "exporting" && done == 1 {
					must(server.Remove(ctx, "holes", c.meanwhile))
					add(rows)
				}
			}}.Run(ctx))

			var got []int64
			dataset := must(openDataset(path))
			must(0, eachChunk(dataset.columns, func(_ int, row []tensor.Tensor) error {
				batch := client.Batch{Tensors: row}
				id, x, y := must(client.Values[int64](batch, "_id"))[0], must(client.Values[uint8](batch, "x")), must(client.Values[int16](batch, "y"))
				if got = append(got, id); int64(y[0]) != id || !slices.Equal(slices.Compact(x), []uint8{uint8(id)}) {
					t.Errorf("%s, %s: row %d has another's values", name, file, id)
				}
				return nil
			}))
			if dataset.close(); !slices.Equal(got, c.want) || done.Rows != len(c.want) {
				t.Errorf("%s, %s: got %+v with the ids %v, want %v", name, file, done, got, c.want)
			}
		}
	}
}

func TestAnInterruptedImportRemovesOnlyATableThatItMade(t *testing.T) {
	c, path := serve(t, wide), filepath.Join(t.TempDir(), "a.safetensors")
	must(Export{Server: c, Table: "t", Path: path, Progress: quiet}.Run(t.Context()))
	for _, table := range []string{"new", "t"} {
		ctx, interrupt := context.WithCancel(t.Context())
		_, err := Import{Server: c, Table: table, Path: path, Overwrite: true, Progress: func(stage string, _, _ int) {
			if stage == "importing" {
				interrupt()
			}
		}}.Run(ctx)
		if interrupt(); err == nil || !strings.Contains(err.Error(), "after 1 of 3 rows") {
			t.Errorf("%s: got %v, want the rows that are in", table, err)
		}
	}
	if tables := must(c.List(t.Context(), client.Table)); len(tables) != 1 || tables[0].Appended != 4 {
		t.Errorf("got the tables %+v, want only t, with one more row", tables)
	}
}

func TestAnInterruptedImportTakesItsRowsOutAgain(t *testing.T) {
	c := serve(t, 1)
	for _, groups := range []string{"", `, "groups": {"size": 1}`} {
		definition := fmt.Sprintf(`{"capacity": 8, "fields": {"x": {"dtype": "uint8", "shape": [%d]}}%s}`, wide, groups)
		must(c.Define(t.Context(), client.Table, "a", definition))
		must(c.Append(t.Context(), "a", rowsOf(3, wide)))
		ctx, interrupt := context.WithCancel(t.Context())
		_, err := Import{Server: c, Table: "a", Path: exported(t, c, "a.safetensors"), Progress: func(stage string, done, _ int) {
			if stage == "importing" && done == 2 {
				interrupt()
			}
		}}.Run(ctx)
		interrupt()
		texttest.WantWords(t, err, "after 2 of 3 rows, and removed them again")
		if ids := valuesOf[int64](must(c.Scan(t.Context(), "a")).Tensors, "_id"); !slices.Equal(ids, []int64{0, 1, 2}) {
			t.Errorf("groups %q: the table holds the ids %v, want those from before", groups, ids)
		}
		must(0, c.Delete(t.Context(), client.Table, "a"))
	}
}

func TestADamagedFileIsReadOrRefusedWithACode(t *testing.T) {
	const seed, tries = 1, 300
	c, random := serve(t, 4), rand.New(rand.NewPCG(seed, 0))
	for _, name := range []string{"a.safetensors", "a.npz"} {
		path := filepath.Join(t.TempDir(), name)
		must(Export{Server: c, Table: "t", Path: path, Progress: quiet}.Run(t.Context()))
		whole, refused := must(os.ReadFile(path)), 0
		for try := range tries {
			damaged := slices.Clone(whole)
			damaged[random.IntN(len(whole))] = "\x00\xff09-,"[random.IntN(6)]
			if err := os.WriteFile(path, damaged, 0o600); err != nil {
				t.Fatal(err)
			}
			file, err := openDataset(path)
			if err == nil {
				err = eachChunk(file.columns, func(int, []tensor.Tensor) error { return nil })
				file.close()
			}
			if err != nil {
				if refused++; fault.CodeOf(err) == fault.Internal {
					t.Errorf("%s, seed %d, try %d: %v has no code", name, seed, try, err)
				}
			}
		}
		if refused < tries/4 {
			t.Errorf("%s: only %d of %d were refused", name, refused, tries)
		}
	}
}

func TestAnImportLosesNoRowToAFullRingOfFrames(t *testing.T) {
	ctx, c, path := t.Context(), serve(t, 1), filepath.Join(t.TempDir(), "a.safetensors")
	const stacks = `{"capacity": %d, "fields": {"x": {"dtype": "uint8", "shape": [4]}}, "frames": {"fields": ["x"], "stack": 4, "capacity": %d}}`
	must(c.Define(ctx, client.Table, "distinct", fmt.Sprintf(stacks, 50, 200)))
	must(c.Define(ctx, client.Table, "cramped", fmt.Sprintf(stacks, 50, 100)))
	frames := make([]uint8, 200)
	for i := range frames {
		frames[i] = uint8(i)
	}
	must(c.Append(ctx, "distinct", []tensor.Tensor{client.Tensor("x", frames, 50, 4)}))
	must(Export{Server: c, Table: "distinct", Path: path, Progress: quiet}.Run(ctx))

	if done := must(Import{Server: c, Table: "copy", Path: path, Capacity: 100, Progress: quiet}.Run(ctx)); done.Size != 50 {
		t.Errorf("a table of twice the capacity holds %d rows, want 50", done.Size)
	}
	for table, words := range map[string]string{"copy": "may push out its 50 rows", "cramped": "raise frames.capacity from 100 to 210"} {
		_, err := Import{Server: c, Table: table, Path: path, Progress: quiet}.Run(ctx)
		if !errors.Is(err, fault.Conflict) || !strings.Contains(err.Error(), words) {
			t.Errorf("%s: got %v, want a conflict that says %q", table, err, words)
		}
	}
}

func TestGroupsOfFramesKeepTheirRingsThroughAFile(t *testing.T) {
	ctx, c, path := t.Context(), serve(t, 1), filepath.Join(t.TempDir(), "a.safetensors")
	must(c.Define(ctx, client.Table, "cameras", `{"capacity": 10,
		"fields": {"front": {"dtype": "uint8", "shape": [6]}, "wrist": {"dtype": "uint8", "shape": [2, 3]}},
		"frames": [{"fields": ["wrist"], "stack": 3, "axis": -1, "capacity": 30}, {"fields": ["front"], "stack": 2, "capacity": 16}]}`))
	pixels := make([]uint8, 60)
	for i := range pixels {
		pixels[i] = uint8(i)
	}
	must(c.Append(ctx, "cameras", []tensor.Tensor{client.Tensor("front", pixels, 10, 6), client.Tensor("wrist", pixels, 10, 2, 3)}))
	if table := must(c.Describe(ctx, client.Table, "cameras")); table.EvictedEarly != 2 {
		t.Errorf("%d rows were evicted early, want 2", table.EvictedEarly)
	}
	must(Export{Server: c, Table: "cameras", Path: path, Progress: quiet}.Run(ctx))
	must(Import{Server: c, Table: "copy", Path: path, Capacity: 20, Progress: quiet}.Run(ctx))

	const want = `"frames":[{"fields":["wrist"],"stack":3,"axis":-1,"capacity":60},{"fields":["front"],"stack":2,"capacity":32}]`
	if table := must(c.Describe(ctx, client.Table, "copy")); !strings.Contains(string(table.JSON), want) {
		t.Errorf("the copy is %s, want %s", table.JSON, want)
	}
	for _, name := range []string{"front", "wrist"} {
		if got := must(client.Values[uint8](must(c.Scan(ctx, "copy")), name)); !slices.Equal(got, pixels[12:]) {
			t.Errorf("%s is %v, want %v", name, got, pixels[12:])
		}
	}
}
