package graph_test

import (
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// mixable returns a rig with the tables demos, which is uniform, has no episodes and is on the host, and online.
// A row's obs is its id, plus 100 in online. The last row of each is terminated.
func mixable(t *testing.T) *graphtest.Rig {
	const shared = `"obs": {"dtype": "int16"}, "next_obs": {"dtype": "int16"}, "reward": {"dtype": "float32"}, "terminated": {"dtype": "uint8"}`
	r := graphtest.New(t)
	r.Make("table/demos", `{"capacity": 8, "device": "cpu", "fields": {`+shared+`, "expert": {"dtype": "int8"}}}`)
	r.Make("table/online", `{"capacity": 8, "fields": {`+shared+`, "policy": {"dtype": "int8"}}, "episodes": {"truncated": ""},
		"sampler": {"kind": "prioritized", "alpha": 1}}`)
	r.Do("table/demos/append", `{"obs": [0, 1], "next_obs": [1, 2], "reward": [1, 1], "terminated": [0, 1], "expert": [7, 7]}`)
	r.Do("table/online/append", `{"obs": [100, 101, 102], "next_obs": [101, 102, 103], "reward": [1, 2, 4], "terminated": [0, 0, 1], "policy": [5, 5, 5],
		"_stream": [0, 0, 0]}`)
	return r
}

func TestAMixIsItsTablesSamplesEndToEnd(t *testing.T) {
	r := mixable(t)
	r.Do("table/online/update", `{"_id": [0, 1, 2], "_priority": [1, 2, 5]}`)
	got := r.Do("table/online,demos,online/mix?n=20&n.1=7&seed.0=1&seed.1=2&seed.2=3&beta=0.5&beta.2=1", "")
	parts := []graphtest.Reply{
		r.Do("table/online/sample?n=20&seed=1&beta=0.5", ""), r.Do("table/demos/sample?n=7&seed=2", ""), r.Do("table/online/sample?n=20&seed=3&beta=1", ""),
	}
	names := []string{"_id", "_probability", "_weight", "obs", "next_obs", "reward", "terminated"}
	for _, name := range names {
		if want := slices.Concat(parts[0].Numbers(name), parts[1].Numbers(name), parts[2].Numbers(name)); !slices.Equal(got.Numbers(name), want) {
			t.Errorf("%s is %v, want %v", name, got.Numbers(name), want)
		}
	}
	places := slices.Concat(slices.Repeat([]float64{0}, 20), slices.Repeat([]float64{1}, 7), slices.Repeat([]float64{2}, 20))
	if !slices.Equal(got.Numbers("_table"), places) || len(got) != len(names)+1 {
		t.Errorf("got %s, want the shared fields and the places %v", got, places)
	}
	r.Expect("table/demos,online/mix?n=0", "", `{"obs": [], "_table": []}`)
}

func TestOneSeedGivesAMixsTablesUnrelatedDraws(t *testing.T) {
	r := mixable(t)
	ids := r.Do("table/demos,demos/mix?n=64&seed=5", "").Numbers("_id")
	if again := r.Do("table/demos,demos/mix?n=64&seed=5", "").Numbers("_id"); !slices.Equal(ids, again) || slices.Equal(ids[:64], ids[64:]) {
		t.Errorf("drew %v and then %v", ids, again)
	}
}

func TestSingleStepsGetADiscountBesideTransitions(t *testing.T) {
	r := mixable(t)
	for query, want := range map[string]map[float64]float64{
		"demos,online/mix?n_step.1=2&gamma.1=0.5&fields=obs": {0: 0.5, 1: 0, 100: 0.25, 101: 0, 102: 0},
		"demos,online/mix?n_step.1=2&gamma=0.5&gamma.0=0.1":  {0: 0.1, 1: 0, 100: 0.25, 101: 0, 102: 0},
		"online,online/mix?n.0=0&n_step.0=3":                 {100: 0.99, 101: 0.99, 102: 0},
	} {
		got := r.Do("table/"+query+"&n=50&seed=1", "")
		for i, obs := range got.Numbers("obs") {
			if discount := got.Numbers("_discount")[i]; !graphtest.Near([]float64{discount}, []float64{want[obs]}) {
				t.Fatalf("%s: the row with obs %v has the discount %v, want %v", query, obs, discount, want[obs])
			}
		}
	}
}

func TestStepsMixWithChunksThatAreStoredWhole(t *testing.T) {
	r := mixable(t)
	r.Make("table/chunks", `{"capacity": 1, "fields": {"obs": {"dtype": "int16", "shape": [2]}}}`)
	r.Do("table/chunks/append", `{"obs": [7, 8]}`)
	r.Do("table/online/update", `{"_id": [0, 1], "_priority": [0, 0]}`)
	r.Expect("table/chunks,online/mix?n=1&steps.1=obs:0:2&seed=1", "", `{"obs": [[7, 8], [102, 0]], "_mask.obs": [[true, true], [true, false]]}`)
	r.Refuse("table/demos,online/mix?n=1&steps.1=obs:0:2", "", fault.Invalid, "the same windows and steps")
	r.Refuse("table/online,online/mix?n=1&steps=terminated:1&n_step.0=2", "", fault.Invalid, "n_step=1")
	r.Refuse("table/demos,online/mix?n=1&steps.1=policy:0:2", "", fault.Invalid, `gives "_mask.policy"`)
}

func TestAMixsUpdateFindsEachRowsTable(t *testing.T) {
	r := mixable(t)
	const path, update = "table/demos,online/mix?n=0", `{"_id": [0, 1, 0, 9], "_table": [1, 0, 0, 1], "_priority": [3, 4, 5, 6], "reward": [10, 20, 30, 40]}`
	r.Refuse(path+"&epoch=demos="+r.Timeline("table/demos")+",online=0123456789abcdef", update, fault.Conflict, `"online"`)
	r.Refuse(path+"&epoch.demos=0123456789abcdef", update, fault.Conflict, `"demos"`)
	r.Do(path+"&epoch=online="+r.Timeline("table/online"), update)
	r.Expect("table/demos/scan", "", `{"reward": [30, 20]}`)
	r.Expect("table/online/scan", "", `{"reward": [10, 2, 4], "_priority": [3, 1, 1]}`)
}

func TestAMixThatMustWaitDrawsAndChangesNothing(t *testing.T) {
	r := mixable(t)
	r.Check(r.Tune("online", []byte(`{"min_size": 4}`)))
	const update = `{"_id": [0], "_table": [0], "reward": [9]}`
	r.Refuse("table/demos,online/mix?n=2", update, fault.NotReady, `"online"`)
	r.Match(r.Info("table/demos"), `{"sampled": 0}`)
	r.Expect("table/demos/scan", "", `{"reward": [1, 1]}`)

	waiting := r.Start("online", "table/demos,online/mix?n=2&timeout=1m", update)
	r.Do("table/online/append", `{"obs": 0, "next_obs": 0, "reward": 0, "terminated": 0, "policy": 0, "_stream": 0}`)
	r.Check(waiting.Err())
	r.Match(r.Info("table/demos"), `{"sampled": 2}`)
	r.Expect("table/demos/scan", "", `{"reward": [9, 1]}`)
	r.Check(r.Remove(graph.Table, "online")) // nothing is left that holds on to it
	r.Refuse("table/demos,online/mix?n=2", "", fault.NotFound, `"online"`)
}

func TestMixesInEitherOrderSeeAllOfAnUpdateOrNone(t *testing.T) {
	r := graphtest.New(t)
	for _, name := range []string{"table/a", "table/b"} {
		r.Make(name, `{"capacity": 1, "fields": {"x": {"dtype": "int64"}}}`)
		r.Do(name+"/append", `{"x": 0}`)
	}
	var group sync.WaitGroup
	for worker, path := range []string{"table/a,b/mix?n=1", "table/b,a/mix?n=1", "table/a,b/mix?n=1", "table/b,a/mix?n=1"} {
		group.Go(func() {
			for step := range 200 {
				update := ""
				if step%2 == worker/2 {
					update = fmt.Sprintf(`{"_id": [0, 0], "_table": [0, 1], "x": [%d, %[1]d]}`, 1000*worker+step)
				}
				if got, err := r.Try(t.Context(), path, update); err != nil || got.Numbers("x")[0] != got.Numbers("x")[1] {
					t.Errorf("%s gave %s and the error %v", path, got["x"], err)
					return
				}
			}
		})
	}
	group.Wait()
}

func TestAMixThatCannotWorkIsRefusedWithoutWaiting(t *testing.T) {
	r := mixable(t)
	r.Make("table/wide", `{"capacity": 8, "fields": {"obs": {"dtype": "int16", "shape": [2]}, "reward": {"dtype": "float64"}}}`)
	r.Make("table/windows", `{"capacity": 8, "fields": {"terminated": {"dtype": "uint8"}}, "episodes": {"truncated": ""}, "sequence": {"length": 2}}`)
	for _, c := range [][3]string{
		{"demos,online/mix?n.0=1", "", `table "online" needs the parameter "n" or "n.1"`},
		{"demos,online/mix?n=1&n.2=1", "", "n.0 to n.1"},
		{"demos,online/mix?n=1&n.01=1", "", "n.0 to n.1"},
		{"demos,online/mix?n=1&totals=true", "", "unknown parameter"},
		{"demos,online/mix?n=1&beta.1=-1", "", `table "online": beta`},
		{"demos,online/mix?n=1&gamma=0.5", "", "without n_step"},
		{"demos,online/mix?n=1&n_step=2", "", `table "demos"`},
		{"demos,online,online/mix?n=1&n_step.1=2&n_step.2=2&gamma.2=0.5", "", `table "demos" needs a gamma`},
		{"wide,online/mix?n=1&n_step.1=2&fields=", "", `table "wide" has no flag "terminated"`},
		{"demos,online/mix?n=1&future.1=obs", "", `gives "_future.obs"`},
		{"demos,online/mix?n=1&fields=expert", "", `table "online" has no field "expert"`},
		{"demos,online/mix?n=1&epoch=abc", "", "NAME=EPOCH"},
		{"demos,wide/mix?n=1", "", `"obs" is int16 [] from table "demos" and int16 [2] from table "wide"`},
		{"demos,windows/mix?n=1", "", "the same windows"},
		{"demos,online/mix?n=1", `{"_id": [0], "_priority": [1]}`, `"_table"`},
		{"demos,online/mix?n=1", `{"_id": [0], "_table": [2], "_priority": [1]}`, "want 0 to 1"},
		{"demos,online/mix?n=1", `{"_id": [0], "_table": [0], "expert": [1]}`, `table "online": there is no field "expert"`},
		{"demos,online/mix?n=1", `{"_id": [0], "_table": [0], "terminated": [1]}`, "cannot be updated"},
		{"demos,online/mix?n=1", `{"_id": [0, 0], "_table": [0, 1], "reward": [5, 5], "_priority": [1, -1]}`, "_priority"},
		{"demos,wide/mix?n=1&fields=", `{"_id": [0], "_table": [0], "reward": [1]}`, "float64"},
		{"demos,demos/mix?n=1", `{"_id": [0], "_table": [0], "_priority": [1]}`, "needs a prioritized table"},
	} {
		r.Refuse("table/"+c[0], c[1], fault.Invalid, c[2])
	}
	r.Expect("table/demos/scan", "", `{"reward": [1, 1]}`)
	r.Refuse("table/demos,online/mix?n=2000000000", "", fault.TooLarge, "reply")
	r.Refuse(fmt.Sprintf("table/%sdemos/mix?n=1", strings.Repeat("demos,", 64)), "", fault.TooLarge, "65 tables")
}
