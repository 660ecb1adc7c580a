package buffer_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

const (
	asQueue = `"sampler": {"kind": "fifo"}`
	waits   = "timeout=5m"
)

func limit(ratio, tolerance int) string {
	return fmt.Sprintf(`"rate_limit": {"samples_per_insert": %d, "tolerance": %d}`, ratio, tolerance)
}

func TestASampleSaysWhatItLacksAndIsWokenByIt(t *testing.T) {
	r := table(t, 8, `"min_size": 3`)
	r.Refuse("table/t/sample?n=1&timeout=1ms", "", fault.NotReady, "0 of 3")
	first, second := r.Start("t", "table/t/sample?n=1&"+waits, ""), r.Start("t", "table/t/sample?n=4&replace=false&"+waits, "")
	r.Do("table/t/append", `{"x": [7, 7, 7]}`)
	first.Expect(`{"x": [7]}`)
	r.Do("table/t/append", `{"x": 7}`)
	second.Expect(`{"x": [7, 7, 7, 7]}`)
}

func TestAQueueServesItsWaitersInTurn(t *testing.T) {
	r := table(t, 8, asQueue)
	large, small := r.Start("t", "table/t/sample?n=3&"+waits, ""), r.Start("t", "table/t/sample?n=1&"+waits, "")
	r.Do("table/t/append", `{"x": [1, 2]}`)
	r.Refuse("table/t/sample?n=1", "", fault.NotReady, "2 earlier requests")
	r.Do("table/t/append", `{"x": [3, 4]}`)
	large.Expect(`{"x": [1, 2, 3]}`)
	small.Expect(`{"x": [4], "_probability": [1], "_weight": [1]}`)

	r.Do("table/t/append", `{"x": [0, 0, 0, 0, 0, 0, 0]}`)
	large, small = r.Start("t", "table/t/append?"+waits, `{"x": [5, 6]}`), r.Start("t", "table/t/append?"+waits, `{"x": 7}`)
	r.Do("table/t/sample?n=7", "")
	large.Expect(`{"_id": [11, 12]}`)
	small.Expect(`{"_id": [13]}`)
}

func TestAWaiterThatHasGoneTakesNothingAndHoldsNobodyUp(t *testing.T) {
	r := table(t, 8, asQueue)
	gone, next := r.Start("t", "table/t/sample?n=3&"+waits, ""), r.Start("t", "table/t/sample?n=2&"+waits, "")
	r.Do("table/t/append", `{"x": [1, 2]}`)
	gone.Cancel()
	r.Refused(gone.Err(), fault.Unavailable)
	next.Expect(`{"x": [1, 2]}`)
	r.Match(r.Info("table/t"), `{"sampled": 2, "waiting": 0}`)
}

func TestWaitersThatBlockEachOtherFailTheAppend(t *testing.T) {
	const sample, appendRows, rows = "table/t/sample?n=3&" + waits, "table/t/append?" + waits, `{"x": [3, 4, 5]}`
	for _, sampleFirst := range []bool{true, false} {
		r := table(t, 4, asQueue)
		r.Do("table/t/append", `{"x": [1, 2]}`)
		if sampleFirst {
			r.Start("t", sample, "")
			r.Refuse("table/t/append", rows, fault.NotReady, "room for 2 of 3")
			r.Refuse(appendRows, rows, fault.Conflict, "capacity of 5")
		} else {
			blocked := r.Start("t", appendRows, rows)
			r.Send(sample, "")
			r.Refused(blocked.Err(), fault.Conflict, "capacity of 5")
		}
		r.Refuse(appendRows, `{"x": [1, 2, 3, 4, 5]}`, fault.Invalid, "never fit")
		r.Expect("table/t/scan", "", `{"x": [1, 2]}`)
	}
}

func TestARunThatHasHadItsTurnDoesNotLineUpAgain(t *testing.T) {
	r := table(t, 2, asQueue)
	r.Make("graph/g", `{"nodes": [{"id": "s", "op": "sample", "table": "t", "n": 2}, {"id": "a", "op": "append", "table": "t", "in": {"x": 3}}]}`)
	r.Do("table/t/append", `{"x": [1, 2]}`)
	waiting := r.Start("t", "table/t/append?"+waits, `{"x": 4}`)
	r.Do("graph/g/run", "")
	waiting.Expect(`{"_id": [3]}`)
}

func TestTheLimiterCountsRowByRowAndCanBeChanged(t *testing.T) {
	r := table(t, 100, `"min_size": 2`, limit(2, 4))
	r.Do("table/t/append", `{"x": [1, 2, 3]}`)
	r.Match(r.Info("table/t"), `{"balance": 2}`)
	r.Do("table/t/sample?n=6", "")
	r.Refuse("table/t/sample?n=1", "", fault.NotReady, "balance is -4")
	r.Refuse("table/t/sample?n=3&replace=false", "", fault.Invalid, "min_size")

	r.Check(r.Tune("t", []byte(`{"min_size": 1, `+limit(2, 4)+`}`)))
	r.Match(r.Info("table/t"), `{"balance": -4, "min_size": 1}`)
	held := r.Start("t", "table/t/sample?n=1&"+waits, "")
	r.Check(r.Tune("t", []byte(`{`+limit(9, 4)+`}`)))
	r.Check(held.Err())

	r.Do("table/t/append", `{"x": 4}`)
	held = r.Start("t", "table/t/append?"+waits, `{"x": 5}`)
	r.Refused(r.Tune("t", []byte(`{"capacity": 5}`)), fault.Invalid, "capacity")
	r.Refused(r.Tune("t", []byte(`{"min_size": 101, "rate_limit": null}`)), fault.Invalid, "min_size")
	r.Match(r.Info("table/t"), `{"balance": 8, "waiting": 1}`)
	r.Check(r.Tune("t", []byte(`{"rate_limit": null}`)))
	held.Expect(`{"_id": [4]}`)
}

func TestOfflineRowsPassTheLimiterAndItsLineAndOweNothing(t *testing.T) {
	for _, kind := range []string{`"evict": "oldest"`, `"evict": "random"`, `"consumers": {"c": {}}`} {
		r := graphtest.New(t)
		journal := r.Restore()
		r.Make("table/t", `{"capacity": 9, "fields": {"x": {"dtype": "int64"}}, "min_size": 2, `+limit(3, 2)+`, `+kind+`}`)
		sample := r.Start("t", "table/t/sample?n=1&"+waits, "")
		r.Do("table/t/append?offline=true", `{"x": [7, 7, 7, 7]}`)
		sample.Expect(`{"x": [7]}`)
		r.Do("table/t/append", `{"x": 1}`)
		held := r.Start("t", "table/t/append?"+waits, `{"x": 2}`)
		r.Expect("table/t/append?offline=true", `{"x": [3, 4]}`, `{"_id": [5, 6]}`)
		r.Match(r.Info("table/t"), `{"balance": 2, "waiting": 1}`)

		restarted := graphtest.New(t)
		restarted.Restore(journal.Sets...)
		restarted.Match(restarted.Info("table/t"), `{"balance": 2, "size": 7}`)
		r.Do("table/t/sample?n=1", "")
		held.Expect(`{"_id": [7]}`)
	}
}

func TestOfflineRowsStillWaitForAConsumerOrAQueue(t *testing.T) {
	r := table(t, 2, limit(9, 1), `"consumers": {"c": {}}`)
	r.Do("table/t/append", `{"x": [1, 2]}`)
	paced := r.Start("t", "table/t/append?"+waits, `{"x": 3}`)
	offline := r.Start("t", "table/t/append?offline=true&"+waits, `{"x": 4}`)
	r.Do("table/t/consume?consumer=c&n=2", "")
	offline.Expect(`{"_id": [2]}`)
	r.Do("table/t/sample?n=9", "")
	paced.Expect(`{"_id": [3]}`)

	r = table(t, 2, asQueue)
	r.Do("table/t/append", `{"x": [1, 2]}`)
	r.Refuse("table/t/append?offline=true", `{"x": 3}`, fault.NotReady, "room for 0")
}

func TestTheLimiterLetsRowsIntoATableThatCannotBeDrawnFrom(t *testing.T) {
	r := table(t, 100, byPriority, limit(10, 1))
	r.Do("table/t/append", `{"x": [1, 2], "_priority": [0, 0]}`)
	r.Do("table/t/append", `{"x": 3}`)
	r.Refuse("table/t/append", `{"x": 4}`, fault.NotReady, "rate limit")
	r.Do("table/t/clear", "")
	r.Match(r.Info("table/t"), `{"balance": 0, "size": 0, "appended": 3}`)
}

// Both sides' batches are far wider than the tolerance. A lost wake-up or a deadlock makes this time out.
func TestPacedTablesNeverDeadlockAndAQueueDeliversOnce(t *testing.T) {
	for _, pacing := range []string{asQueue, limit(1, 1)} {
		r := table(t, 12, pacing, `"min_size": 0`)
		var workers sync.WaitGroup
		drawn := make([][]float64, 4)
		call := func(path, body string) []float64 {
			reply, err := r.Try(context.Background(), path+"timeout=1m", body)
			if err != nil {
				t.Error(err)
			}
			return reply.Numbers("_id")
		}
		for worker := range drawn {
			workers.Go(func() {
				for i := 0; i < 60 && !t.Failed(); i++ {
					call("table/t/append?", strings.Repeat(`{"x": 1}`+"\n", 5))
				}
			})
			workers.Go(func() {
				for i := 0; i < 60 && !t.Failed(); i++ {
					drawn[worker] = append(drawn[worker], call("table/t/sample?n=5&", "")...)
				}
			})
		}
		workers.Wait()
		r.Match(r.Info("table/t"), `{"appended": 1200, "sampled": 1200, "waiting": 0}`)
		if ids := slices.Compact(slices.Sorted(slices.Values(slices.Concat(drawn...)))); pacing == asQueue && len(ids) != 1200 {
			t.Errorf("the queue delivered %d different rows, want 1200", len(ids))
		}
	}
}

func TestDeletingATableEndsItsWaiters(t *testing.T) {
	r := table(t, 8, asQueue)
	first, second := r.Start("t", "table/t/sample?n=1&"+waits, ""), r.Start("t", "table/t/sample?n=1&"+waits, "")
	r.Check(r.Remove(graph.Table, "t"))
	r.Refused(first.Err(), fault.NotFound, "deleted")
	r.Refused(second.Err(), fault.NotFound, "deleted")
}
