package main

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

const (
	stack, frameBytes = 4, 32
	stateLength       = 17
	episodeLength     = 50 // on average
	windowLength      = 4
	returnSteps       = 3
	gamma             = 0.5 // with whole rewards, returns are exact
)

// key names a row. All its contents follow from the key, so any row can be checked with no record of what was sent.
type key struct{ stream, step int64 }

func (k key) String() string { return fmt.Sprintf("stream %d step %d", k.stream, k.step) }

func (k key) after(steps int) key { return key{k.stream, k.step + int64(steps)} }

// noise returns a generator that is independent for each key and purpose.
func (k key) noise(purpose uint64) (source rand.PCG) {
	source.Seed(uint64(k.stream)*0x9e3779b97f4a7c15+purpose, uint64(k.step)*0xbf58476d1ce4e5b9+purpose)
	return source
}

func (k key) number(purpose, below uint64) uint64 {
	source := k.noise(purpose)
	return source.Uint64() % below
}

func (k key) terminated() bool  { return k.number(1, 2*episodeLength) == 0 }
func (k key) truncated() bool   { return k.number(1, 2*episodeLength) == 1 }
func (k key) ends() bool        { return k.terminated() || k.truncated() }
func (k key) reward() float32   { return float32(k.number(2, 1000)) }
func (k key) priority() float32 { return float32(1+k.number(3, 1<<20)) / (1 << 20) }

func (k key) appendFrames(to []byte) []byte {
	for i := range stack {
		source := k.after(i).noise(4)
		for range frameBytes / 8 {
			to = binary.LittleEndian.AppendUint64(to, source.Uint64())
		}
	}
	return to
}

func (k key) appendState(to []float32) []float32 {
	source := k.noise(5)
	for range stateLength {
		to = append(to, float32(int32(source.Uint64()))/(1<<31))
	}
	return to
}

func consecutive(first key, n int) []key {
	keys := make([]key, n)
	for i := range keys {
		keys[i] = first.after(i)
	}
	return keys
}

func column[T client.Element](name string, keys []key, value func(key) T) tensor.Tensor {
	values := make([]T, len(keys))
	for i, k := range keys {
		values[i] = value(k)
	}
	return client.Tensor(name, values, len(keys))
}

// rowsOf returns the fields of every table, for these rows.
func rowsOf(keys []key) []tensor.Tensor {
	n := len(keys)
	obs, nextObs := make([]byte, 0, n*stack*frameBytes), make([]byte, 0, n*stack*frameBytes)
	state := make([]float32, 0, n*stateLength)
	for _, k := range keys {
		obs, nextObs, state = k.appendFrames(obs), k.after(1).appendFrames(nextObs), k.appendState(state)
	}
	return []tensor.Tensor{
		column("stream", keys, func(k key) int64 { return k.stream }),
		column("step", keys, func(k key) int64 { return k.step }),
		column("next_step", keys, func(k key) int64 { return k.step + 1 }),
		column("reward", keys, key.reward),
		column("terminated", keys, key.terminated),
		column("truncated", keys, key.truncated),
		client.Tensor("obs", obs, n, stack, frameBytes),
		client.Tensor("next_obs", nextObs, n, stack, frameBytes),
		client.Tensor("state", state, n, stateLength),
	}
}

// row is a key with the id that a table gave it.
type row struct {
	id int64
	key
}

func keysOf(rows []row) []key {
	keys := make([]key, len(rows))
	for i, r := range rows {
		keys[i] = r.key
	}
	return keys
}

// identify returns the rows that a batch claims to hold.
func identify(batch client.Batch) ([]row, error) {
	var columns [3][]int64
	for i, name := range []string{"_id", "stream", "step"} {
		values, err := client.Values[int64](batch, name)
		if err != nil {
			return nil, err
		}
		if columns[i] = values; len(values) != len(columns[0]) {
			return nil, fmt.Errorf("%d values of %s for %d ids", len(values), name, len(columns[0]))
		}
	}
	rows := make([]row, len(columns[0]))
	for i := range rows {
		rows[i] = row{columns[0][i], key{columns[1][i], columns[2][i]}}
	}
	return rows, nil
}

// compare checks that a batch has each wanted tensor, byte for byte.
func compare(batch client.Batch, rows []row, wanted []tensor.Tensor) error {
	for _, want := range wanted {
		at := slices.IndexFunc(batch.Tensors, func(t tensor.Tensor) bool { return t.Name == want.Name })
		if at < 0 || batch.Tensors[at].DType != want.DType || len(batch.Tensors[at].Data) != len(want.Data) {
			return fmt.Errorf("the batch has no %s of %d rows of %s", want.Name, len(rows), want.DType)
		}
		for i, r := range rows {
			size := len(want.Data) / len(rows)
			if got, want := batch.Tensors[at].Data[i*size:][:size], want.Data[i*size:][:size]; !bytes.Equal(got, want) {
				return fmt.Errorf("id %d (%v) is torn: its %s is %x, want %x", r.id, r.key, batch.Tensors[at].Name, got, want)
			}
		}
	}
	return nil
}

// checkRows checks every byte of a batch of plain rows.
func checkRows(batch client.Batch) ([]row, error) {
	rows, err := identify(batch)
	if err != nil {
		return nil, err
	}
	return rows, compare(batch, rows, rowsOf(keysOf(rows)))
}

// checkWindows also checks that each window is consecutive steps of one episode.
func checkWindows(batch client.Batch) ([]row, error) {
	rows, err := checkRows(batch)
	if err != nil {
		return nil, err
	}
	for i, r := range rows {
		if i%windowLength > 0 && (r.key != rows[i-1].after(1) || rows[i-1].ends()) {
			return nil, fmt.Errorf("a window goes from %v to %v, which is not the episode's next step", rows[i-1].key, r.key)
		}
	}
	return rows, nil
}

// checkTransitions checks a batch of n-step transitions. One may be short, since its stream may have had no more rows.
func checkTransitions(batch client.Batch) ([]row, error) {
	rows, err := identify(batch)
	if err != nil {
		return nil, err
	}
	next, err := client.Values[int64](batch, "next_step")
	if err != nil {
		return nil, err
	}
	lasts, returns, discounts := make([]key, len(rows)), make([]float32, len(rows)), make([]float32, len(rows))
	for i, r := range rows {
		steps := int(next[i] - r.step)
		if steps < 1 || steps > returnSteps || slices.ContainsFunc(consecutive(r.key, steps-1), key.ends) {
			return nil, fmt.Errorf("the transition from %v has %d steps, want 1 to %d of one episode", r.key, steps, returnSteps)
		}
		for j, k := range consecutive(r.key, steps) {
			returns[i] += float32(math.Pow(gamma, float64(j))) * k.reward()
		}
		if lasts[i] = r.after(steps - 1); !lasts[i].terminated() {
			discounts[i] = float32(math.Pow(gamma, float64(steps)))
		}
	}
	want := rowsOf(keysOf(rows))
	for i, last := range rowsOf(lasts) {
		switch {
		case last.Name == "reward":
			want[i].Data = elem.Bytes(returns)
		case last.Name == "terminated" || last.Name == "truncated" || strings.HasPrefix(last.Name, "next_"):
			want[i] = last
		}
	}
	return rows, compare(batch, rows, append(want, client.Tensor("_discount", discounts, len(rows))))
}
