package buffer_test

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// steps are rows of many streams, by column.
type steps struct {
	streams, numbers []int64
	rewards          []float32
	ends, gaps       []bool
}

// newSteps returns n rows whose streams take turns, come in runs or come at random. counts has each stream's next _step.
func newSteps(random *rand.Rand, n int, counts []int64) (s steps) {
	order := random.IntN(3)
	for row := range n {
		stream := []int{row % len(counts), row * len(counts) / n, random.IntN(len(counts))}[order]
		if random.IntN(300) == 0 {
			counts[stream] = pick(random, 0, counts[stream]+1)
		}
		s.streams, s.numbers = append(s.streams, int64(stream)), append(s.numbers, counts[stream])
		s.rewards = append(s.rewards, float32(random.IntN(9)))
		s.ends, s.gaps = append(s.ends, random.IntN(100) == 0), append(s.gaps, random.IntN(500) == 0)
		counts[stream]++
	}
	return s
}

func (s steps) appendTo(a arena, from, to int) {
	a.Call("table/t/append", nil, graphtest.Vector("_stream", tensor.Int64, s.streams[from:to]), graphtest.Vector("_step", tensor.Int64, s.numbers[from:to]),
		graphtest.Vector("_gap", tensor.Bool, s.gaps[from:to]), graphtest.Vector("reward", tensor.Float32, s.rewards[from:to]),
		graphtest.Vector("terminated", tensor.Bool, s.ends[from:to]), graphtest.Vector("truncated", tensor.Bool, make([]bool, to-from)))()
}

func (s steps) json() string {
	return fmt.Sprintf(`{"_stream": %s, "_step": %s, "reward": %s, "terminated": %s, "truncated": %[4]s}`,
		list(s.streams), list(s.numbers), list(s.rewards), list(s.ends))
}

// The slow model is too slow for batches that are linked in several runs. It vouches for single rows, and those for these.
func TestALargeBatchGivesWhatItsRowsGiveOneByOne(t *testing.T) {
	const capacity = 2500
	for seed, c := range []struct {
		streams int
		options []string
	}{
		{1, nil}, {40, nil}, {1500, nil}, {3000, nil},
		{1, []string{`"sequence": {"length": 5, "ends": "cross"}`}},
		{40, []string{`"sequence": {"length": 90, "ends": "pad"}`, withPriorities}},
		{700, []string{`"sequence": {"length": 2, "stride": 2, "ends": "stop"}`}},
	} {
		t.Run(fmt.Sprint("seed", seed), func(t *testing.T) {
			random, counts := rand.New(rand.NewPCG(uint64(seed), 0)), make([]int64, c.streams)
			batched, single := arena{graphtest.New(t), t}, newArena(t, capacity, c.options...)
			journal := batched.Restore()
			batched.Make("table/t", definition(capacity, rewardAndFlags, append(c.options, `"episodes": {}`)...))
			expectSame := func(a arena) {
				t.Helper()
				a.Check(a.Engine.Check())
				for _, path := range []string{"table/t/scan?gaps=true", "table/t/sample?n=200&seed=1"} {
					if !reflect.DeepEqual(a.Do(path, ""), single.Do(path, "")) {
						t.Fatalf("%s differs from that of rows that came one by one", path)
					}
				}
			}
			for _, n := range []int{2100, 1024, capacity + 1100, 1500} {
				journal.Refusal = fault.OutOfSpace
				batched.Refuse("table/t/append", newSteps(random, n, slices.Clone(counts)).json(), fault.OutOfSpace)
				journal.Refusal = nil

				s := newSteps(random, n, counts)
				s.appendTo(batched, 0, n)
				for row := range n {
					s.appendTo(single, row, row+1)
				}
				removed := fmt.Sprintf(`{"_id": %d}`, int(single.Info("table/t").Numbers("appended")[0])-1-random.IntN(n))
				batched.Do("table/t/remove", removed)
				single.Do("table/t/remove", removed)
				expectSame(batched)
				batched.expect(spellEpisodes(single.episodes().Latest), single.episodes().Missed)
			}
			restarted := arena{graphtest.New(t), t}
			restarted.Restore(journal.Sets...)
			expectSame(restarted)
		})
	}
}

func TestABatchMayCompleteMoreWindowsThanItHasRows(t *testing.T) {
	const streams, length = 900, 4
	a := newArena(t, streams*length, fmt.Sprintf(`"sequence": {"length": %d, "ends": "pad"}`, length))
	for step := 1; step <= length; step++ {
		a.Match(a.Info("table/t"), `{"ready": 0}`)
		a.step(0, streams, step == length)
	}
	a.Match(a.Info("table/t"), fmt.Sprintf(`{"ready": %d}`, streams*length))
}
