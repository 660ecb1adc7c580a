package client_test

import (
	"sync"
	"testing"
	"time"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/tensor"
)

func TestWeightsArePublishedAndFetched(t *testing.T) {
	ctx, c := t.Context(), connect(t, newHandler(""))
	state := func(step int64) []tensor.Tensor {
		return []tensor.Tensor{client.Tensor("層.mask", []bool{true, false, true}, 3), client.Tensor("step", []int64{step})}
	}
	must(c.DefineWeights(ctx, "w", state(0)))
	if layout := must(c.Layout(ctx, "w")); len(layout) != 2 || layout[0].Name != "層.mask" || layout[1].DType != tensor.Int64 {
		t.Errorf("the layout is %v", layout)
	}
	_, _, err := c.Fetch(ctx, "w")
	refused(t, err, client.NotReady, "no value yet")
	holds[int64](t, must(c.Publish(ctx, "w", state(5))), "_version", 0)
	refused(t, second(c.Publish(ctx, "w", state(5)[:1])), client.Invalid, `"step"`)
	var publisher sync.WaitGroup
	defer publisher.Wait()
	publisher.Go(func() { must(c.Publish(ctx, "w", state(6))) })
	version, fetched, err := c.Fetch(ctx, "w", client.Param("after", 0), client.Param("timeout", time.Minute))
	if version != 1 || err != nil {
		t.Fatalf("got version %d and %v", version, err)
	}
	holds[int64](t, fetched, "step", 6)
	holds(t, fetched, "層.mask", true, false, true)
}

func TestAWaitForALaterVersionEndsAtAnotherEpoch(t *testing.T) {
	ctx, c := t.Context(), connect(t, newHandler(""))
	must(c.DefineWeights(ctx, "w", column(7)))
	must(c.Publish(ctx, "w", column(7)))
	must(c.Define(ctx, client.Variable, "v", `{"dtype": "int64", "value": 8}`))
	earlier := []client.Option{client.Param("after", 9), client.Param("epoch", "0123456789abcdef"), client.Param("timeout", time.Minute)}
	holds[int64](t, must(c.Read(ctx, "v", earlier...)), "value", 8)
	if version, _, err := c.Fetch(ctx, "w", earlier...); version != 0 || err != nil {
		t.Errorf("got version %d and %v", version, err)
	}
	refused(t, second(c.Read(ctx, "v", earlier[1])), client.Conflict, "epoch")
}
