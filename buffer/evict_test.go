package buffer_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/replayring/replayring/buffer/internal/rows"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/random"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

var poolEvictions = []string{"random", "reservoir", "lowest"}

func poolOf(capacity int, evict string, options ...string) string {
	return definition(capacity, `"x": {"dtype": "int64"}`, append(options, fmt.Sprintf(`"evict": %q`, evict))...)
}

// numbered returns an append of the rows whose x are the numbers from one up to another, with priorities that often tie.
func numbered(from, to int, ranked bool) string {
	var xs, priorities []int
	for x := from; x < to; x++ {
		xs, priorities = append(xs, x), append(priorities, x*x%23+x/100)
	}
	if ranked {
		return `{"x": ` + list(xs) + `, "_priority": ` + list(priorities) + `}`
	}
	return `{"x": ` + list(xs) + `}`
}

func TestLowestFollowsUpdatesAndEvictsTheOldestAmongEquals(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", poolOf(3, "lowest"))
	r.Expect("table/t/append", `{"x": [0, 1, 2, 3, 4], "_priority": [5, 1, 7, 0, 6]}`, `{"_id": [0, 1, 2, 3, 4]}`)
	r.Expect("table/t/scan", "", `{"_id": [0, 2, 4], "x": [0, 2, 4], "_priority": [5, 7, 6]}`)
	r.Expect("table/t/get", `{"_id": [3, 4, 1, -1, 9]}`, `{"_found": [false, true, false, false, false]}`)

	r.Do("table/t/sample?n=1", `{"_id": [2], "_priority": [5]}`)
	r.Do("table/t/append", `{"x": [5], "_priority": [5]}`)
	r.Expect("table/t/scan", "", `{"_id": [2, 4, 5]}`)
	r.Do("table/t/append", `{"x": [6]}`)
	r.Expect("table/t/scan", "", `{"_id": [4, 5, 6], "_priority": [6, 5, 7]}`)

	r.Do("table/t/remove", `{"_id": [6]}`)
	r.Do("table/t/append", `{"x": [7], "_priority": [0]}`)
	r.Expect("table/t/scan", "", `{"_id": [4, 5, 7]}`)
	if info := r.Info("table/t"); info["mass"] != nil || info["holes"] != nil {
		t.Errorf("a uniform pool has the mass %s and the holes %s", info["mass"], info["holes"])
	}
}

// Each round clears the table and appends some rows. The odds of each place in the round are compared with those
// of both random evictions, and must fit only their own. The tolerance is 5 standard deviations.
func TestEachRowIsHeldWithTheOddsOfItsEviction(t *testing.T) {
	const capacity, appended, rounds = 3, 9, 4000
	odds := map[string]func(place int) float64{
		"reservoir": func(int) float64 { return float64(capacity) / appended },
		"random":    func(place int) float64 { return math.Pow(1-1.0/capacity, float64(appended-max(place+1, capacity))) },
	}
	for _, evict := range []string{"random", "reservoir", "oldest"} {
		r, held := graphtest.On(t, host.New(0), graph.Limits{}), make([]float64, appended)
		r.Make("table/t", poolOf(capacity, evict))
		steps := []func(){
			r.Call("table/t/clear", nil),
			r.Call("table/t/append", nil, graphtest.Vector("x", tensor.Int64, make([]int64, appended))),
			r.Call("table/t/scan?fields=_id", func(out []tensor.Tensor) {
				for _, id := range elem.View[int64](out[0].Data) {
					held[id%appended]++
				}
			}),
		}
		for _, step := range slices.Repeat(steps, rounds) {
			step()
		}
		for name, of := range odds {
			fits := true
			for place, count := range held {
				p := of(place)
				fits = fits && math.Abs(count-rounds*p) <= 5*math.Sqrt(rounds*p*(1-p))
			}
			if fits != (name == evict) {
				t.Errorf("%s held the places %v times in %d rounds. That this fits %s is %v", evict, held, rounds, name, fits)
			}
		}
	}
}

func TestAPoolTakesABatchAsItWouldEachRowAlone(t *testing.T) {
	for _, evict := range poolEvictions {
		whole, single := graphtest.New(t), graphtest.New(t)
		for _, r := range []*graphtest.Rig{whole, single} {
			r.Make("table/t", poolOf(20, evict, byPriority, `"min_size": 15`, limit(2, 1e6)))
		}
		for from := 0; from < 280; from += 70 {
			whole.Do("table/t/append", numbered(from, from+70, from != 140))
			for x := from; x < from+70; x++ {
				single.Do("table/t/append", numbered(x, x+1, from != 140))
			}
			gone := `{"_id": ` + list(whole.Do("table/t/scan?fields=_id", "").Numbers("_id")[3:11]) + `}`
			for _, step := range [][2]string{{"scan"}, {"sample?n=30&seed=1"}, {"remove", gone}} {
				if a, b := whole.Do("table/t/"+step[0], step[1]), single.Do("table/t/"+step[0], step[1]); !reflect.DeepEqual(a, b) {
					t.Fatalf("%s: %s gave %s after batches, and %s after single rows", evict, step[0], a, b)
				}
			}
			single.Match(single.Info("table/t"), fmt.Sprintf(`{"balance": %s}`, whole.Info("table/t")["balance"]))
		}
	}
}

func TestAPoolEvictsAsTheOriginalWouldAfterARestartARestoreOrACopy(t *testing.T) {
	defer func(fixed func() random.Key) { rows.NewKey = fixed }(rows.NewKey)
	keys := uint64(0)
	rows.NewKey = func() random.Key { keys++; return random.New(keys) } // so that a lost key shows
	for _, evict := range poolEvictions {
		r := graphtest.New(t)
		journal := r.Restore()
		r.Make("table/t", poolOf(20, evict, byPriority))
		r.Do("table/t/append", numbered(0, 30, true))
		r.Do("table/t/clear", "")
		r.Do("table/t/append", numbered(30, 90, true))
		r.Do("table/t/remove", `{"_id": `+list(r.Do("table/t/scan?fields=_id", "").Numbers("_id")[5:9])+`}`)
		restarted, restored, copied := graphtest.New(t), graphtest.New(t), graphtest.New(t)
		restarted.Restore(journal.Sets...)
		r.Check(restored.RestoreCheckpoint(r.TakeCheckpoint(nil), graph.RestoreOptions{}))
		copied.Restore(journal.Sets...)
		r.Check(copied.Copy(t.Context(), graph.CopyRequest{From: "t", To: "c", Patch: []byte(`{}`)}))
		for _, step := range [][2]string{{"sample?n=30&seed=1"}, {"append", numbered(90, 150, true)}, {"sample?n=30&seed=1"}} {
			was := r.Do("table/t/"+step[0], step[1])
			for after, is := range map[string]graphtest.Reply{
				"restart": restarted.Do("table/t/"+step[0], step[1]), "restore": restored.Do("table/t/"+step[0], step[1]), "copy": copied.Do("table/c/"+step[0], step[1]),
			} {
				if !reflect.DeepEqual(was, is) {
					t.Fatalf("%s: %s gave %s, and after a %s %s", evict, step[0], was, after, is)
				}
			}
		}
	}
}

// The property test's tables lie within one block of each bitmap. These span several, and their lists are swept many times.
func TestALargerPoolFindsEveryRowWhileItsListIsSwept(t *testing.T) {
	const capacity = 1500
	for _, evict := range poolEvictions {
		r, random, next := graphtest.New(t), rand.New(rand.NewPCG(1, 1)), 0
		journal := r.Restore()
		r.Make("table/t", poolOf(capacity, evict))
		for range 60 {
			n := 1 + random.IntN(300)
			body := numbered(next, next+n, evict == "lowest")
			journal.Refusal = fault.OutOfSpace
			r.Refuse("table/t/append", body, fault.OutOfSpace)
			journal.Refusal, next = nil, next+n
			r.Do("table/t/append", body)
			r.Check(r.Engine.Check())

			held := r.Do("table/t/scan?n=9999&fields=_id", "").Numbers("_id")
			var ids, xs []int
			for range 300 {
				id := random.IntN(next + 1)
				if ids, xs = append(ids, id), append(xs, 0); slices.Contains(held, float64(id)) {
					xs[len(xs)-1] = id
				}
			}
			r.Expect("table/t/get", `{"_id": `+list(ids)+`}`, `{"x": `+list(xs)+`}`)
			before, _ := slices.BinarySearch(held, float64(ids[0]))
			r.Expect(fmt.Sprint("table/t/scan?n=5&from=", ids[0]), "", `{"x": `+list(held[before:min(before+5, len(held))])+`}`)
			r.Do("table/t/remove", `{"_id": `+list(ids[:random.IntN(300)])+`}`)
		}
	}
}

func TestRowsThatAPoolDoesNotKeepAreNotLogged(t *testing.T) {
	r := graphtest.New(t)
	journal := r.Restore()
	r.Make("table/t", poolOf(2, "lowest"))
	r.Do("table/t/append", `{"x": [10, 11, 12, 13], "_priority": [3, 1, 2, 0]}`)
	var logged []int64
	for _, w := range journal.Sets[1].Changes[0].Writes {
		for _, c := range w.Columns {
			if c.Name == "x" {
				logged = append(logged, elem.View[int64](c.Data)...)
			}
		}
	}
	if !slices.Equal(logged, []int64{10, 12}) {
		t.Errorf("the log has the rows %v", logged)
	}
}

func TestAPoolRefusesWhatCannotWork(t *testing.T) {
	r := graphtest.New(t)
	for _, evict := range poolEvictions {
		for word, option := range map[string]string{
			"episodes": `"episodes": {}`, "sequence": `"sequence": {"length": 2}`,
			"frames": `"frames": {"fields": ["x"], "stack": 1}`, "fifo": `"sampler": {"kind": "fifo"}`,
		} {
			r.Refused(r.TryMake("table/t", poolOf(8, evict, option)), fault.Invalid, "evict", evict, word)
		}
		r.Refused(r.TryMake("table/t", poolOf(1<<30+1, evict)), fault.Invalid, "at most 1073741824")
		r.Make("table/"+evict, poolOf(8, evict))
		r.Refuse("table/"+evict+"/sample?n=1&newest=2", "", fault.Invalid, "newest", evict)
		r.Refused(r.TryMake("graph/g", `{"nodes": [{"id": "b", "op": "sample", "table": "`+evict+`", "n": 1, "newest": 2}], "outputs": {"x": "b.x"}}`),
			fault.Invalid, "newest")
		r.Refused(r.TryMake("table/"+evict, poolOf(8, "oldest")), fault.Conflict, "evict")
	}
	r.Refused(r.TryMake("table/t", poolOf(8, "newest")), fault.Invalid, "oldest, random, reservoir or lowest")
	r.Refuse("table/random/append", `{"x": [1], "_priority": [1]}`, fault.Invalid, "_priority", "lowest")
}

func TestAPoolRefusesStoredIDsThatMakeNoSense(t *testing.T) {
	for words, holder := range map[string]int64{"in two slots": 1, "the next id is 3": 4} {
		r := graphtest.On(t, host.New(0), graph.Limits{})
		journal := r.Restore()
		r.Make("table/t", poolOf(8, "lowest"))
		r.Do("table/t/append", numbered(0, 3, true))
		change := &journal.Sets[1].Changes[0]
		change.Writes = append(change.Writes, effect.Write{Slots: []int32{5}, Columns: []effect.Column{{Name: "_holder", Data: elem.Bytes([]int64{holder})}}})

		damaged := graphtest.On(t, host.New(0), graph.Limits{})
		for _, set := range journal.Sets {
			r.Check(damaged.Replay(set))
		}
		r.Refused(damaged.Resume(&graphtest.Journal{}), fault.Malformed, words)
		r.Check(damaged.Remove(graph.Table, "t"))
	}
}
