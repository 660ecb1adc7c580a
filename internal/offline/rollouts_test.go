package offline

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/internal/testing/texttest"
	"github.com/replayring/replayring/tensor"
)

// rollouts defines a table with every kind of field, and any more keys.
func rollouts(capacity, tokens int, more string) string {
	return fmt.Sprintf(`{"capacity": %d, "ragged": {"tokens": {"capacity": %d, "max": 4}}, "fields": {
		"ids": {"dtype": "int32", "ragged": "tokens"}, "ref": {"dtype": "bfloat16", "shape": [2], "ragged": "tokens", "late": true},
		"answer": {"dtype": "string"}, "reward": {"dtype": "float32", "late": true}}%s}`, capacity, tokens, more)
}

// rolloutRows returns a row for each number, which has that number modulo 4 as its length. Only the odd ones have their late fields.
func rolloutRows(numbers ...int) []tensor.Tensor {
	var ids [][]int32
	var ref [][]float32
	var answers []string
	var rewards []float32
	var has []bool
	for _, n := range numbers {
		ids, ref = append(ids, slices.Repeat([]int32{int32(n)}, n%4)), append(ref, slices.Repeat([]float32{0.5, float32(n)}, n%4))
		answers, rewards, has = append(answers, strings.Repeat("é", n%3)), append(rewards, float32(n)), append(has, n%2 == 1)
	}
	return slices.Concat(client.Ragged("ids", "tokens", ids), client.Ragged("ref", "tokens", ref, 2), client.Text("answer", answers), []tensor.Tensor{
		client.Tensor("reward", rewards, len(has)), client.Tensor("_has.reward", has, len(has)), client.Tensor("_has.ref", has, len(has)),
	})
}

func inGroups(rows []tensor.Tensor, groups ...int64) []tensor.Tensor {
	return append(rows, client.Tensor("_group", groups, len(groups)))
}

// contents returns all that a table holds but its ids, as JSON.
func contents(t *testing.T, c *client.Client, table string) string {
	var text bytes.Buffer
	must(0, tensor.WriteJSON(&text, slices.DeleteFunc(must(c.Scan(t.Context(), table)).Tensors, func(t tensor.Tensor) bool {
		return t.Name == "_id" || t.Name == "_group"
	})))
	return text.String()
}

// exported returns the path of a new export of table "a".
func exported(t *testing.T, c *client.Client, file string) string {
	path := filepath.Join(t.TempDir(), file)
	must(Export{Server: c, Table: "a", Path: path, Progress: quiet}.Run(t.Context()))
	return path
}

func wantSameTable(t *testing.T, c *client.Client, got, want string) {
	t.Helper()
	definition := func(table string) []byte {
		return schema.Encode(must(definitionOf(must(c.Describe(t.Context(), client.Table, table)))))
	}
	wantJSON(t, []byte(contents(t, c, got)), contents(t, c, want))
	wantJSON(t, definition(got), string(definition(want)))
}

// wantRefusal runs an import that must fail with these words, and change nothing.
func wantRefusal(t *testing.T, m Import, words ...string) {
	t.Helper()
	before := must(m.Server.List(t.Context(), client.Table))
	m.Progress = quiet
	_, err := m.Run(t.Context())
	texttest.WantWords(t, err, words...)
	same := func(a, b client.Description) bool {
		return a.Appended == b.Appended && (a.Groups == nil || a.Groups.Live == b.Groups.Live)
	}
	if after := must(m.Server.List(t.Context(), client.Table)); !slices.EqualFunc(before, after, same) || fault.CodeOf(err) == fault.Internal {
		t.Errorf("after %v, the tables are %+v", err, after)
	}
}

func TestRolloutsComeBackWholeInBothFormats(t *testing.T) {
	ctx, c := t.Context(), serve(t, 1)
	must(c.Define(ctx, client.Table, "a", rollouts(16, 64, `, "groups": {"size": 3, "min": 2, "timeout": "1h"},
		"consumers": {"score": {"needs": [], "lease": "1h"}, "train": {"by": "group", "needs": []}}`)))
	for _, version := range []int64{4, 9, 9, 2, 7} {
		must(c.Open(ctx, "a", 1, version))
	}
	// Group 0 is removed, 1 and 4 are full, 2 is sealed with two rows, and 3 is open with one.
	must(c.Append(ctx, "a", inGroups(rolloutRows(0, 1, 2, 3, 4, 5, 6, 7, 8, 9), 4, 2, 0, 1, 3, 1, 4, 2, 1, 4)))
	must(c.Seal(ctx, "a", []int64{2}))
	must(c.RemoveGroups(ctx, "a", []int64{0}))
	must(c.Consume(ctx, "a", "score", 2))
	must(c.Consume(ctx, "a", "train", 1))
	for _, file := range []string{"safetensors", "npz"} {
		path := exported(t, c, "a."+file)
		done := must(Import{Server: c, Table: file, Path: path, Progress: quiet}.Run(ctx))
		wantSameTable(t, c, file, "a")
		if groups := valuesOf[int64](must(c.Scan(ctx, file)).Tensors, "_group"); !slices.Equal(groups, []int64{3, 1, 0, 2, 0, 3, 1, 0, 3}) {
			t.Errorf("%s: the rows are in the groups %v", file, groups)
		}
		table := must(c.Describe(ctx, client.Table, file))
		if len(done.Ignored) > 0 || len(done.Notes) != 1 || !strings.Contains(done.Notes[0], "1 of the file's 4 groups") ||
			table.Groups.Open != 1 || table.Consumers["train"].Available != 3 || table.Consumers["score"].Available != 9 {
			t.Errorf("%s: got %+v and %s", file, done, table.JSON)
		}
		stored := must(openDataset(path))
		if stored.close(); bytes.Contains(stored.definition, []byte("available")) || bytes.Contains(stored.definition, []byte("dropped")) {
			t.Errorf("%s: the definition has figures: %s", file, stored.definition)
		}
	}
}

func TestEmptyTablesAndEmptyRowsComeBack(t *testing.T) {
	ctx, c := t.Context(), serve(t, 1)
	must(c.Define(ctx, client.Table, "a", rollouts(4, 4, "")))
	for _, file := range []string{"none-npz", "none-safetensors", "some-npz", "some-safetensors"} {
		if strings.HasPrefix(file, "some") {
			must(c.Append(ctx, "a", rolloutRows(0, 12)))
		}
		must(Import{Server: c, Table: file, Path: exported(t, c, strings.Replace(file, "-", ".", 1)), Progress: quiet}.Run(ctx))
		wantSameTable(t, c, file, "a")
	}
}

func TestPagesAndBatchesAreBoundedByBytes(t *testing.T) {
	const long = chunkBytes * 2 / 3
	for _, limit := range []int{0, long + 4096} {
		ctx, c := t.Context(), serveWith(t, graph.Limits{ReplyBytes: limit})
		must(c.Define(ctx, client.Table, "a", fmt.Sprintf(`{"capacity": 9, "ragged": {"s": {"capacity": %d}}, "fields": {"s": {"dtype": "string"}}}`, 5*long)))
		texts := []string{"", strings.Repeat("a", long), strings.Repeat("b", long/3), strings.Repeat("c", long), "d", strings.Repeat("e", long), "f"}
		for _, text := range texts {
			must(c.Append(ctx, "a", client.Text("s", []string{text})))
		}
		ends, path := map[string][]int{}, filepath.Join(t.TempDir(), "a.safetensors")
		note := func(stage string, done, _ int) { ends[stage] = append(ends[stage], done) }
		must(Export{Server: c, Table: "a", Path: path, Progress: note}.Run(ctx))
		must(Import{Server: c, Table: "b", Path: path, Progress: note}.Run(ctx))
		if limit == 0 && !slices.Equal(ends["exporting"], []int{3, 5, 7}) || !slices.Equal(ends["importing"], []int{4, 7}) {
			t.Errorf("with the limit %d, the pages end at %v", limit, ends)
		}
		for id, text := range texts {
			if got := must(client.Strings(must(c.Get(ctx, "b", []int64{int64(id)})), "s")); got[0] != text {
				t.Errorf("with the limit %d, row %d is %.9q", limit, id, got[0])
			}
		}
	}
}

func TestAnImportLosesNoRowToASmallAxis(t *testing.T) {
	ctx, c := t.Context(), serve(t, 1)
	must(c.Define(ctx, client.Table, "a", rollouts(100, 100, "")))
	must(c.Append(ctx, "a", rolloutRows(3, 7, 11)))
	path := exported(t, c, "a.npz")

	done := must(Import{Server: c, Table: "scaled", Path: path, Capacity: 5, Progress: quiet}.Run(ctx))
	if done.Size != 3 || !strings.Contains(fmt.Sprint(done.Notes), "ragged.tokens.capacity was raised from 5 to 9") {
		t.Errorf("got %+v", done)
	}
	must(c.Define(ctx, client.Table, "small", rollouts(100, 10, "")))
	must(c.Append(ctx, "small", rolloutRows(2)))
	wantRefusal(t, Import{Server: c, Table: "small", Path: path}, "room for 8", "ragged.tokens.capacity to 11", "overwrite")
	if done := must(Import{Server: c, Table: "small", Path: path, Overwrite: true, Progress: quiet}.Run(ctx)); done.Size != 3 {
		t.Errorf("got %+v, want the file's rows in place of the old one", done)
	}
	must(c.Define(ctx, client.Table, "queue", rollouts(100, 8, `, "sampler": {"kind": "fifo"}`)))
	wantRefusal(t, Import{Server: c, Table: "queue", Path: path, Overwrite: true}, "room for 8")

	must(c.Define(ctx, client.Table, "shared", rollouts(100, 9, "")))
	_, err := Import{Server: c, Table: "shared", Path: path, Progress: func(stage string, _, _ int) {
		if stage == "importing" {
			must(c.Append(ctx, "shared", rolloutRows(3)))
		}
	}}.Run(ctx)
	texttest.WantWords(t, err, "evicted 1 row")
}

// trainedGroups returns a file of six groups of two, from a table that allows two to be live.
func trainedGroups(t *testing.T, c *client.Client) (path string) {
	must(c.Define(t.Context(), client.Table, "a", rollouts(12, 99, twoLive)))
	for version := range 6 {
		must(c.Append(t.Context(), "a", rolloutRows(2*version, 2*version+1), client.Param("version", version)))
		must(c.Consume(t.Context(), "a", "train", 1))
	}
	return exported(t, c, "a.safetensors")
}

const twoLive = `, "groups": {"size": 2, "max_open": 2}, "consumers": {"train": {"by": "group", "needs": []}}`

func TestANewTableTakesMoreGroupsThanItsMaxOpen(t *testing.T) {
	ctx, c := t.Context(), serve(t, 1)
	must(Import{Server: c, Table: "b", Path: trainedGroups(t, c), Progress: quiet}.Run(ctx))
	wantSameTable(t, c, "b", "a")
	if table := must(c.Describe(ctx, client.Table, "b")); table.Consumers["train"].Available != 6 {
		t.Errorf("got %s, want all six groups available", table.JSON)
	}
}

func TestAnImportWaitsForConsumersOnlyIfAllowed(t *testing.T) {
	ctx, c := t.Context(), serve(t, 1)
	path := trainedGroups(t, c)
	for table, row := range map[string]struct{ definition, words string }{
		"bounded": {rollouts(12, 99, twoLive), "max_open"},
		"short":   {rollouts(4, 99, strings.Replace(twoLive, `, "max_open": 2`, "", 1)), `consumers ["train"]`},
		"narrow":  {rollouts(12, 8, strings.Replace(twoLive, `, "max_open": 2`, "", 1)), `consumers ["train"]`},
	} {
		must(c.Define(ctx, client.Table, table, row.definition))
		m := Import{Server: c, Table: table, Path: path, Overwrite: true, Progress: quiet}
		wantRefusal(t, m, row.words, "give a timeout")

		var trainer sync.WaitGroup
		var got []int64
		trainer.Go(func() {
			for range 3 {
				got = append(got, valuesOf[int64](must(c.Consume(ctx, table, "train", 2, client.Param("timeout", time.Minute))).Tensors, "_version")...)
			}
		})
		m.Timeout = time.Minute
		must(m.Run(ctx))
		if trainer.Wait(); !slices.Equal(got, []int64{0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5}) {
			t.Errorf("%s: the trainer got the versions %v", table, got)
		}

		m.Timeout = time.Millisecond
		if _, err := m.Run(ctx); !errors.Is(err, client.NotReady) || !strings.Contains(err.Error(), "stopped after") {
			t.Errorf("%s: with no trainer, got %v", table, err)
		}
		if open := must(c.Describe(ctx, client.Table, table)).Groups.Open; open != 0 {
			t.Errorf("%s: the import that stopped left %d groups open", table, open)
		}
	}
}

func TestAnImportStaysWithinAMaxOpenThatNoConsumerHolds(t *testing.T) {
	ctx, c := t.Context(), serve(t, 1)
	path := trainedGroups(t, c)
	must(c.Define(ctx, client.Table, "b", rollouts(12, 99, `, "groups": {"size": 3, "min": 2, "max_open": 2}`)))
	must(c.Open(ctx, "b", 1, 0))
	must(Import{Server: c, Table: "b", Path: path, Progress: quiet}.Run(ctx))
	wantJSON(t, []byte(contents(t, c, "b")), contents(t, c, "a"))
}

func TestAGroupThatEndsDuringAnImportStopsIt(t *testing.T) {
	ctx, c := t.Context(), serve(t, 1)
	definition := fmt.Sprintf(`{"capacity": 2, "fields": {"x": {"dtype": "uint8", "shape": [%d]}}, "groups": {"size": 2}}`, wide)
	must(c.Define(ctx, client.Table, "a", definition))
	must(c.Append(ctx, "a", rowsOf(2, wide), client.Param("version", 0)))
	_, err := Import{Server: c, Table: "b", Path: exported(t, c, "a.npz"), Progress: func(stage string, _, _ int) {
		if stage == "importing" {
			must(c.Seal(ctx, "b", []int64{0}))
		}
	}}.Run(ctx)
	texttest.WantWords(t, err, "group 0 timed out or was dropped before its row 1", "the new table was deleted")
}

func TestAFileThatDoesNotSuitTheTableChangesNothing(t *testing.T) {
	ctx, c := t.Context(), serve(t, 1)
	must(c.Define(ctx, client.Table, "a", rollouts(12, 99, `, "groups": {"size": 2, "max_open": 1}`)))
	must(0, c.Expire(ctx, "a", 3))
	int64s := func(name string, values ...int64) tensor.Tensor { return client.Tensor(name, values, len(values)) }
	good := []tensor.Tensor{
		int64s("ids", 1, 2, 3, 4, 5), int64s("_length.tokens", 1, 4, 0, 0), client.Tensor("answer", []byte("aé"), 3), int64s("_length.answer", 1, 0, 2, 0),
		int64s("_group", 7, 7, 8, 8), int64s("_version", 3, 3, 4, 4),
	}
	write := func(changed tensor.Tensor) string {
		tensors := slices.DeleteFunc(slices.Clone(good), func(t tensor.Tensor) bool { return t.Name == changed.Name })
		if changed.DType != 0 {
			tensors = append(tensors, changed)
		}
		path := filepath.Join(t.TempDir(), "a.safetensors")
		must(0, os.WriteFile(path, slices.Concat(tensor.EncodeSafetensors(tensors)...), 0o600))
		return path
	}
	for words, changed := range map[string]tensor.Tensor{
		"_length.tokens adds up to 4":               int64s("_length.tokens", 1, 3, 0, 0),
		"row 3 has the _length.tokens 1":            int64s("_length.tokens", 1, 4, 0, 1),
		"row 0 has the _length.tokens -1":           int64s("_length.tokens", -1, 4, 2, 0),
		"the _length.tokens 4611686018427387904":    int64s("_length.tokens", 1<<62, 1<<62, 1<<62, 1<<62+5),
		"row 1 has the _length.tokens 5, want 0 to": int64s("_length.tokens", 0, 5, 0, 0),
		"want the same number":                      int64s("_length.tokens", 1, 4),
		"has the shape [1]":                         client.Tensor("_length.tokens", []int64{1, 4, 0, 0}, 4, 1),
		"lacks its lengths":                         {Name: "_length.answer"},
		`no axis "words"`:                           int64s("_length.words", 0, 0, 0, 0),
		`row 0 of "answer" is not UTF-8`:            int64s("_length.answer", 2, 1, 0, 0),
		`the file lacks "reward"`:                   int64s("_has.reward", 1, 1, 1, 1),
		`row 2 lacks "ids"`:                         int64s("_has.ids", 1, 1, 0, 1),
		"no _group":                                 {Name: "_group"},
		"makes 3 rows in group 7":                   int64s("_group", 7, 7, 8, 7),
		"have the _version 4 and 5":                 int64s("_version", 3, 3, 4, 5),
		"has expired those below 3":                 int64s("_version", 3, 3, 2, 2),
		"need 2 groups to be open at once":          int64s("_group", 8, 8, 7, 7),
	} {
		wantRefusal(t, Import{Server: c, Table: "a", Path: write(changed)}, words)
	}
	wantRefusal(t, Import{Server: c, Table: "new", Path: write(tensor.Tensor{})}, "make the table first")
	if done := must(Import{Server: c, Table: "a", Path: write(tensor.Tensor{}), Progress: quiet}.Run(ctx)); done.Size != 4 {
		t.Errorf("the good file gave %+v", done)
	}
}
