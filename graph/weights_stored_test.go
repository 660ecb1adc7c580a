package graph_test

import (
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/testing/fuzztest"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func storedWeights(definition string) *effect.Set {
	return &effect.Set{Definitions: []effect.Definition{{Kind: "variable", Name: "w", Epoch: "e", JSON: []byte(definition)}}}
}

// storedPart returns a part of a version, or with no data its commit.
func storedPart(version, before uint64, block int32, data []byte) *effect.Set {
	change := effect.Change{Epoch: "e", Counters: []uint64{version, before}}
	if len(data) > 0 {
		change.Writes = []effect.Write{{Slots: []int32{block}, Columns: []effect.Column{{Name: "_bytes", Data: data}}}}
	}
	return &effect.Set{Changes: []effect.Change{change}}
}

func TestStoredWeightsHaveTheWidestTensorsFirstAndOtherwiseKeepTheirOrder(t *testing.T) {
	r := graphtest.New(t)
	r.Restore(storedWeights(`{"tensors": [{"name": "n", "dtype": "uint8"}, {"name": "z", "dtype": "int16"}, {"name": "a", "dtype": "int16"}]}`),
		storedPart(7, 0, 0, []byte{1, 2, 3, 4, 5}), storedPart(7, 5, 0, nil))
	version, tensors, err := r.TryFetchAll("")
	if r.Check(err); version != 7 || tensors[0].Name != "z" || tensors[1].Name != "a" || tensors[2].Data[0] != 5 {
		t.Errorf("the tensors are %v", tensors)
	}
}

// FuzzStoredWeights replays any series of parts and commits, each made of four bytes. What is accepted must be usable.
func FuzzStoredWeights(f *testing.F) {
	const block = 4096
	f.Add([]byte{0, 0, 0, 2, 0, 2, 2, 1, 0, 3, 0, 0, 1, 0, 1, 1, 1, 1, 0, 0})
	f.Add([]byte{0, 0, 255, 1})
	f.Add([]byte{0, 0, 2, 2})
	f.Add([]byte{0, 0, 1, 1, 0, 1, 1, 2, 0, 3, 0, 0})
	f.Fuzz(func(t *testing.T, series []byte) {
		r := graphtest.On(t, host.New(0), graph.Limits{})
		r.Check(r.Replay(storedWeights(graphtest.WeightsOf(3 * block))))
		for ; len(series) >= 4; series = series[4:] {
			part := storedPart(uint64(int8(series[0])), uint64(series[1])*block, int32(int8(series[2])), make([]byte, int(series[3]%8)*block))
			if fuzztest.Refused(t, r.Replay(part)) {
				return
			}
		}
		r.Check(r.Resume(&graphtest.Journal{}))
		next := make([]byte, 3*block)
		next[block] = 1
		r.ExpectWeights(r.Publish(next), next)
	})
}
