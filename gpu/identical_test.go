//go:build cuda

package gpu_test

import (
	"bytes"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

const (
	stack, frameBytes = 4, 48

	twinFields = `"capacity": 300, "fields": {
		"obs": {"dtype": "uint8", "shape": [4, 48]}, "next_obs": {"dtype": "uint8", "shape": [4, 48]},
		"action": {"dtype": "int16", "shape": [3]}, "reward": {"dtype": "float32"},
		"terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}`
)

// twins is one table in an engine on the host, and the same in an engine on the GPU.
type twins struct {
	*testing.T
	engines [2]*graph.Engine
}

func newTwins(t *testing.T, definition string) twins {
	w, cpu := twins{T: t}, host.New(1<<30)
	for i, dev := range []device.Device{cpu, open(t, 0, 0)} {
		w.engines[i] = graph.New(graph.Config{Host: cpu, Device: func(string) (device.Device, error) { return dev, nil }})
		t.Cleanup(func() { graphtest.Close(t, w.engines[i]) })
		_, err := w.engines[i].Define(graph.Table, "t", []byte(definition))
		must(t, err)
		description, err := w.engines[i].Describe(graph.Table, "t")
		must(t, err)
		if !bytes.Contains(description.JSON, []byte(`"`+dev.Name()+`"`)) {
			t.Fatalf("the table is not on %s: %s", dev.Name(), description.JSON)
		}
	}
	return w
}

// run gives both engines the request, checks that the replies are the same bit for bit, and returns the ids in them.
func (w twins) run(verb string, params map[string]string, inputs ...tensor.Tensor) []int64 {
	w.Helper()
	var replies [2][]tensor.Tensor
	for i, engine := range w.engines {
		program, err := engine.Program(graph.Table, "t", verb)
		must(w.T, err)
		result, err := program.Run(w.Context(), graph.Request{Inputs: slices.Clone(inputs), Params: maps.Clone(params)})
		must(w.T, err)
		defer result.Release()
		replies[i] = result.Outputs
	}
	if len(replies[0]) == 0 || len(replies[0]) != len(replies[1]) {
		w.Fatalf("%s gave %d tensors on the host and %d on the GPU", verb, len(replies[0]), len(replies[1]))
	}
	var ids []int64
	for i, want := range replies[0] {
		got := replies[1][i]
		if got.Name != want.Name || got.DType != want.DType || !slices.Equal(got.Shape, want.Shape) || !bytes.Equal(got.Data, want.Data) {
			w.Fatalf("%s %v: the GPU gave %v, and the host %v", verb, params, got, want)
		}
		if want.Name == "_id" {
			ids = slices.Clone(elem.View[int64](want.Data))
		}
	}
	return ids
}

// actors play interleaved episodes, each seeing a stack of its latest frames.
type actors struct {
	random *rand.Rand
	stacks [3][stack * frameBytes]byte
}

func (a *actors) steps(rows int) []tensor.Tensor {
	var obs, next, terminated, truncated []byte
	var streams []int64
	for range rows {
		stream := a.random.IntN(len(a.stacks))
		frames := a.stacks[stream][:]
		obs = append(obs, frames...)
		copy(frames[copy(frames, frames[frameBytes:]):], fill(frameBytes, func() byte { return byte(a.random.Uint32()) }))
		next = append(next, frames...)
		var flags [2]byte
		if end := a.random.IntN(24); end < len(flags) {
			flags[end] = 1
			clear(frames)
		}
		terminated, truncated, streams = append(terminated, flags[0]), append(truncated, flags[1]), append(streams, int64(stream))
	}
	return []tensor.Tensor{
		{Name: "obs", DType: tensor.Uint8, Shape: []int{rows, stack, frameBytes}, Data: obs},
		{Name: "next_obs", DType: tensor.Uint8, Shape: []int{rows, stack, frameBytes}, Data: next},
		{Name: "action", DType: tensor.Int16, Shape: []int{rows, 3}, Data: fill(3*rows, func() int16 { return int16(a.random.Uint32()) })},
		{Name: "reward", DType: tensor.Float32, Shape: []int{rows}, Data: fill(rows, a.random.Float32)},
		{Name: "terminated", DType: tensor.Bool, Shape: []int{rows}, Data: terminated},
		{Name: "truncated", DType: tensor.Bool, Shape: []int{rows}, Data: truncated},
		{Name: "_stream", DType: tensor.Int64, Shape: []int{rows}, Data: elem.Bytes(streams)},
	}
}

func fill[T any](n int, value func() T) []byte {
	values := make([]T, n)
	for i := range values {
		values[i] = value()
	}
	return elem.Bytes(values)
}

func TestHostAndGPUGiveIdenticalBatches(t *testing.T) {
	for name, c := range map[string]struct {
		keys, param, value string
		updated            string
	}{
		"uniform":           {"", "replace", "true", "reward"},
		"newest":            {"", "newest", "100", "reward"},
		"distinct":          {"", "replace", "false", "reward"},
		"prioritized":       {prioritized, "beta", "0.7", "_priority"},
		"n-step":            {episodes, "n_step", "3", "reward"},
		"long n-step":       {episodes, "n_step", "100", "reward"},
		"future":            {episodes, "future", "next_obs", "reward"},
		"sequences":         {episodes + `, "sequence": {"length": 5, "ends": "pad"}`, "replace", "true", "reward"},
		"frames":            {frames, "newest", "100", "reward"},
		"steps":             {episodes + frames, "steps", "obs:-2:1,action:0:8,reward:-70", "reward"},
		"frames and n-step": {prioritized + episodes + frames, "n_step", "4", "_priority"},
	} {
		t.Run(name, func(t *testing.T) {
			w := newTwins(t, "{"+twinFields+c.keys+"}")
			a := &actors{random: rand.New(rand.NewPCG(1, 2))}
			for round, rows := range []int{120, 1, 77, 350, 64, 200} { // round the ring twice, once within a batch
				w.run("append", nil, a.steps(rows)...)
				drawn := w.run("sample", map[string]string{"n": "40", "seed": fmt.Sprint(round), c.param: c.value})
				if len(drawn) < 40 {
					t.Fatalf("%d ids were drawn", len(drawn))
				}
				ids := tensor.Tensor{Name: "_id", DType: tensor.Int64, Shape: []int{42}, Data: elem.Bytes(append(drawn[:40], 0, drawn[0]))}
				w.run("update", nil, ids, tensor.Tensor{Name: c.updated, DType: tensor.Float32, Shape: []int{42}, Data: fill(42, a.random.Float32)})
				w.run("get", nil, ids)
				w.run("scan", nil)
			}
		})
	}
}
