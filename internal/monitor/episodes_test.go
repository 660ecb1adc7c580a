package monitor

import (
	"fmt"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/inspect"
	"github.com/replayring/replayring/internal/schema"
)

func episodic(capacity int, more string) string {
	return fmt.Sprintf(`{"capacity": %d, "episodes": {}%s,
		"fields": {"reward": {"dtype": "float32"}, "terminated": {"dtype": "bool"}, "truncated": {"dtype": "bool"}}}`, capacity, more)
}

// play appends rows that are written like "a1 b2 a3. b4|": a stream, a reward, and . if terminated or | if truncated.
func (r rig) play(script string) {
	var rows []string
	for _, word := range strings.Fields(script) {
		rows = append(rows, fmt.Sprintf(`{"_stream": %d, "reward": %s, "terminated": %t, "truncated": %t}`,
			word[0], strings.TrimRight(word[1:], ".|"), strings.HasSuffix(word, "."), strings.HasSuffix(word, "|")))
	}
	r.Do("table/t/append", "["+strings.Join(rows, ",")+"]")
}

// spell writes each episode as "last id:length=return".
func spell(episodes []Episode) string {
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

func TestAnEpisodeThatHasLostARowIsLeftOut(t *testing.T) {
	for removed, want := range map[int]string{0: "5:2=30 6:1=7", 2: "5:2=30 6:1=7", 3: "5:2=30", 1: "3:3=6 6:1=7"} {
		r := newRig(t, episodic(64, ""))
		r.play("a1 b10 a2 a3. c0 b20. a7.")
		r.Do("table/t/remove", fmt.Sprintf(`{"_id": %d}`, removed))
		if got := spell(r.look().Episodes); got != want {
			t.Errorf("without row %d: got %q, want %q", removed, got, want)
		}
	}
}

func TestReturnsAreSummedByStreamWheneverOneLooks(t *testing.T) {
	for _, more := range []string{"", `, "sequence": {"length": 2, "ends": "cross"}`} {
		r := newRig(t, episodic(64, more))
		rapid.Check(t, func(t *rapid.T) {
			r.Check(r.Remove(graph.Table, "t"))
			r.Make("table/t", episodic(64, more))
			var want []Episode
			var sums [3]float64
			var lengths [3]int64
			for id := range int64(rapid.IntRange(0, 12).Draw(t, "rows")) {
				stream, reward := rapid.IntRange(0, 2).Draw(t, "stream"), rapid.IntRange(-9, 9).Draw(t, "reward")
				end := rapid.SampledFrom([]string{"", "", ".", "|"}).Draw(t, "end")
				r.play(fmt.Sprintf("%c%d%s", 'a'+stream, reward, end))
				sums[stream], lengths[stream] = sums[stream]+float64(reward), lengths[stream]+1
				if end != "" {
					want = append(want, Episode{id, lengths[stream], new(sums[stream])})
					sums[stream], lengths[stream] = 0, 0
				}
				if rapid.Bool().Draw(t, "look") {
					r.look()
				}
			}
			if got := spell(r.look().Episodes); got != spell(want) {
				t.Fatalf("got the episodes %s, want %s", got, spell(want))
			}
		})
	}
}

func TestAnEpisodeThatWasNotReadWholeIsLeftOut(t *testing.T) {
	r := newRig(t, episodic(4, ""))
	r.play("a1 a1 a1 a1. a2 a2.")
	expect(t, "with the start overwritten", spell(r.look().Episodes), "5:2=4")
	r.play("a1")
	r.look()
	r.play("a1 a1 a1 a1 a1. a3.")
	expect(t, "with the middle overwritten", spell(r.look().Episodes), "5:2=4 12:1=3")
	r.play("a1")
	r.look()
	r.Do("table/t/clear", "")
	r.play("a1. a5.")
	expect(t, "with a gap", spell(r.look().Episodes), "5:2=4 12:1=3 15:1=5")
}

func TestAnEpisodeMayOutgrowItsTable(t *testing.T) {
	r := newRig(t, episodic(4, ""))
	for range 5 {
		r.play("a1 a1 a1")
		r.look()
	}
	r.play("a1|")
	expect(t, "episodes", spell(r.look().Episodes), "15:16=16")
}

func TestOddRewards(t *testing.T) {
	for _, c := range []struct{ name, field, values, want string }{
		{"not finite", `"reward": {"dtype": "float16"}`, `"reward": [1, "NaN"]`, "1:2"},
		{"one for each agent", `"reward": {"dtype": "int8", "shape": [2]}`, `"reward": [[100, 100], [100, -1]]`, "1:2=299"},
		{"absent", `"x": {"dtype": "int8"}`, `"x": [1, 1]`, "1:2"},
	} {
		r := newRig(t, `{"capacity": 4, "episodes": {"truncated": ""}, "fields": {"terminated": {"dtype": "bool"}, `+c.field+`}}`)
		r.Do("table/t/append", `{"_stream": [0, 0], "terminated": [false, true], `+c.values+`}`)
		expect(t, c.name, spell(r.look().Episodes), c.want)
	}
}

func TestALookAtTenMillionRowsReadsFewAtATime(t *testing.T) {
	const end = 10_000_000
	var f follower
	definition, holds := &schema.Table{Episodes: &schema.Episodes{Reward: new("")}}, 0
	episodes, err := f.catchUp(end, definition, func(from int64, n int) ([]inspect.Step, error) {
		if holds++; n > stepsAtOnce {
			t.Fatalf("one hold of the lock reads %d rows", n)
		}
		return []inspect.Step{{ID: from + int64(n) - 1, Unlinked: true, Ends: true}}, nil
	})
	expect(t, "error", err, nil)
	expect(t, "holds of the lock", holds, holdsPerLook)
	expect(t, "the first episode", episodes[0].LastID, end-(holdsPerLook-1)*stepsAtOnce-1)
}
