package buffer_test

import (
	"math/rand/v2"
	"testing"

	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// BenchmarkEvictions compares the pools with a ring, on batches of 256 in full tables of two sizes.
// No operation scans its table, so only cache misses should make the larger slower.
func BenchmarkEvictions(b *testing.B) {
	for _, size := range []struct {
		name string
		rows int
	}{{"16k", 1 << 14}, {"1M", 1 << 20}} {
		for _, evict := range append([]string{"oldest"}, poolEvictions...) {
			b.Run(size.name+"/"+evict, func(b *testing.B) { benchmarkEviction(b, evict, size.rows) })
		}
	}
}

func benchmarkEviction(b *testing.B, evict string, capacity int) {
	const n = 256
	r, random := graphtest.New(b), rand.New(rand.NewPCG(1, 1))
	r.Make("table/t", poolOf(capacity, evict))
	ids, priorities, level := make([]int64, n), make([]float32, n), float32(0)
	inputs := []tensor.Tensor{graphtest.Vector("x", tensor.Int64, make([]int64, n))}
	if evict == "lowest" {
		inputs = append(inputs, graphtest.Vector("_priority", tensor.Float32, priorities))
	}
	send := r.Call("table/t/append", nil, inputs...)
	appendRows := func() {
		level += n / float32(capacity) // priorities drift upwards, so that lowest keeps taking rows
		for i := range priorities {
			priorities[i] = level + random.Float32()
		}
		send()
	}
	for range 2 * capacity / n {
		appendRows()
	}
	var held []int64
	r.Call("table/t/sample?n=262144&fields=_id", func(out []tensor.Tensor) { held = append(held, elem.View[int64](out[0].Data)...) })()
	get := r.Call("table/t/get", nil, graphtest.Vector("_id", tensor.Int64, ids))
	getRows := func() {
		copy(ids, held[random.IntN(len(held)-n):])
		get()
	}
	run := func(name string, op func()) {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				op()
			}
		})
	}
	run("sample", r.Call("table/t/sample?n=256", nil))
	run("get", getRows)
	run("append", appendRows)
}
