package client_test

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/tensor"
)

// must keeps the examples short.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func Example() {
	ctx := context.Background()
	c := must(client.New(serverURL, client.Options{})) // such as "http://127.0.0.1:7420"
	defer c.Close()

	must(c.Define(ctx, client.Table, "replay", `{
		"capacity": 1000,
		"fields": {"obs": {"dtype": "float32", "shape": [2]}, "action": {"dtype": "int64"}},
		"sampler": {"kind": "prioritized", "epsilon": 0}
	}`))

	added := must(c.Append(ctx, "replay", []tensor.Tensor{
		client.Tensor("obs", []float32{0, 1, 2, 3, 4, 5}, 3, 2),
		client.Tensor("action", []int64{7, 8, 9}, 3),
	}))
	ids := must(client.Values[int64](added, "_id"))
	fmt.Println("ids", ids)

	// Only the last row keeps a priority, so it is the only one drawn.
	priorities := []tensor.Tensor{client.Tensor("_id", ids, 3), client.Tensor("_priority", []float32{0, 0, 1}, 3)}
	batch := must(c.UpdateAndSample(ctx, "replay", priorities, 2, client.Param("beta", 0.4), client.Param("epoch", added.Epoch)))
	fmt.Println("obs", must(client.Values[float32](batch, "obs")))
	// Output:
	// ids [0 1 2]
	// obs [4 5 4 5]
}

func ExampleClient_Consume() {
	ctx := context.Background()
	c := must(client.New(serverURL, client.Options{}))
	defer c.Close()
	must(c.Define(ctx, client.Table, "rollouts", `{
		"capacity": 1000,
		"ragged": {"tokens": {"capacity": 100000}},
		"fields": {"ids": {"dtype": "int32", "ragged": "tokens"}, "answer": {"dtype": "string"}, "reward": {"dtype": "float32", "late": true}},
		"groups": {"size": 2},
		"consumers": {"score": {"needs": [], "lease": "60s"}, "train": {"by": "group"}}
	}`))

	// A generator appends a whole group.
	rows := slices.Concat(client.Ragged("ids", "tokens", [][]int32{{5, 6, 7}, {8}}), client.Text("answer", []string{"4", "five"}))
	must(c.Append(ctx, "rollouts", rows, client.Param("version", 7)))

	// A scorer writes the rewards as it finishes the rows.
	leased := must(c.Consume(ctx, "rollouts", "score", 64, client.Param("at_least", 1)))
	fmt.Println(must(client.Strings(leased, "answer")))
	must(c.Ack(ctx, "rollouts", "score", leased, []tensor.Tensor{client.Tensor("reward", []float32{1, 0}, 2)}))

	group := must(c.Consume(ctx, "rollouts", "train", 1))
	fmt.Println(must(client.Rows[int32](group, "ids", "tokens")), must(client.Values[float32](group, "reward")))
	// Output:
	// [4 five]
	// [[5 6 7] [8]] [1 0]
}

func ExampleClient_Assign() {
	ctx := context.Background()
	c := must(client.New(serverURL, client.Options{}))
	defer c.Close()
	must(c.Define(ctx, client.Variable, "epsilon", map[string]any{"dtype": "float32", "value": 1}))

	half := client.Tensor("value", []float32{0.5})
	for range 2 {
		_, err := c.Assign(ctx, "epsilon", half, client.Param("if_version", 0))
		fmt.Println("lost the race:", errors.Is(err, client.Aborted))
	}
	fmt.Println(must(client.Values[float32](must(c.Read(ctx, "epsilon")), "value")))
	// Output:
	// lost the race: false
	// lost the race: true
	// [0.5]
}

func ExampleClient_Run() {
	ctx := context.Background()
	c := must(client.New(serverURL, client.Options{}))
	defer c.Close()
	must(c.Define(ctx, client.Graph, "total", `{
		"inputs": {"rewards": {"dtype": "float32", "shape": [-1]}},
		"nodes": [{"id": "sum", "op": "reduce_sum", "in": ["rewards"]}],
		"outputs": {"return": "sum"}
	}`))

	outputs := must(c.Run(ctx, "total", []tensor.Tensor{client.Tensor("rewards", []float32{1, 2, 0.5}, 3)}))
	fmt.Println(must(client.Values[float32](outputs, "return")))
	// Output: [3.5]
}
