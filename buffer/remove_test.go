package buffer_test

import (
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func count(from, to int) (values []int) {
	for i := from; i < to; i++ {
		values = append(values, i)
	}
	return values
}

// streamTable returns a rig with the table "t", and a way to append rows of one stream that end no episode.
func streamTable(t *testing.T, capacity int, options ...string) (r *graphtest.Rig, appendRows func(n int)) {
	r = table(t, capacity, append(options, `"episodes": {"terminated": "", "truncated": ""}`)...)
	return r, func(n int) {
		r.Do("table/t/append", `{"x": `+list(make([]int, n))+`, "_stream": `+list(make([]int, n))+`}`)
	}
}

func expectStarts(t *testing.T, r *graphtest.Rig, want ...int) {
	t.Helper()
	starts := map[int]float64{}
	for _, id := range want {
		starts[id] = 1 / float64(len(want))
	}
	expectDraws(t, r, "", "_probability", starts)
}

func TestARemovedRowTakesOnlyItsOwnWindows(t *testing.T) {
	r, appendRows := streamTable(t, 32, `"sequence": {"length": 3, "stride": 2, "ends": "stop"}`)
	appendRows(10)
	expectStarts(t, r, 0, 2, 4, 6)
	r.Expect("table/t/remove", `{"_id": [4, 4, 99]}`, `{"_found": [true, true, false]}`)
	appendRows(3)
	expectStarts(t, r, 0, 6, 8, 10) // the stride counts on

	r.Do("table/t/remove", `{"_id": 12}`) // the stream's newest, so the stride starts again
	appendRows(3)
	expectStarts(t, r, 0, 6, 8, 13)
	r.Expect("table/t/remove", `{"_id": [[13, 14, 15], [0, 4, -1]]}`, `{"_found": [[true, true, true], [true, false, false]]}`)
	expectStarts(t, r, 6, 8)
}

func TestASeedGivesTheSameBatchHoweverTheRowsWent(t *testing.T) {
	for _, options := range [][]string{nil, {byPriority}} {
		evicted, removed := table(t, 700, options...), table(t, 700, options...)
		evicted.Do("table/t/append", `{"x": `+list(count(0, 1000))+`}`)
		evicted.Do("table/t/remove", `{"_id": `+list(count(300, 900))+`}`)
		removed.Do("table/t/append", `{"x": `+list(count(0, 600))+`}`)
		removed.Do("table/t/remove", `{"_id": `+list(count(1, 600))+`}`)
		removed.Do("table/t/append", `{"x": `+list(count(600, 1000))+`}`)
		removed.Do("table/t/remove", `{"_id": `+list(count(600, 900))+`}`)
		if a, b := evicted.Do("table/t/sample?n=50&seed=3", ""), removed.Do("table/t/sample?n=50&seed=3", ""); !reflect.DeepEqual(a, b) {
			t.Errorf("%v: the batches are %s and %s", options, a, b)
		}
	}
}

// The slow model's tables are too small to reach a second block of the bitmap, or a long leap through a segment.
func TestALargeTableWithHolesAgreesWithAList(t *testing.T) {
	const seed, capacity = 1, 5000
	random := rand.New(rand.NewPCG(seed, 0))
	r, appendRows := streamTable(t, capacity)
	held, next := []int{}, 0
	for round := range 40 {
		n := random.IntN(capacity / 2)
		appendRows(n)
		held, next = append(held, count(next, next+n)...), next+n
		gone := count(next-random.IntN(capacity), next)
		gone = gone[:min(len(gone), pick(random, 0, 3, 700))]
		for range pick(random, 1, 20, 2000) {
			gone = append(gone, next-random.IntN(capacity))
		}
		r.Do("table/t/remove", `{"_id": `+list(gone)+`}`)
		slices.Sort(gone)
		held = slices.DeleteFunc(held, func(id int) bool { _, found := slices.BinarySearch(gone, id); return found || id < next-capacity })

		r.Check(r.Engine.Check())
		r.Expect("table/t/scan?n=9999&fields=", "", `{"_id": `+list(held)+`}`)
		newest := 1 + random.IntN(len(held))
		drawn := r.Do(fmt.Sprintf("table/t/sample?n=%d&newest=%[1]d&replace=false&fields=", newest), "").Numbers("_id")
		if slices.Sort(drawn); list(drawn) != list(held[len(held)-newest:]) {
			t.Fatalf("seed %d, round %d: the newest %d rows were drawn as %v", seed, round, newest, drawn)
		}
	}
}

func TestAQueueGetsARemovedRowsRoomWhenItsTurnComes(t *testing.T) {
	r := table(t, 4, asQueue)
	r.Do("table/t/append", `{"x": [0, 1, 2, 3]}`)
	r.Do("table/t/remove", `{"_id": [1, 2]}`)
	r.Refuse("table/t/append", `{"x": 4}`, fault.NotReady, "room for 0 of 1")

	sample := r.Start("t", "table/t/sample?n=3&"+waits, "")
	r.Refuse("table/t/append?"+waits, `{"x": 4}`, fault.Conflict, "capacity of 5, not 4", "2 removed rows")
	sample.Cancel()
	r.Refused(sample.Err(), fault.Unavailable)

	waiting := r.Start("t", "table/t/append?"+waits, `{"x": [4, 5, 6]}`)
	r.Do("table/t/remove", `{"_id": 0}`)
	waiting.Expect(`{"_id": [4, 5, 6]}`)
	r.Expect("table/t/sample?n=4", "", `{"x": [3, 4, 5, 6]}`)
}

func TestRemovingBelowMinSizeLetsHeldAppendsGo(t *testing.T) {
	r := table(t, 8, `"min_size": 2`, limit(5, 1))
	r.Do("table/t/append", `{"x": [0, 1, 2]}`)
	waiting := r.Start("t", "table/t/append?"+waits, `{"x": 3}`)
	r.Do("table/t/remove", `{"_id": [1, 2]}`)
	waiting.Expect(`{"_id": [3]}`)
	r.Match(r.Info("table/t"), `{"size": 2, "balance": 5}`)
}

func TestARetriedRemovalGivesItsFirstReply(t *testing.T) {
	r := table(t, 4)
	r.Do("table/t/append", `{"x": [0, 1]}`)
	for range 2 {
		r.Expect("table/t/remove?writer=w&seq=1", `{"_id": [1, 2]}`, `{"_found": [true, false]}`)
	}
	r.Refuse("table/t/remove", `{"_id": [0], "x": [0]}`, fault.Invalid, `remove takes no tensor "x"`)
	r.Match(r.Info("table/t"), `{"size": 1}`)
}
