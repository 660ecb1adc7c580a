package offline

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/tensor"
)

func appendRanked(t *testing.T, c *client.Client, priorities ...float32) {
	must(c.Append(t.Context(), "best", append(rowsOf(len(priorities), wide), client.Tensor("_priority", priorities, len(priorities)))))
}

// servePool returns a server whose table "best" is full with the rows 0, 2 and 4, of which the last is the next to go.
func servePool(t *testing.T) *client.Client {
	c, fields := serve(t, 1), map[string]tensor.Spec{"x": {DType: tensor.Uint8, Shape: []int{wide}}}
	must(c.Define(t.Context(), client.Table, "best", schema.Encode(map[string]any{"capacity": 3, "fields": fields, "evict": "lowest"})))
	appendRanked(t, c, 9, 1, 8, 1, 7)
	return c
}

func TestAPoolIsImportedWithItsEvictionAndPriorities(t *testing.T) {
	c, path := servePool(t), filepath.Join(t.TempDir(), "a.npz")
	must(Export{Server: c, Table: "best", Path: path, Progress: quiet}.Run(t.Context()))
	again := Import{Server: c, Table: "again", Path: path, Progress: quiet}
	must(again.Run(t.Context()))
	priorities := must(client.Values[float32](must(c.Scan(t.Context(), "again")), "_priority"))
	if evict := must(c.Describe(t.Context(), client.Table, "again")).Evict; evict != "lowest" || !slices.Equal(priorities, []float32{9, 8, 7}) {
		t.Errorf("the new table evicts %q, and has the priorities %v", evict, priorities)
	}
	if _, err := again.Run(t.Context()); !errors.Is(err, fault.Conflict) || !strings.Contains(err.Error(), `evict "lowest"`) {
		t.Errorf("an import into a full pool gave %v", err)
	}
}

func TestAnExportOfAPoolFailsOnlyIfRowsAreDroppedUnread(t *testing.T) {
	for name, c := range map[string]struct {
		meanwhile func(*client.Client) // after the first row has been read
		rows      int                  // 0 for a conflict
	}{
		"new rows are not kept":   {func(c *client.Client) { appendRanked(t, c, 0, 0) }, 3},
		"a row is removed":        {func(c *client.Client) { must(c.Remove(t.Context(), "best", []int64{2})) }, 2},
		"an unread row makes way": {func(c *client.Client) { appendRanked(t, c, 10) }, 0},
		"it is cleared":           {func(c *client.Client) { must(0, c.Clear(t.Context(), "best")) }, 0},
	} {
		server, folder := servePool(t), t.TempDir()
		done, err := Export{Server: server, Table: "best", Path: filepath.Join(folder, "a.safetensors"), Progress: func(_ string, done, _ int) {
			if done == 1 {
				c.meanwhile(server)
			}
		}}.Run(t.Context())
		if files := len(must(os.ReadDir(folder))); done.Rows != c.rows || errors.Is(err, fault.Conflict) != (c.rows == 0) || files != min(c.rows, 1) {
			t.Errorf("%s: got %+v, %v and %d files, want %d rows", name, done, err, files, c.rows)
		}
	}
}
