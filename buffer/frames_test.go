package buffer_test

import (
	"fmt"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func TestFramesThatTwoBatchesBringAreStoredOnce(t *testing.T) {
	r := frameTable(t, 2000)
	for turn := range 150 {
		var frames, streams []int
		var index [][]int
		for stream := range 16 {
			for step := range 2 {
				at := len(frames) + step
				streams, index = append(streams, stream), append(index, []int{at + 1, at + 2, at + 3, at, at + 1, at + 2})
			}
			f := stream*1000 + 2*turn
			frames = append(frames, f, f+1, f+2, f+3, f+4)
		}
		r.Do("table/t/append", fmt.Sprintf(`{"_stream": %s, "_frames": %s, "_frame_index": %s}`, list(streams), list(frames), list(index)))
	}
	r.Match(r.Info("table/t"), `{"size": 2000}`)
	r.Expect("table/t/scan?n=1", "", `{"_id": [2800], "obs": [[8174, 8175, 8176]], "next_obs": [[8175, 8176, 8177]]}`)
}

func TestEqualFramesAreStoredOnceHoweverTheyAreNumbered(t *testing.T) {
	r := frameTable(t, 2000)
	for first := 0; first < 3000; first += 100 {
		var frames []int
		var index [][]int
		for f := first; f < first+100; f++ {
			at := len(frames)
			frames, index = append(frames, f+1, f+2, f+3, f, f+1, f+2), append(index, []int{at, at + 1, at + 2, at + 3, at + 4, at + 5})
		}
		r.Do("table/t/append", fmt.Sprintf(`{"_frames": %s, "_frame_index": %s}`, list(frames), list(index)))
	}
	r.Match(r.Info("table/t"), `{"size": 2000}`)
	r.Expect("table/t/scan?n=1", "", `{"obs": [[1000, 1001, 1002]], "next_obs": [[1001, 1002, 1003]]}`)
}

func TestBadFramesAreRefusedByNameAndChangeNothing(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(4, stackFields+`, "x": {"dtype": "int8"}`, stackFrames))
	r.Do("table/t/append", `{"x": 1, "_frames": [7, 8], "_frame_index": [0, 0, 1, 0, 0, 0]}`)
	const index = `"_frame_index": [0, 0, 0, 0, 0, 0]`
	for body, words := range map[string]string{
		`"x": [2, 3], "_frames": [1, 2], "_frame_index": [[0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 2, 1]]`: `"_frame_index"[1][4] is 2`,
		`"x": 2, "_frames": [1], "_frame_index": [0, -1, 0, 0, 0, 0]`:                              `"_frame_index"[0][1] is -1`,
		`"x": 2, "_frames": [1], "_frame_index": [0, 0, 0]`:                                        `"_frame_index" has shape [3]`,
		`"x": 2, "_frames": [], ` + index:                                                          `below 0`,
		`"x": 2, "_frames": [[1, 2]], ` + index:                                                    `"_frames" has shape [1 2]`,
		`"x": [2, 3], "_frames": [1], ` + index:                                                    `want the same number`,
		`"x": 2, ` + index:                                                                         `go together`,
		`"x": 2, "obs": [1, 1, 1], "next_obs": [1, 1, 1], "_frames": [1]`:                          `go together`,
		`"x": 2, "obs": [1, 1, 1], "_frames": [1], ` + index:                                       `"obs" is given twice`,
		`"_frames": [1], ` + index:                                                                 `"x" is missing`,
	} {
		r.Refuse("table/t/append", "{"+body+"}", fault.Invalid, words)
	}
	r.Refuse("table/t/update", `{"_id": 0, "_frames": [1]}`, fault.Invalid, `takes no tensor "_frames"`)
	r.Expect("table/t/scan", "", `{"_id": [0], "x": [1], "obs": [[7, 7, 7]], "next_obs": [[7, 7, 8]]}`)

	r.Make("table/plain", definition(4, stackFields))
	r.Refuse("table/plain/append", `{"_frames": [1], `+index+`}`, fault.Invalid, `no field "_frame`)
}

func TestAGraphAppendsFramesFromItsInputsOrFromAVariable(t *testing.T) {
	r := frameTable(t, 8)
	r.Make("variable/v", `{"dtype": "int32", "shape": [2], "value": [5, 6]}`)
	r.Make("graph/g", `{"inputs": {"frames": {"dtype": "int32", "shape": [-1]}, "index": {"dtype": "int32", "shape": [-1, 6]}}, "nodes": [
		{"id": "given", "op": "append", "table": "t", "in": {"_frames": "frames", "_frame_index": "index", "_stream": 3}},
		{"id": "v", "op": "read", "variable": "v"},
		{"id": "kept", "op": "append", "table": "t", "in": {"_frames": "v", "_frame_index": "index", "_stream": 3}}], "outputs": {}}`)
	r.Do("graph/g/run", `{"frames": [4, 5], "index": [[0, 1, 1, 0, 0, 1]]}`)
	r.Refuse("graph/g/run", `{"frames": [1, 2, 3], "index": [[0, 0, 1, 0, 1, 2]]}`, fault.Invalid, `"_frame_index"[0][5] is 2`)
	r.Expect("table/t/scan", "", `{"_stream": [3, 3], "obs": [[4, 4, 5], [5, 5, 6]], "next_obs": [[4, 5, 5], [5, 6, 6]]}`)
}

// The read makes the write happen early, so that it has to be undone. Its frames are the last of many that were sent.
func TestAFailedGraphRestoresTheFramesThatItOverwrote(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", `{"capacity": 1, "fields": {"f": {"dtype": "int32", "shape": [2]}}, "frames": {"fields": ["f"], "stack": 2, "capacity": 4}}`)
	r.Do("table/t/append", `{"f": [[1, 2], [3, 4]]}`)
	r.Make("graph/g", `{"nodes": [
		{"id": "new", "op": "append", "table": "t", "in": {"_frames": [0, 0, 0, 0, 5, 6, 7, 8], "_frame_index": [[7, 6], [5, 4]]}},
		{"id": "read", "op": "get", "table": "t", "in": {"_id": "new._id"}},
		{"id": "bad", "op": "append", "table": "t", "in": {"_frames": [9], "_frame_index": "read.f"}}], "outputs": {}}`)
	r.Refuse("graph/g/run", "", fault.Invalid, `node "bad"`, "is 6")
	r.Expect("table/t/scan", "", `{"_id": [1], "f": [[3, 4]]}`)
}

// Each iteration makes 256 KiB of stacks, in which one frame is new.
func TestALoopKeepsOnlyTheNewFramesOfItsAppends(t *testing.T) {
	r := graphtest.On(t, devicetest.Device(t), graph.Limits{WorkingBytes: 2 << 20})
	r.Make("table/t", `{"capacity": 64, "fields": {"f": {"dtype": "int32", "shape": [4, 1024]}}, "frames": {"fields": ["f"], "stack": 4}}`)
	r.Make("variable/v", `{"dtype": "int32", "shape": [16, 4, 1024]}`)
	r.Make("graph/g", `{"nodes": [{"id": "v", "op": "read", "variable": "v"}, {"id": "w", "op": "while", "state": {"i": 0},
		"test": {"nodes": [{"id": "more", "op": "lt", "in": ["w.i", 32]}], "outputs": {"continue": "more"}},
		"body": {"nodes": [{"id": "i", "op": "cast", "dtype": "int32", "in": ["w.i"]}, {"id": "f", "op": "add", "in": ["v", "i"]},
			{"id": "put", "op": "append", "table": "t", "in": {"f": "f"}}, {"id": "next", "op": "add", "in": ["w.i", 1]}],
			"outputs": {"i": "next"}}}], "outputs": {}}`)
	r.Do("graph/g/run", "")
	r.Match(r.Info("table/t"), `{"appended": 512}`)
}
