package client_test

import (
	"testing"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/tensor"
)

func TestAMixDrawsFromEachTableAndUpdatesEachRowsOwn(t *testing.T) {
	ctx, c := t.Context(), connect(t, newHandler(""))
	for name, x := range map[string]int64{"a": 10, "b": 20} {
		must(c.Define(ctx, client.Table, name, ring))
		must(c.Append(ctx, name, column(x, x+1)))
	}
	parts := []client.Part{{Table: "a", N: 2}, {Table: "b", N: 1}}
	for i := range parts {
		parts[i].Options = []client.Option{client.Param("newest", 1)}
	}
	batch := must(c.Mix(ctx, parts))
	holds[int64](t, batch, "x", 11, 11, 21)
	holds[int64](t, batch, "_table", 0, 0, 1)

	epoch := client.Param("epoch", batch.Epoch)
	update := append(column(5, 6), []tensor.Tensor{client.Tensor("_id", []int64{1, 1}, 2), client.Tensor("_table", []int64{1, 0}, 2)}...)
	holds[int64](t, must(c.UpdateAndMix(ctx, parts, update, epoch)), "x", 6, 6, 5)
	holds[int64](t, must(c.Get(ctx, "b", []int64{1}, epoch)), "x", 5)

	if err := c.Delete(ctx, client.Table, "b"); err != nil {
		t.Fatal(err)
	}
	must(c.Define(ctx, client.Table, "b", ring))
	refused(t, second(c.UpdateAndMix(ctx, parts, update, epoch)), client.Conflict, `table "b"`)
	refused(t, second(c.Mix(ctx, []client.Part{{Table: "a,b", N: 1}})), client.Invalid, "one table")
}
