package buffer_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

const crossing = `"sequence": {"length": 2, "ends": "cross"}`

func TestStepsHaveAnAxisOnlyForARange(t *testing.T) {
	r := episodeTable(t, 8)
	r.Do("table/t/append", episodesOf(3, 2))
	r.Expect("table/t/get?steps=obs:-1:3,next_obs:1,reward:1:2", `{"_id": [1, 4, 9]}`, `{
		"obs": [[0, 1, 2, 0], [3, 4, 0, 0], [0, 0, 0, 0]], "_mask.obs": [[true, true, true, false], [true, true, false, false], [false, false, false, false]],
		"next_obs": [3, 0, 0], "_mask.next_obs": [true, false, false], "reward": [[1], [0], [0]], "_mask.reward": [[true], [false], [false]],
		"terminated": [false, true, false]}`)
	r.Expect("table/t/get?steps=obs:5:7&pad=edge", `{"_id": [0, 9]}`, `{"obs": [[2, 2], [0, 0]], "_mask.obs": [[false, false], [false, false]]}`)
	r.Expect("table/t/get?steps=obs:-9:9&n_step=2", `{"_id": []}`, `{"obs": [], "_mask.obs": [], "_discount": []}`)
	r.Expect("table/t/sample?n=0&steps=obs:-9:9", "", `{"obs": [], "_mask.obs": []}`)
}

func TestStepsLeaveAFutureItsOwnShape(t *testing.T) {
	r := episodeTable(t, 8)
	r.Do("table/t/append", episodesOf(1)+step(0, 7, 1, ""))
	r.Expect("table/t/sample?n=1&newest=1&steps=obs:-1:1&future=obs", "", `{"obs": [[0, 7]], "_future.obs": [7]}`)
}

// Far offsets leap in a table without windows, and share their walks in one with them.
func TestFarStepsAgreeWithASlowModel(t *testing.T) {
	for _, options := range [][]string{nil, {`"sequence": {"length": 2}`}, {crossing}} {
		random := rand.New(rand.NewPCG(1, 0))
		tr := &trial{t: t, Rig: episodeTable(t, 1500, options...), model: model{capacity: 1500}, seen: map[string]int{}}
		if len(options) > 0 && options[0] == crossing {
			tr.ends = "cross"
		}
		var text strings.Builder
		for i := range 2200 {
			stream, end := random.IntN(3), pick(random, append(make([]string, 250), "terminated")...)
			tr.add(row{stream: stream, obs: []float64{float64(i)}, terminated: end != ""})
			text.WriteString(step(stream, i, 0, end))
		}
		tr.Do("table/t/append", text.String())
		tr.Do("table/t/remove", `{"_id": [1000, 1900]}`)
		tr.remove(1000)
		tr.remove(1900)
		for _, offset := range []int{64, 65, 100, 257, 1 << 61} {
			for _, from := range []int{offset - 2, -offset} {
				var ids []int
				var nearest, there []*row
				for range 100 {
					origin := pick(random, tr.rows...)
					rows, near := tr.around(origin, from, from+2)
					tr.countSteps(stepsQuery{}, origin, rows)
					ids, there, nearest = append(ids, origin.id), append(there, rows...), append(nearest, near...)
				}
				reply := tr.Do(fmt.Sprintf("table/t/get?pad=edge&fields=obs&steps=obs:%d:%d", from, from+2), `{"_id": `+list(ids)+`}`)
				tr.compareRows(reply, nearest, "obs")
				tr.compareRows(graphtest.Reply{"_mask": reply["_mask.obs"]}, there, "_mask")
				tr.Expect(fmt.Sprint("table/t/get?pad=edge&steps=obs:", from), `{"_id": [0, 1000]}`, `{"obs": [0, 0], "_mask.obs": [false, false]}`)
			}
		}
		if tr.seen["step ahead"] < 100 || tr.seen["step behind"] < 100 {
			t.Errorf("%v: too few far rows were there: %v", options, tr.seen)
		}
	}
}

// longEpisode returns a table that holds one episode, in which each row's obs is its id.
func longEpisode(t *testing.T, limits graph.Limits, length int, options ...string) *graphtest.Rig {
	r, obs := graphtest.On(t, devicetest.Device(t), limits), make([]int32, length)
	for i := range obs {
		obs[i] = int32(i)
	}
	r.Make("table/t", definition(length, `"obs": {"dtype": "int32"}`, append(options, `"episodes": {"terminated": "", "truncated": ""}`)...))
	r.Call("table/t/append", nil, graphtest.Vector("obs", tensor.Int32, obs), graphtest.Vector("_stream", tensor.Int64, make([]int64, length)))()
	return r
}

// A walk for each draw would follow 2.5×10^10 links, and pass the limit. These follow a few million.
func TestAFarOffsetCostsNoWalkForEachDraw(t *testing.T) {
	for _, options := range [][]string{nil, {crossing}} {
		r := longEpisode(t, graph.Limits{RunTime: 30 * time.Second}, 1_000_000, options...)
		for offset, want := range map[int]float64{-1 << 40: 0, 1 << 40: 999_999} {
			for _, obs := range r.Do(fmt.Sprint("table/t/sample?n=50000&pad=edge&steps=obs:", offset), "").Numbers("obs") {
				if obs != want {
					t.Fatalf("%v: the offset %d gave %v, want %v", options, offset, obs, want)
				}
			}
		}
	}
}

func TestAnEpisodeComesWholeUnlessNIsGiven(t *testing.T) {
	r := longEpisode(t, graph.Limits{}, 1200)
	r.Make("graph/g", `{"inputs": {"id": {"dtype": "int64"}}, "outputs": {"whole": "a._id", "part": "b._id", "first": "c._id"}, "nodes": [
		{"id": "a", "op": "scan", "table": "t", "episode": "id"}, {"id": "b", "op": "scan", "table": "t", "episode": 0, "n": 1000},
		{"id": "c", "op": "scan", "table": "t", "episode": 0}]}`)
	reply := r.Do("graph/g/run", `{"id": 600}`)
	reply["route"], reply["plain"] = r.Do("table/t/scan?episode=600", "")["_id"], r.Do("table/t/scan", "")["_id"]
	for name, want := range map[string]int{"whole": 1200, "part": 1000, "first": 1200, "route": 1200, "plain": 1000} {
		if got := len(reply.Numbers(name)); got != want {
			t.Errorf("%s has %d rows, want %d", name, got, want)
		}
	}
}

func TestAnIDThatARewindHasLostNamesNoEpisode(t *testing.T) {
	lost := graphtest.New(t)
	journal := lost.Restore()
	lost.Make("table/t", definition(8, stepFields, `"episodes": {}`))
	lost.Make("graph/g", `{"inputs": {"id": {"dtype": "int64"}}, "nodes": [{"id": "e", "op": "scan", "table": "t", "episode": "id"}], "outputs": {"obs": "e.obs"}}`)
	r := graphtest.New(t)
	r.Restore(journal.Sets...)
	lost.Do("table/t/append", episodesOf(2))
	r.Do("table/t/append", episodesOf(2))
	for timeline, want := range map[string]string{lost.Timeline("table/t"): `{"obs": []}`, r.Timeline("table/t"): `{"obs": [0, 1]}`} {
		r.Expect("table/t/scan?episode=1&epoch="+timeline, "", want)
		r.Expect("graph/g/run?epoch.t="+timeline, `{"id": 1}`, want)
	}
}

func TestAGraphKnowsTheShapesOfSteps(t *testing.T) {
	r := episodeTable(t, 8)
	r.Do("table/t/append", episodesOf(3))
	text := func(weights string) string {
		return `{"inputs": {"ids": {"dtype": "int64", "shape": [-1]}}, "outputs": {"sum": "m", "there": "g._mask.next_obs", "discount": "g._discount"}, "nodes": [
			{"id": "g", "op": "get", "table": "t", "in": {"_id": "ids"}, "steps": ["obs:-1:2", "next_obs:1", "reward:0:1000000000"], "pad": "edge", "n_step": 2, "gamma": 0.5},
			{"id": "m", "op": "mul", "in": ["g.obs", ` + weights + `]}]}`
	}
	r.Refused(r.TryMake("graph/g", text("[1, 2]")), fault.Invalid, "[-1 3]")
	r.Make("graph/g", text("[1, 10, 100]")) // nothing uses the reward, so it costs nothing
	r.Expect("graph/g/run", `{"ids": [0, 2]}`, `{"sum": [[0, 0, 100], [1, 20, 200]], "there": [true, false], "discount": [0.25, 0]}`)
}

func TestBadStepsAreRefusedWithTheReason(t *testing.T) {
	r := episodeTable(t, 8, `"sampler": {"kind": "fifo"}`)
	r.Do("table/t/append", episodesOf(3))
	r.Make("table/plain", definition(8, stepFields))
	r.Make("table/windows", definition(8, stepFields, `"episodes": {}`, crossing))
	for path, word := range map[string]string{
		"t/sample?n=1&steps=obs":                      "FIELD:A:B",
		"t/sample?n=1&steps=obs:1:":                   "FIELD:A:B",
		"t/sample?n=1&steps=obs:0:2:1":                "FIELD:A:B",
		"t/sample?n=1&steps=obs:0.5":                  "FIELD:A:B",
		"t/sample?n=1&steps=:0":                       "FIELD:A:B",
		"t/sample?n=1&steps=obs:0,":                   "FIELD:A:B",
		"t/sample?n=1&steps=obs:2:2":                  "A below B",
		"t/sample?n=1&steps=obs:9223372036854775807":  "offsets from",
		"t/sample?n=1&steps=obs:-9223372036854775808": "offsets from",
		"t/sample?n=1&steps=obs:0,reward:1,obs:0:2":   "twice",
		"t/sample?n=1&steps=_id:0":                    `no field "_id"`,
		"t/sample?n=1&steps=obs:0&pad=wrap":           "zeros or edge",
		"t/sample?n=1&pad=edge":                       "without steps",
		"t/get?gamma=0.5":                             "without n_step",
		"t/scan?episode=last":                         "the id of a row",
		"t/scan?steps=obs:0":                          "unknown parameter",
		"plain/sample?n=1&steps=obs:0":                `"episodes"`,
		"plain/get?n_step=2":                          `"episodes"`,
		"plain/scan?episode=0":                        `"episodes"`,
		"windows/get?n_step=2":                        "sequence table",
	} {
		r.Refuse("table/"+path, "", fault.Invalid, word)
	}
	r.Refuse("table/t/sample?n=0&steps=obs:-2000000000:2000000000", "", fault.TooLarge, "4000000000 steps")
	r.Match(r.Info("table/t"), `{"size": 3, "sampled": 0}`)
}

func TestAHugeRangeIsRefusedBeforeItTakesMemory(t *testing.T) {
	r := longEpisode(t, graph.Limits{ReplyBytes: 1 << 20, WorkingBytes: 4 << 20}, 4)
	r.Refuse("table/t/sample?n=2000000000&steps=obs:0:2000000000", "", fault.TooLarge, "--max-body")
	r.Refuse("table/t/get?steps=obs:-1000000000:0&fields=", `{"_id": [0]}`, fault.TooLarge, "--max-body")
	r.Make("graph/g", `{"nodes": [{"id": "s", "op": "sample", "table": "t", "n": 64, "steps": "obs:0:2000000000"}], "outputs": {"m": "s._mask.obs"}}`)
	r.Refuse("graph/g/run", "", fault.TooLarge, "--max-working-memory")
	r.Match(r.Info("table/t"), `{"sampled": 0}`)
}
