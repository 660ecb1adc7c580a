package buffer_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

const rewardAndFlags = `"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}`

// arena has a table t with episodes.
type arena struct {
	*graphtest.Rig
	t *testing.T
}

func newArena(t *testing.T, capacity int, options ...string) arena {
	a := arena{graphtest.New(t), t}
	a.Make("table/t", definition(capacity, rewardAndFlags, append(options, `"episodes": {}`)...))
	return a
}

// play appends rows that are written like "a1 b2 a3. b4|": a stream, a reward, and . if terminated or | if truncated.
func (a arena) play(script string) {
	var rows []string
	for _, word := range strings.Fields(script) {
		rows = append(rows, fmt.Sprintf(`{"_stream": %d, "reward": %s, "terminated": %t, "truncated": %t}`,
			word[0], strings.TrimRight(word[1:], ".|"), strings.HasSuffix(word, "."), strings.HasSuffix(word, "|")))
	}
	a.Do("table/t/append", "["+strings.Join(rows, ",")+"]")
}

// step appends a row with a reward of 1 to each of n streams, from one on.
func (a arena) step(from, n int, ends bool) {
	streams := make([]int, n)
	for i := range streams {
		streams[i] = from + i
	}
	a.Call("table/t/append", nil, graphtest.Vector("_stream", tensor.Int64, streams), graphtest.Vector("reward", tensor.Float32, slices.Repeat([]float32{1}, n)),
		graphtest.Vector("terminated", tensor.Bool, slices.Repeat([]bool{ends}, n)), graphtest.Vector("truncated", tensor.Bool, make([]bool, n)))()
}

func (a arena) episodes() (episodes *inspect.Episodes) {
	a.Check(a.Inspect("t", func(t inspect.Table) error {
		episodes = t.Episodes()
		return nil
	}))
	return episodes
}

// spellEpisodes writes each episode as "last id:length=return".
func spellEpisodes(episodes []inspect.Episode) string {
	var words []string
	for _, e := range episodes {
		word := fmt.Sprintf("%d:%d", e.LastID, e.Length)
		if e.Return != nil {
			word += fmt.Sprint("=", *e.Return)
		}
		words = append(words, word)
	}
	return strings.Join(words, " ")
}

func (a arena) expect(whole string, missed int64) {
	a.t.Helper()
	if got := a.episodes(); spellEpisodes(got.Latest) != whole || got.Missed != missed {
		a.t.Errorf("got the episodes %q and %d missed, want %q and %d", spellEpisodes(got.Latest), got.Missed, whole, missed)
	}
}

// The table is much shorter than the episodes, and nobody looks until the end.
func TestReturnsAreSummedByStream(t *testing.T) {
	for _, options := range [][]string{nil, {`"sequence": {"length": 2, "ends": "cross"}`}} {
		a := newArena(t, 4, options...)
		rapid.Check(t, func(t *rapid.T) {
			a.Check(a.Remove(graph.Table, "t"))
			a.Make("table/t", definition(4, rewardAndFlags, append(options, `"episodes": {}`)...))
			var want []inspect.Episode
			var open [3]struct{ sum, length int64 }
			id := int64(0)
			for range rapid.IntRange(0, 4).Draw(t, "batches") {
				script := ""
				for range rapid.IntRange(1, 5).Draw(t, "runs") {
					stream := rapid.IntRange(0, 2).Draw(t, "stream")
					for _, reward := range rapid.SliceOfN(rapid.Int64Range(-9, 9), 1, 14).Draw(t, "rewards") {
						end, e := map[int64]string{7: ".", -7: "|"}[reward], &open[stream]
						script += fmt.Sprintf("%c%d%s ", 'a'+stream, reward, end)
						if e.sum, e.length = e.sum+reward, e.length+1; end != "" {
							want = append(want, inspect.Episode{LastID: id, Length: e.length, Return: new(float64(e.sum))})
							e.sum, e.length = 0, 0
						}
						id++
					}
				}
				a.play(script)
			}
			if got := a.episodes(); spellEpisodes(got.Latest) != spellEpisodes(want) || got.Missed != 0 {
				t.Fatalf("got the episodes %s and %d missed, want %s", spellEpisodes(got.Latest), got.Missed, spellEpisodes(want))
			}
		})
	}
}

func TestAQueuesEpisodesAreFollowed(t *testing.T) {
	a := newArena(t, 2, `"sampler": {"kind": "fifo"}`)
	a.play("a1 a2")
	a.Do("table/t/sample?n=2", "")
	a.play("a3.")
	a.expect("2:3=6", 0)
}

func TestOnlyTheLatestEpisodesAreKept(t *testing.T) {
	a := newArena(t, 8)
	a.step(0, 3000, false)
	a.step(0, 3000, true)
	got := a.episodes()
	if got.Whole != 3000 || len(got.Latest) != 500 || got.Latest[0].LastID != 5500 || spellEpisodes(got.Latest[499:]) != "5999:2=2" {
		t.Errorf("got %d whole episodes, and the latest are %s", got.Whole, spellEpisodes(got.Latest))
	}
}

func TestARemovalCostsOnlyTheEpisodeThatLosesARow(t *testing.T) {
	for removed, want := range map[int]string{0: "1:2=3 5:2=7 6:2=30", 1: "1:2=3 5:2=7 6:2=30", 2: "1:2=3 5:2=7", 3: "1:2=3 6:2=30"} {
		a := newArena(t, 64)
		a.play("a1 a2. b10 a3 c0")
		a.Do("table/t/remove", fmt.Sprintf(`{"_id": %d}`, removed))
		a.play("a4. b20.")
		a.expect(want, int64(removed/2))
	}
}

func TestAClearCostsTheEpisodesInProgress(t *testing.T) {
	a := newArena(t, 64)
	a.play("a1 b2.")
	a.Do("table/t/clear", "")
	a.play("a3. b4. c5. a6.")
	a.expect("1:1=2 3:1=4 4:1=5 5:1=6", 1)
}

// Stream a is in an episode, and the gap may hold the first rows of b's next one, or of c's first.
func TestAGapCostsEachOfItsStreamsOneEpisode(t *testing.T) {
	for want, gap := range map[string]func(graph.Feeding){
		"1:1=2 5:1=6 6:1=7 7:1=8": func(f graph.Feeding) { f.Cut([]int64{'a', 'b', 'c'}) },
		"1:1=2 6:1=7 7:1=8":       graph.Feeding.CutAll,
	} {
		a := newArena(t, 64)
		a.play("a1 b2.")
		a.Check(a.Feed("t", gap))
		a.play("a3. b4. c5. d6. a7. c8.")
		a.expect(want, int64(7-len(strings.Fields(want))))
	}
}

func TestAnAppendThatStartsAfreshCostsTheEpisodeThatItCuts(t *testing.T) {
	a := newArena(t, 64)
	a.play("a1 b2. c3")
	a.Do("table/t/append?since=2", `{"_stream": [97, 98, 99], "reward": [4, 5, 6], "terminated": [true, true, true], "truncated": [false, false, false]}`)
	a.expect("1:1=2 4:1=5 5:2=9", 1)
}

// restartedAfter plays some steps into a table of two rows, and returns that table after a restart.
func restartedAfter(t *testing.T, steps string) arena {
	before := arena{graphtest.New(t), t}
	journal := before.Restore()
	before.Make("table/t", definition(2, rewardAndFlags, `"episodes": {}`))
	before.play(steps)
	after := arena{graphtest.New(t), t}
	after.Restore(journal.Sets...)
	return after
}

// The rows of stream a are overwritten before the restart, so nothing shows that it is in an episode.
func TestARestartCostsEachStreamOneEpisode(t *testing.T) {
	after := restartedAfter(t, "a1 b1 b1")
	after.play("a1. b1. a2. b3.")
	after.expect("5:1=2 6:1=3", 2)
}

func TestAfterARestartAStepOf0ShowsThatAnEpisodeIsWhole(t *testing.T) {
	after := restartedAfter(t, "a1")
	after.Expect("table/t/append", `{"_stream": [1, 2], "_step": [0, 4], "reward": [5, 6], "terminated": [1, 1], "truncated": [0, 0]}`, `{"_id": [1, 2]}`)
	after.expect("1:1=5", 1)
}

func TestAnUndoneTransactionLeavesEpisodesAlone(t *testing.T) {
	a := newArena(t, 64)
	a.play("a1")
	a.Make("graph/g", `{"inputs": {"s": {"dtype": "int64", "shape": [1]}, "id": {"dtype": "int64", "shape": [1]},
			"r": {"dtype": "float32", "shape": [1]}, "end": {"dtype": "bool", "shape": [1]}},
		"nodes": [{"id": "a", "op": "append", "table": "t", "in": {"_stream": "s", "reward": "r", "terminated": "end", "truncated": "end"}},
			{"id": "b", "op": "remove", "table": "t", "in": {"_id": "id"}}, {"id": "c", "op": "check", "in": [false], "message": "undone"}]}`)
	a.Refuse("graph/g/run", `{"s": [97], "id": [0], "r": [50], "end": [true]}`, fault.Aborted)
	a.play("a2.")
	a.expect("1:2=3", 0)
}

func TestAStreamFirstSeenInAnUndoneTransactionMissesARemovedRow(t *testing.T) {
	a := newArena(t, 64)
	a.Make("graph/g", `{"nodes": [{"id": "a", "op": "append", "table": "t",
		"in": {"_stream": [0, 0, 97], "reward": [1, 1, 1], "terminated": [false, false, false], "truncated": [false, false, false]}},
		{"id": "c", "op": "check", "in": [false]}]}`)
	a.Refuse("graph/g/run", "", fault.Aborted)
	a.play("a1 a2")
	a.Do("table/t/remove", `{"_id": 0}`)
	a.play("a3.")
	a.expect("", 1)
}

// Dropping the streams whose episodes have ended moves the others, which must keep their rows and their returns.
func TestStreamsOutlastThoseThatComeAndGo(t *testing.T) {
	const batch, batches = 1000, 5
	a := newArena(t, 2*batch, `"sequence": {"length": 2}`)
	for i := range batches {
		a.step(1000+i*batch, batch, true)
		a.play("a1")
		a.Check(a.Engine.Check())
	}
	a.play("a1.")
	a.Match(a.Info("table/t"), `{"ready": 2}`)
	if got := spellEpisodes(a.episodes().Latest[499:]); got != "5005:6=6" {
		t.Errorf("the last episode is %s", got)
	}
}

func TestAStreamWhoseStepsCountOnIsRememberedBetweenEpisodes(t *testing.T) {
	a := newArena(t, 8)
	for step := range 3 {
		a.Do("table/t/append", fmt.Sprintf(`{"_stream": 1, "_step": %d, "reward": 1, "terminated": true, "truncated": false}`, step))
		a.step(1000*(step+1), 1000, true)
	}
	if got := a.episodes(); got.Whole != 3003 || got.Missed != 0 {
		t.Errorf("got %d whole and %d missed episodes, want 3003 and 0", got.Whole, got.Missed)
	}
}

func TestStreamsThatAreTooManyToFollowAreMissed(t *testing.T) {
	const batch, batches = 4000, 5
	a := newArena(t, 8)
	for i := range batches {
		a.step(i*batch, batch, false)
		a.play("z1") // whose id is among the first batch's too
	}
	a.play("z1.")
	a.expect(fmt.Sprintf("%d:7=7", batches*(batch+1)), 0)
	for from := (batches - 1) * batch; from >= 0; from -= 500 {
		a.step(from, 500, true)
		if i := slices.IndexFunc(a.episodes().Latest, func(e inspect.Episode) bool { return e.Length == 1 }); i >= 0 && from > 'z' {
			t.Fatalf("the second half of an episode of the streams from %d on counts as a whole one", from)
		}
	}
	if got := a.episodes(); got.Missed == 0 || got.Whole+got.Missed != (batches-1)*batch+501 {
		t.Errorf("got %d whole and %d missed episodes", got.Whole, got.Missed)
	}
}

func TestAStreamForEachEpisodeIsFollowed(t *testing.T) {
	const batch = 20_000
	a := newArena(t, batch)
	for i := range 3 {
		a.step(i*batch, batch, false)
		a.step(i*batch, batch, true)
	}
	a.Check(a.Feed("t", graph.Feeding.CutAll))
	if got := a.episodes(); got.Whole != 3*batch || got.Missed != 0 {
		t.Errorf("got %d whole and %d missed episodes", got.Whole, got.Missed)
	}
	a.step(3*batch, 4*batch, true)
	if got := a.episodes(); got.Whole == 3*batch || got.Missed == 0 {
		t.Errorf("after a gap, got %d whole and %d missed episodes, want more of both", got.Whole, got.Missed)
	}
}

func TestRewardsOfAnyKindAreSummed(t *testing.T) {
	cases := []struct{ field, values, want string }{
		{`"reward": {"dtype": "float16"}`, `"reward": [1, "NaN"]`, "1:2"},
		{`"reward": {"dtype": "int8", "shape": [2]}`, `"reward": [[100, 100], [100, -1]]`, "1:2=299"},
		{`"reward": {"dtype": "float32", "shape": [2]}`, `"reward": [[1, 2], [3, 4]]`, "1:2=10"},
		{`"reward": {"dtype": "bool"}`, `"reward": [true, true]`, "1:2=2"},
		{`"x": {"dtype": "int8"}`, `"x": [1, 1]`, "1:2"},
	}
	for dtype := tensor.Uint8; dtype <= tensor.Float64; dtype++ {
		cases = append(cases, struct{ field, values, want string }{fmt.Sprintf(`"reward": {"dtype": %q}`, dtype), `"reward": [100, 28]`, "1:2=128"})
	}
	for _, c := range cases {
		a := arena{graphtest.New(t), t}
		a.Make("table/t", definition(4, `"terminated": {"dtype": "bool"}, `+c.field, `"episodes": {"truncated": ""}`))
		a.Do("table/t/append", `{"_stream": [0, 0], "terminated": [false, true], `+c.values+`}`)
		a.expect(c.want, 0)
	}
}

func TestALongBatchOfIntegerRewardsIsSummed(t *testing.T) {
	const n = 2500
	a, rewards, ends := arena{graphtest.New(t), t}, make([]int32, n), make([]bool, n)
	for i := range rewards {
		rewards[i] = int32(i)
	}
	ends[n-1] = true
	a.Make("table/t", definition(4, `"terminated": {"dtype": "bool"}, "reward": {"dtype": "int32"}`, `"episodes": {"truncated": ""}`))
	a.Call("table/t/append", nil, graphtest.Vector("_stream", tensor.Int64, make([]int64, n)),
		graphtest.Vector("reward", tensor.Int32, rewards), graphtest.Vector("terminated", tensor.Bool, ends))()
	a.expect(fmt.Sprintf("%d:%d=%v", n-1, n, float64(n*(n-1)/2)), 0)
}

func TestAnEpisodeWithAMissingStepIsMissed(t *testing.T) {
	for _, c := range []struct {
		places, whole string
		missed        int64
	}{
		{`"_step": [0, 1, 0, 1]`, "1:2=2 3:2=2", 0},
		{`"_step": [0, 1, 2, 3]`, "1:2=2 3:2=2", 0},
		{`"_step": [7, 8, 9, 10]`, "3:2=2", 1},
		{`"_step": [0, 2, 0, 1]`, "3:2=2", 1},
		{`"_step": [0, 1, 1, 2]`, "1:2=2", 1},
		{`"_gap": [false, false, true, false]`, "1:2=2", 1},
		{`"_step": [3, 4, 0, 1], "_position": [3, 4, 0, 1]`, "3:2=2", 1},
	} {
		a := newArena(t, 8)
		a.Do("table/t/append", `{"_stream": [1, 1, 1, 1], "reward": [1, 1, 1, 1], "terminated": [0, 1, 0, 1], "truncated": [0, 0, 0, 0], `+c.places+`}`)
		a.expect(c.whole, c.missed)
	}
}
