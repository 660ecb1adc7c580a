package buffer_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

const stepFields = `"obs": {"dtype": "int32"}, "next_obs": {"dtype": "int32"}, "reward": {"dtype": "float32"},
	"terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}`

func episodeTable(t *testing.T, capacity int, options ...string) *graphtest.Rig {
	r := graphtest.New(t)
	r.Make("table/t", definition(capacity, stepFields, append(options, `"episodes": {}`)...))
	return r
}

// step is a row, on a line of its own. end is the flag that it sets, if any.
func step(stream, obs, reward int, end string) string {
	return fmt.Sprintf(`{"_stream": %d, "obs": %d, "next_obs": %d, "reward": %d, "terminated": %t, "truncated": %t}`+"\n",
		stream, obs, obs+1, reward, end == "terminated", end == "truncated")
}

func episodesOf(lengths ...int) (rows string) {
	obs := 0
	for _, length := range lengths {
		for range length - 1 {
			rows, obs = rows+step(0, obs, 1, ""), obs+1
		}
		rows, obs = rows+step(0, obs, 1, "terminated"), obs+1
	}
	return rows
}

func TestReturnsKeepEnvironmentsApart(t *testing.T) {
	r := episodeTable(t, 8)
	r.Do("table/t/append", step(7, 0, 1, "")+step(8, 50, 10, "")+step(7, 1, 2, "")+step(8, 51, 20, ""))
	expectDraws(t, r, "n_step=2&gamma=0.5", "reward", map[int]float64{0: 2, 1: 20, 2: 2, 3: 20})
}

func TestATimeLimitIsNotTakenForAnEnd(t *testing.T) {
	for end, discounts := range map[string]map[int]float64{"truncated": {0: 0.25, 1: 0.5, 2: 0.5}, "terminated": {0: 0, 1: 0, 2: 0.5}} {
		r := episodeTable(t, 8)
		r.Do("table/t/append", step(0, 0, 2, "")+step(0, 1, 4, end)+step(0, 9, 100, ""))
		expectDraws(t, r, "n_step=3&gamma=0.5", "reward", map[int]float64{0: 4, 1: 4, 2: 100})
		expectDraws(t, r, "n_step=3&gamma=0.5", "_discount", discounts)
	}
}

func TestReturnsTakeOtherNamesAndDtypes(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(8, `"next.r": {"dtype": "float16", "shape": [2]}, "after": {"dtype": "int8"}, "done": {"dtype": "float32", "shape": [1]}`,
		`"episodes": {"reward": "next.r", "terminated": "done", "truncated": "", "next": ["after", "next.r"]}`, byPriority))
	r.Do("table/t/append", `{"next.r": [[1, 10], [2, 20], [4, 40]], "after": [1, 2, 3], "done": [[0], [1], [0]], "_stream": [5, 5, 5], "_priority": [1, 0, 0]}`)
	r.Expect("table/t/sample?n=1&n_step=1000000000&gamma=1", "", `{"next.r": [[3, 30]], "after": [2], "done": [[1]], "_discount": [0]}`)
}

func TestFutureRowsAreEvenOverTheRestOfALongEpisode(t *testing.T) {
	r := episodeTable(t, 64, byPriority)
	r.Do("table/t/append", episodesOf(90, 5))
	ids, shares := make([]string, 64), map[float64]float64{}
	for i := range ids {
		ids[i] = fmt.Sprintf(`{"_id": %d, "_priority": %t}`, 31+i, 31+i == 50)
	}
	r.Do("table/t/update", strings.Join(ids, "\n"))
	for obs := 50.0; obs < 90; obs++ {
		shares[obs] = 1. / 40
	}
	if futures := r.Do("table/t/sample?n=20000&seed=1&future=obs,reward&fields=", "").Numbers("_future.obs"); !likely(futures, shares) {
		t.Errorf("the futures of row 50 run from %v to %v, and are not even over 50 to 89", slices.Min(futures), slices.Max(futures))
	}
}

func TestWindowsNeverCrossTheSeam(t *testing.T) {
	r := episodeTable(t, 5, `"sequence": {"length": 3}`)
	r.Do("table/t/append", episodesOf(7))
	expectDraws(t, r, "", "obs", map[int]float64{2: 2, 3: 3, 4: 4})
}

func TestWindowsNeverMixEpisodes(t *testing.T) {
	r := episodeTable(t, 16, `"sequence": {"length": 3}`)
	r.Do("table/t/append", episodesOf(2, 4, 3))
	expectDraws(t, r, "", "_probability", map[int]float64{2: 1. / 3, 3: 1. / 3, 6: 1. / 3})
	starts := r.Do("table/t/sample?n=6000&seed=1&fields=", "").Numbers("_id")
	for i := range 6000 {
		starts[i] = starts[3*i]
	}
	if !likely(starts[:6000], map[float64]float64{2: 1. / 3, 3: 1. / 3, 6: 1. / 3}) {
		t.Error("the windows are not drawn evenly")
	}
}

func TestUpdateTakesWindows(t *testing.T) {
	r := episodeTable(t, 8, `"sequence": {"length": 2, "ends": "pad"}`, byPriority)
	r.Do("table/t/append", episodesOf(3))
	r.Expect("table/t/update", `{"_id": [[0, 1], [2, -1]], "obs": [[10, 11], [12, 13]], "_priority": [5, 0]}`,
		`{"obs": [[0, 1], [2, 0]], "_priority": [1, 1], "_found": [[true, true], [true, false]]}`)
	r.Expect("table/t/scan", "", `{"obs": [10, 11, 12], "_priority": [5, 1, 0]}`)
	r.Refuse("table/t/update", `{"_id": [[0, 1]], "_priority": [[1, 1]]}`, fault.Invalid, `"_priority" has shape [1 2], want [1]`)
}

func TestWhatEpisodesCannotDoIsRefused(t *testing.T) {
	r := episodeTable(t, 8)
	r.Refuse("table/t/append", strings.Replace(step(0, 0, 0, ""), `"_stream": 0,`, "", 1), fault.Invalid, "_stream")
	r.Refuse("table/t/update", `{"_id": 0, "truncated": true}`, fault.Invalid, "truncated")
	r.Refuse("table/t/sample?n=1&n_step=2&future=obs", "", fault.Invalid, "does not combine")
	r.Refuse("table/t/sample?n=1&future=goal", "", fault.Invalid, `no field "goal"`)
	flags := `"episodes": {"terminated": "", "truncated": ""}`
	for i, c := range [][2]string{
		{`"next_obs": {"dtype": "int8"}`, `needs a field "reward"`},
		{`"next_obs": {"dtype": "int8"}, "reward": {"dtype": "int8"}`, "needs a float reward"},
		{`"reward": {"dtype": "float32"}`, "next_*"},
	} {
		r.Make(fmt.Sprint("table/u", i), definition(8, c[0], flags))
		r.Refuse(fmt.Sprint("table/u", i, "/sample?n=1&n_step=2&timeout=1m"), "", fault.Invalid, c[1])
	}
}

const (
	stackFields = `"obs": {"dtype": "int32", "shape": [3]}, "next_obs": {"dtype": "int32", "shape": [3]}`
	stackFrames = `"frames": {"fields": ["obs", "next_obs"], "stack": 3}`
)

func frameTable(t *testing.T, capacity int) *graphtest.Rig {
	r := graphtest.New(t)
	r.Make("table/t", definition(capacity, stackFields, stackFrames))
	return r
}

func TestAStackNeverBorrowsTheLastEpisodesFrames(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(100, stackFields+`, "truncated": {"dtype": "bool"}`,
		stackFrames+`, "episodes": {"terminated": ""}`))
	rows := `{"_stream": [0, 0], "obs": [[7, 7, 7], [0, 0, 3]], "next_obs": [[7, 7, 8], [0, 3, 4]], "truncated": [true, false]}`
	r.Do("table/t/append", rows)
	r.Expect("table/t/scan", "", rows)
	r.Refuse("table/t/update", `{"_id": 0, "obs": [1, 2, 3]}`, fault.Invalid, "share its frames")
}

func TestInterleavedStreamsShareFramesAndKeepTheTableFull(t *testing.T) {
	r := frameTable(t, 2000)
	for turn := range 300 {
		var rows string
		for stream := range 16 {
			f := stream*1000 + turn
			rows += fmt.Sprintf(`{"_stream": %d, "obs": [%d, %d, %d], "next_obs": [%[3]d, %[4]d, %d]}`+"\n", stream, f, f+1, f+2, f+3)
		}
		r.Do("table/t/append", rows)
	}
	r.Match(r.Info("table/t"), `{"size": 2000}`)
	r.Expect("table/t/scan?n=1", "", `{"_id": [2800], "obs": [[175, 176, 177]], "next_obs": [[176, 177, 178]]}`)
}

// A frame that never changes must not tie the newest rows to the oldest frame.
func TestAStillFrameDoesNotEmptyTheTable(t *testing.T) {
	r := frameTable(t, 400)
	for f := range 1500 {
		r.Do("table/t/append", fmt.Sprintf(`{"obs": [-1, -1, %d], "next_obs": [-1, %[1]d, %d]}`, f, f+1))
		if size := r.Info("table/t").Numbers("size")[0]; f > 400 && size < 300 {
			t.Fatalf("%v rows are left after %d", size, f)
		}
	}
}

func TestManyShortStreamsMayFillALongStride(t *testing.T) {
	r := table(t, 8, `"episodes": {"terminated": "", "truncated": ""}`, `"sequence": {"length": 2, "stride": 7, "ends": "cross"}`)
	r.Do("table/t/append", `{"x": [0, 0, 0, 0, 0, 0, 0, 0], "_stream": [0, 1, 2, 3, 0, 1, 2, 3]}`)
	r.Expect("table/t/sample?n=4&replace=false", "", `{"_probability": [0.25, 0.25, 0.25, 0.25]}`)
	r.Refuse("table/t/sample?n=5&replace=false", "", fault.Invalid, "more than 4")
}

func TestEpisodesTake33BytesARow(t *testing.T) {
	r := graphtest.On(t, host.New(0), graph.Limits{})
	r.Make("table/t", definition(1024, stepFields, `"episodes": {}`))
	r.Make("table/plain", definition(1024, stepFields))
	if got := r.Info("table/t").Numbers("bytes")[0] - r.Info("table/plain").Numbers("bytes")[0]; got != 33*1024 {
		t.Errorf("episodes take %v bytes for each row", got/1024)
	}
}
