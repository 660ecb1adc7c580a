package buffer_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

const withoutEpsilon = `"sampler": {"kind": "prioritized", "epsilon": 0}`

func listOf(n int, item func(int) int) string {
	items := make([]string, n)
	for i := range items {
		items[i] = fmt.Sprint(item(i))
	}
	return "[" + strings.Join(items, ",") + "]"
}

func zeros(n int) string { return listOf(n, func(int) int { return 0 }) }

func nodes(list ...string) string {
	for i, node := range list {
		list[i] = fmt.Sprintf(`{"id": "n%d", %s}`, i, node)
	}
	return `{"nodes": [` + strings.Join(list, ",") + `]}`
}

func samples(table string, n int) string {
	return fmt.Sprintf(`"op": "sample", "table": %q, "n": %d`, table, n)
}

func appends(table string, n int) string {
	return fmt.Sprintf(`"op": "append", "table": %q, "in": {"x": %s}`, table, zeros(n))
}

// A trainer and an actor each send one request of a random kind to a table in a random state. One of them must end:
// it goes through or, on a queue that is too small, is told so. Under a rate limit that holds even if neither waits.
func TestNoLimiterBlocksBothSides(t *testing.T) {
	held := 0
	for seed := range uint64(400) {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			random := rand.New(rand.NewPCG(seed, 0))
			some := func() int { return 1 + random.IntN(4) }
			isQueue, r := seed%3 == 0, (*graphtest.Rig)(nil)
			if minSize := fmt.Sprintf(`"min_size": %d`, some()); isQueue {
				r = table(t, 7, minSize, asQueue) // which is enough for these batches, until rows are removed
			} else {
				r = table(t, 7, minSize, withoutEpsilon, limit(some(), some()))
			}
			for range random.IntN(12) {
				steps := [][2]string{
					{"append", `{"x": ` + zeros(some()) + `}`}, {"append", `{"x": ` + zeros(some()) + `}`},
					{fmt.Sprint("sample?n=", some()), ""}, {"remove", fmt.Sprintf(`{"_id": [%d, %d]}`, random.IntN(8), random.IntN(8))},
				}
				step := steps[random.IntN(len(steps))]
				_, _ = r.Try(t.Context(), "table/t/"+step[0], step[1]) // a refusal changes nothing
			}

			const many = 64 // more than have been appended
			allIDs := listOf(many, func(i int) int { return i })
			trainers := []string{
				nodes(samples("t", some())),
				nodes(samples("t", some()), samples("t", some())),
				nodes(`"op": "remove", "table": "t", "in": {"_id": `+allIDs+`}`, samples("t", some())),
				nodes(samples("t", some()) + `, "in": {"_id": ` + allIDs + `, "_priority": ` + zeros(many) + `}`),
			}
			if isQueue {
				trainers = trainers[:3]
			}
			r.Make("graph/trainer", trainers[random.IntN(len(trainers))])
			r.Make("graph/actor", []string{nodes(appends("t", some())), nodes(appends("t", some()), appends("t", some()))}[random.IntN(2)])
			sides := []string{"graph/trainer/run?", "graph/actor/run?"}
			if !isQueue && random.IntN(2) == 0 {
				if _, err := r.Try(t.Context(), sides[0], ""); err != nil {
					held++
					r.Do(sides[1], "")
				}
				return
			}

			random.Shuffle(2, func(i, j int) { sides[i], sides[j] = sides[j], sides[i] })
			ended := make(chan error, 2)
			for i, side := range sides {
				p := r.Send(side+waits, "")
				go func() { ended <- p.Err() }()
				r.Until(func() bool { return len(ended) > 0 || len(r.Waiters()) > i })
			}
			if err := <-ended; err != nil && (!isQueue || !errors.Is(err, fault.Conflict)) {
				t.Fatal(err)
			}
		})
	}
	if held < 20 {
		t.Errorf("only %d trainers were refused", held)
	}
}

func TestARefusedSampleLetsOneAppendThroughAndNoMore(t *testing.T) {
	r := table(t, 8, withoutEpsilon, limit(8, 2))
	r.Do("table/t/append", `{"x": [0, 1]}`)
	first, second := r.Start("t", "table/t/append?"+waits, `{"x": 2}`), r.Start("t", "table/t/append?"+waits, `{"x": 3}`)
	r.Expect("table/t/sample?n=1&"+waits, `{"_id": [0, 1], "_priority": [0, 0]}`, `{"x": [2]}`)
	first.Expect(`{"_id": [2]}`)
	r.Match(r.Info("table/t"), `{"appended": 3, "balance": 15, "waiting": 1}`)
	r.Do("table/t/sample?n=14", "")
	second.Expect(`{"_id": [3]}`)
}

func TestASampleThatUndoesItsOwnRowsHoldsUpNoOther(t *testing.T) {
	r := table(t, 8, withoutEpsilon, limit(8, 2))
	r.Do("table/t/append", `{"x": [0, 1]}`)
	r.Start("t", "table/t/sample?n=1&"+waits, `{"_id": [0, 1], "_priority": [0, 0]}`)
	r.Do("table/t/sample?n=1", "")
}

func TestOneTablesLimitDoesNotStarveAnotherThatIsFedAndSampledWithIt(t *testing.T) {
	r := table(t, 8, limit(4, 1))
	r.Make("table/late", `{"capacity": 8, "fields": {"x": {"dtype": "int64"}}, "min_size": 3}`)
	r.Make("graph/actor", nodes(appends("t", 1), appends("late", 1)))
	r.Make("graph/trainer", nodes(samples("t", 1), samples("late", 1)))
	r.Do("graph/actor/run", "")
	r.Do("graph/actor/run", "")
	r.Refuse("graph/actor/run", "", fault.NotReady, "rate limit")
	r.Start("t", "table/t/append?"+waits, `{"x": 0}`) // which is first in line, and would not help the trainer
	actor := r.Start("t", "graph/actor/run?"+waits, "")
	r.Do("graph/trainer/run?"+waits, "")
	r.Check(actor.Err())
	r.Refuse("graph/actor/run", "", fault.NotReady, "rate limit")
	r.Match(r.Info("table/t"), `{"appended": 3, "waiting": 1}`)
}
