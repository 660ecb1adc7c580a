package buffer_test

import (
	"context"
	"fmt"
	"regexp"
	"strconv"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/schema"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// takeTurns appends rows from streams whose stacks of three slide, a step of them all at a time.
func takeTurns(r *graphtest.Rig, table string, streams, rows int, indexed bool) {
	for step := range int32(rows / streams) {
		var obs, next, frames, index []int32
		var ids []int64
		for stream := range int32(streams) {
			f, at := stream<<16+step, 4*stream
			obs, next, ids = append(obs, f, f+1, f+2), append(next, f+1, f+2, f+3), append(ids, int64(stream))
			frames, index = append(frames, f, f+1, f+2, f+3), append(index, at+1, at+2, at+3, at, at+1, at+2)
		}
		byStream := func(name string, values []int32) tensor.Tensor {
			t := graphtest.Vector(name, tensor.Int32, values)
			t.Shape = []int{streams, len(values) / streams}
			return t
		}
		stacks := []tensor.Tensor{byStream("obs", obs), byStream("next_obs", next)}
		if indexed {
			stacks = []tensor.Tensor{graphtest.Vector("_frames", tensor.Int32, frames), byStream("_frame_index", index)}
		}
		r.Call(table+"/append", nil, append(stacks, graphtest.Vector("_stream", tensor.Int64, ids))...)()
	}
}

func TestEachStreamCostsARingOnlyOneStack(t *testing.T) {
	for _, streams := range []int{100, 400, 650} {
		for _, indexed := range []bool{false, true} {
			r := frameTable(t, 5000)
			takeTurns(r, "table/t", streams, 20000, indexed)
			r.Match(r.Info("table/t"), fmt.Sprintf(`{"size": %d}`, min(5000, 5500-3*streams)))
		}
	}
}

func TestTheCapacityAdvisedForManyStreamsIsCloseToWhatTheyNeed(t *testing.T) {
	const streams, needed = 650, 5000 + 3*650
	r := graphtest.New(t)
	r.Make("table/t", definition(5000, stackFields, stackFrames, `"min_size": 5000`))
	takeTurns(r, "table/t", streams, 20000, false)
	_, err := r.Try(context.Background(), "table/t/sample?n=1", "")
	advice := regexp.MustCompile(`from 5500 to (\d+)`).FindStringSubmatch(fmt.Sprint(err))
	if advice == nil {
		t.Fatalf("got %v, want advice", err)
	}
	if capacity, _ := strconv.Atoi(advice[1]); capacity < needed || capacity > needed*5/4 {
		t.Errorf("the advice is %d, want a little more than %d", capacity, needed)
	}
}

func TestEarlyEvictionsOutlastACheckpointACopyAndAnAlter(t *testing.T) {
	const counted = `{"size": 27, "evicted_early": 13}`
	r := graphtest.New(t)
	r.Make("table/t", noisyTable(""))
	r.Do("table/t/append", noisyRows(40))
	r.Match(r.Info("table/t"), counted)

	restored := graphtest.New(t)
	restored.Check(restored.RestoreCheckpoint(r.TakeCheckpoint(nil), graph.RestoreOptions{}))
	restored.Match(restored.Info("table/t"), counted)

	for _, c := range [][2]string{{"copy", `{}`}, {"t", `{"capacity": 200}`}} {
		r.Check(r.Copy(context.Background(), graph.CopyRequest{From: "t", To: c[0], Patch: []byte(c[1])}))
		r.Match(r.Info("table/"+c[0]), counted)
	}
}

func TestAnImageThatComesAgainInALargeBatchCostsNoRows(t *testing.T) {
	r := tableOf(t, 100, `"obs": {"dtype": "int32", "shape": [2]}`, `"frames": {"fields": ["obs"], "stack": 2}`)
	frames, index := make([]int, 301), make([][2]int, 300)
	for i := range frames {
		if frames[i] = i; i%25 == 0 { // beyond the ring's spare room, and within its reach
			frames[i] = -1
		}
	}
	for i := range index {
		index[i] = [2]int{i, i + 1}
	}
	r.Do("table/t/append", string(schema.Encode(map[string]any{"_frames": frames, "_frame_index": index})))
	r.Match(r.Info("table/t"), `{"size": 100, "evicted_early": 0}`)
}
