package buffer_test

import (
	"context"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

const byPriority = `"sampler": {"kind": "prioritized", "alpha": 1, "epsilon": 0}`

// table returns a rig with the table "t", which has the one field x.
func table(t *testing.T, capacity int, options ...string) *graphtest.Rig {
	r := graphtest.New(t)
	r.Make("table/t", definition(capacity, `"x": {"dtype": "float32"}`, options...))
	return r
}

func definition(capacity int, fields string, options ...string) string {
	return fmt.Sprintf(`{"capacity": %d, %s}`, capacity, strings.Join(append(options, `"fields": {`+fields+`}`), ", "))
}

// expectDraws samples until every row has surely come up, and compares one scalar of each id drawn.
func expectDraws(t *testing.T, r *graphtest.Rig, query, name string, want map[int]float64) {
	t.Helper()
	batch, got := r.Do("table/t/sample?n=500&seed=1&"+query, ""), map[int]float64{}
	ids, values := batch.Numbers("_id"), batch.Numbers(name)
	for i := range 500 {
		got[int(ids[i*len(ids)/500])] = values[i*len(values)/500]
	}
	for id, value := range want {
		if drawn, ok := got[id]; len(got) != len(want) || !ok || !graphtest.Near([]float64{drawn}, []float64{value}) {
			t.Fatalf("%s by id is %v, want %v", name, got, want)
		}
	}
}

// likely reports whether each value comes up within five standard deviations of its share.
func likely(values []float64, shares map[float64]float64) bool {
	counts, n := map[float64]float64{}, float64(len(values))
	for _, value := range values {
		counts[value]++
	}
	for value, p := range shares {
		if math.Abs(counts[value]-n*p) > 5*math.Sqrt(n*p*(1-p)) {
			return false
		}
		delete(counts, value)
	}
	return len(counts) == 0
}

func TestABatchAboveTheCapacityKeepsItsNewestRows(t *testing.T) {
	r := table(t, 3)
	r.Expect("table/t/append", `{"x": [10, 11, 12, 13, 14, 15, 16, 17]}`, `{"_id": [0, 1, 2, 3, 4, 5, 6, 7]}`)
	r.Expect("table/t/scan", "", `{"x": [15, 16, 17], "_id": [5, 6, 7]}`)
	r.Expect("table/t/scan?from=6&n=1", "", `{"x": [16]}`)
	r.Expect("table/t/scan?from=99", "", `{"x": [], "_id": []}`)
	r.Match(r.Info("table/t"), `{"size": 3, "ready": 3, "appended": 8, "sampled": 0}`)
}

func TestALateUpdateSparesTheRowsReplacement(t *testing.T) {
	r := table(t, 2, byPriority)
	r.Do("table/t/append", `{"x": [1, 2, 3]}`)
	r.Expect("table/t/update", `{"_id": 0, "x": 9, "_priority": 50}`, `{"_found": [false], "x": [0], "_priority": [0]}`)
	r.Do("table/t/append", `{"x": 4}`)
	r.Expect("table/t/scan", "", `{"x": [3, 4], "_priority": [1, 1]}`)
}

func TestSumsDoNotDrift(t *testing.T) {
	r := table(t, 100, byPriority)
	r.Do("table/t/append", `{"x": [0, 1]}`)
	r.Do("table/t/update", `{"_id": 0, "_priority": 1152921504606846976}`)
	r.Do("table/t/update", `{"_id": 0, "_priority": 1}`)
	expectDraws(t, r, "", "_probability", map[int]float64{0: 0.5, 1: 0.5})
}

func TestAlphaIsAppliedOnceToANewRow(t *testing.T) {
	r := table(t, 8, `"sampler": {"kind": "prioritized", "alpha": 0.5, "epsilon": 0}`)
	r.Do("table/t/append", `{"x": [0, 1], "_priority": [16, 1]}`)
	r.Do("table/t/append", `{"x": 2}`)
	expectDraws(t, r, "", "_probability", map[int]float64{0: 4. / 9, 1: 1. / 9, 2: 4. / 9})
}

func TestAPriorityOfZeroIsNeverDrawnWhateverAlphaIs(t *testing.T) {
	r := table(t, 8, `"sampler": {"kind": "prioritized", "alpha": 0, "epsilon": 0}`)
	r.Do("table/t/append", `{"x": 0, "_priority": 0}`)
	r.Refuse("table/t/sample?n=1", "", fault.NotReady, "priority of 0")
	r.Do("table/t/append", `{"x": [1, 2, 3], "_priority": [3, 0, 1]}`)
	expectDraws(t, r, "", "_probability", map[int]float64{1: 0.5, 3: 0.5})
}

func TestExtremePrioritiesGiveFiniteWeights(t *testing.T) {
	r := table(t, 8, `"sampler": {"kind": "prioritized", "alpha": 6, "epsilon": 0}`)
	r.Do("table/t/append", `{"x": [0, 1, 2], "_priority": [1e-45, 3.4e38, 3.4e38]}`)
	expectDraws(t, r, "normalize=table&beta=0", "_weight", map[int]float64{1: 1, 2: 1})
	expectDraws(t, r, "", "_probability", map[int]float64{1: 0.5, 2: 0.5})
}

func TestABadPriorityChangesNothing(t *testing.T) {
	r := table(t, 8, byPriority)
	r.Do("table/t/append", `{"x": [0, 1], "_priority": [1, 2]}`)
	for _, bad := range []string{`"NaN"`, `"Infinity"`, "-1"} {
		r.Refuse("table/t/update", `{"_id": [0, 1], "x": [8, 9], "_priority": [5, `+bad+`]}`, fault.Invalid, "_priority", "row 1")
		r.Refuse("table/t/append", `{"x": 7, "_priority": `+bad+`}`, fault.Invalid, "_priority")
		r.Refuse("table/t/sample?n=1", `{"_id": 0, "_priority": `+bad+`}`, fault.Invalid, "_priority")
	}
	r.Expect("table/t/scan", "", `{"x": [0, 1], "_priority": [1, 2]}`)
}

func TestASampleThatIsNotReadyKeepsNoneOfItsUpdate(t *testing.T) {
	r := table(t, 8, byPriority)
	r.Do("table/t/append", `{"x": [1, 2]}`)
	r.Refuse("table/t/sample?n=1", `{"_id": [0, 1], "_priority": [0, 0]}`, fault.NotReady)
	r.Expect("table/t/sample?n=3", `{"_id": [0], "_priority": [0]}`, `{"x": [2, 2, 2]}`)
}

func TestDrawsFollowTheirProbabilities(t *testing.T) {
	rows := `{"x": [9, 9, 9, 9, 9, 9, 9, 9, 9, 1, 2, 3, 4]`
	uniform, prioritized := table(t, 4), table(t, 10, byPriority)
	uniform.Do("table/t/append", rows+`}`)
	prioritized.Do("table/t/append", rows+`, "_priority": [5, 5, 5, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4]}`)
	even, rising := map[float64]float64{1: .25, 2: .25, 3: .25, 4: .25}, map[float64]float64{1: .1, 2: .2, 3: .3, 4: .4}

	var firsts, seconds, seeded []float64
	for seed := range 1500 {
		pair := uniform.Do(fmt.Sprint("table/t/sample?n=2&replace=false&seed=", seed), "").Numbers("x")
		firsts, seconds = append(firsts, pair[0]), append(seconds, pair[1])
		seeded = append(seeded, prioritized.Do(fmt.Sprint("table/t/sample?n=1&seed=", seed), "").Numbers("x")...)
	}
	for name, c := range map[string]struct {
		drawn        []float64
		right, wrong map[float64]float64
	}{
		"uniform":         {uniform.Do("table/t/sample?n=20000&seed=1", "").Numbers("x"), even, rising},
		"newest":          {uniform.Do("table/t/sample?n=20000&seed=1&newest=2", "").Numbers("x"), map[float64]float64{3: .5, 4: .5}, even},
		"prioritized":     {prioritized.Do("table/t/sample?n=20000&seed=1", "").Numbers("x"), rising, even},
		"first distinct":  {firsts, even, rising},
		"second distinct": {seconds, even, rising},
		"seeds in a row":  {seeded, rising, even},
	} {
		if !likely(c.drawn, c.right) || likely(c.drawn, c.wrong) {
			t.Errorf("%s: the draws fit %v: %v; they fit %v: %v", name, c.right, likely(c.drawn, c.right), c.wrong, likely(c.drawn, c.wrong))
		}
	}
}

func TestSamplesWithoutASeedDiffer(t *testing.T) {
	r := table(t, 2)
	r.Do("table/t/append", `{"x": [0, 1]}`)
	if slices.Equal(r.Do("table/t/sample?n=200", "").Numbers("x"), r.Do("table/t/sample?n=200", "").Numbers("x")) {
		t.Error("two samples are the same")
	}
}

func TestBadRequestsAreRefusedByName(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(4, `"x": {"dtype": "int8", "shape": [2]}, "y": {"dtype": "bool"}`))
	for _, c := range [][3]string{
		{"append", `{"x": [1, 2], "y": 1, "bonus": 1}`, `no field "bonus"`},
		{"append", `{"x": [1, 2]}`, `"y" is missing`},
		{"append", `{"x": [[1, 2, 3]], "y": [1]}`, `"x" has shape [1 3], want [2] for one row or [n 2] for n`},
		{"append", `{"x": [[1, 2], [3, 4]], "y": 1}`, `"x" has 2 rows and "y" has 1`},
		{"append", `{"x": [1, 2], "y": 1, "_priority": 1}`, "needs a prioritized table"},
		{"append", `{"x": [1, 2], "y": 1, "_id": 1}`, `append takes no tensor "_id"`},
		{"update", `{"y": 1}`, `"_id" is missing`},
		{"get", `{"_id": [[0]]}`, `"_id" has shape [1 1]`},
		{"clear", `{"y": 1}`, `takes no tensor "y"`},
		{"sample", "", `needs the parameter "n"`},
		{"sample?n=-1", "", `n is "-1"`},
		{"sample?n=1&betta=1", "", `unknown parameter "betta"`},
		{"sample?n=1&beta=NaN", "", `beta is "NaN"`},
		{"sample?n=1&normalize=all", "", "want batch, table or none"},
		{"sample?n=1&gamma=0.5", "", "without n_step"},
		{"sample?n=1&n_step=2", "", `need a table with "episodes"`},
		{"sample?n=5&replace=false", "", "never have more than 4"},
		{"sample?n=3&replace=false&newest=2", "", "newest 2"},
		{"sample?n=1&fields=z", "", `no tensor "z"`},
	} {
		r.Refuse("table/t/"+c[0], c[1], fault.Invalid, c[2])
	}
	r.Match(r.Info("table/t"), `{"appended": 0}`)
}

func TestZeroRowsAreANoOp(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(4, `"x": {"dtype": "int8", "shape": [2]}`, byPriority))
	for _, body := range []string{"", "[]", `{"x": []}`} {
		r.Expect("table/t/append", body, `{"_id": []}`)
	}
	r.Expect("table/t/update", `{"_id": [], "x": []}`, `{"x": [], "_found": []}`)
	r.Expect("table/t/sample?n=0&totals=true", "", `{"x": [], "_id": [], "_ready": 0, "_mass": 0}`)
}

func TestFieldsLimitAReplyButKeepItsOwnTensors(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(4, `"x": {"dtype": "int8"}, "y": {"dtype": "int8"}`))
	r.Do("table/t/append", `{"x": 1, "y": 2}`)
	if reply := r.Do("table/t/sample?n=1&fields=y", ""); len(reply) != 4 || reply["y"] == nil {
		t.Errorf("got %s, want y, _id, _probability and _weight", reply)
	}
	if reply := r.Do("table/t/update?fields=", `{"_id": 0, "x": 5}`); len(reply) != 1 || reply["_found"] == nil {
		t.Errorf("got %s, want _found", reply)
	}
	r.Expect("table/t/scan", "", `{"x": [5]}`)
}

func TestRowsAreNeverTorn(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", definition(4, `"a": {"dtype": "int32", "shape": [64]}, "b": {"dtype": "int32"}`))
	var workers sync.WaitGroup
	for worker := range 4 {
		workers.Go(func() {
			for k := worker * 100; k < worker*100+100; k++ {
				_, err := r.Try(context.Background(), "table/t/append", fmt.Sprintf(`{"a": [%s%d], "b": %[2]d}`, strings.Repeat(fmt.Sprint(k, ","), 63), k))
				row, sampleErr := r.Try(context.Background(), "table/t/sample?n=1", "")
				if err != nil || sampleErr != nil || !slices.Equal(slices.Compact(row.Numbers("a")), row.Numbers("b")) {
					t.Errorf("got %s, %v, %v", row, err, sampleErr)
				}
			}
		})
	}
	workers.Wait()
}

func TestMemoryIsReservedAtCreationAndGivenBack(t *testing.T) {
	r := graphtest.On(t, host.New(1<<20), graph.Limits{})
	kilobyte := `"x": {"dtype": "uint8", "shape": [1024]}`
	r.Refused(r.TryMake("table/t", definition(2048, kilobyte)), fault.OutOfSpace, "2097152", "1048576")
	r.Refused(r.TryMake("table/t", definition(1024, kilobyte, byPriority)), fault.OutOfSpace)
	r.Refused(r.TryMake("table/t", definition(math.MaxInt32, `"x": {"dtype": "uint8", "shape": [1099511627776]}`)), fault.OutOfSpace)
	for range 3 {
		r.Make("table/t", definition(1024, kilobyte))
		r.Match(r.Info("table/t"), `{"bytes": 1048576}`)
		r.Check(r.Remove(graph.Table, "t"))
	}
}
