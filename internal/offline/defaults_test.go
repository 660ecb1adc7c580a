package offline

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/replayring/replayring/client"
)

func TestAnImportFillsDefaultsAndAnExportKeepsThem(t *testing.T) {
	const big = 1<<53 + 1
	ctx, c, folder := t.Context(), serve(t, 2), t.TempDir()
	must(c.Define(ctx, client.Table, "wider",
		`{"capacity": 4, "fields": {"x": {"dtype": "uint8", "shape": [2]}, "v": {"dtype": "int64", "default": 9007199254740993}}}`))
	for _, move := range [][2]string{{"t", "wider"}, {"wider", "new"}} {
		path := filepath.Join(folder, move[0]+".npz")
		must(Export{Server: c, Table: move[0], Path: path, Progress: quiet}.Run(ctx))
		must(Import{Server: c, Table: move[1], Path: path, Progress: quiet}.Run(ctx))
	}
	must(c.Append(ctx, "new", rowsOf(1, 2)))
	if got := must(client.Values[int64](must(c.Scan(ctx, "new")), "v")); !slices.Equal(got, []int64{big, big, big, big}) {
		t.Errorf("v is %v, want its default in 4 rows", got)
	}
}
