package buffer_test

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

const (
	scoreThenTrain = `"consumers": {"score": {"needs": [], "lease": "60s"}, "train": {}}`
	windowsOfThree = `"episodes": {"terminated": "", "truncated": ""}, "sequence": {"length": 3}`
)

// leases returns the body that names a batch's leases, with some more members.
func leases(batch graphtest.Reply, more string) string {
	return fmt.Sprintf(`{"_id": %s, "_lease": %s%s}`, batch["_id"], batch["_lease"], more)
}

func figuresOf(r *graphtest.Rig, consumer string) graphtest.Reply {
	return r.Info("table/t").Member("consumers").Member(consumer)
}

func TestABadConsumeOrAckNamesItsCause(t *testing.T) {
	r := tableOf(t, 8, xAndReward+", "+raggedIDs, shortAxis, scoreThenTrain)
	const one = `{"_id": [0], "_lease": [1]}`
	for _, c := range [][3]string{
		{"consume?n=1", "", "consumer"},
		{"consume?consumer=nobody&n=1", "", "nobody"},
		{"consume?consumer=train", "", "n"},
		{"consume?consumer=train&n=2&at_least=3", "", "at_least"},
		{"consume?consumer=train&n=2&at_least=-1", "", "at_least"},
		{"consume?consumer=train&n=9", "", "capacity"},
		{"consume?consumer=train&n=1&budget=words:4", "", "words"},
		{"consume?consumer=train&n=1&budget=tokens", "", "budget"},
		{"consume?consumer=train&n=1&budget=tokens:-4", "", "budget"},
		{"ack?consumer=train", one, "lease"},
		{"renew?consumer=train", one, "lease"},
		{"release?consumer=train", one, "lease"},
		{"ack?consumer=score", `{"_id": [0]}`, "_lease"},
		{"ack?consumer=score", `{"_id": [0, 1], "_lease": [1]}`, "_lease"},
		{"renew?consumer=score", `{"_id": [0], "_lease": [1], "reward": [1]}`, "reward"},
		{"open", "", "groups"},
		{"seal", `{"_group": [0]}`, "groups"},
		{"expire?below=1", "", "groups"},
	} {
		r.Refuse("table/t/"+c[0], c[1], fault.Invalid, c[2])
	}
}

func TestALeaseOfZeroFindsNoRow(t *testing.T) {
	r := tableOf(t, 8, xAndReward, scoreThenTrain)
	r.Do("table/t/append", `{"x": [0]}`)
	for _, op := range []string{"ack", "renew", "release"} {
		r.Expect("table/t/"+op+"?consumer=score", `{"_id": [0, -1], "_lease": [0, 0]}`, `{"_found": [false, false]}`)
	}
}

func TestARefusedAckKeepsItsLease(t *testing.T) {
	r := tableOf(t, 8, xAndReward, scoreThenTrain, byPriority)
	r.Do("table/t/append", `{"x": [0]}`)
	batch := r.Do("table/t/consume?consumer=score&n=1", "")
	r.Refuse("table/t/ack?consumer=score", leases(batch, `, "reward": [1], "_priority": [-1]`), fault.Invalid, "priority")
	r.Expect("table/t/scan", "", `{"_has.reward": [false]}`)
	r.Expect("table/t/ack?consumer=score", leases(batch, `, "reward": [1]`), `{"_found": [true]}`)
}

func TestAWaitNamesTheConsumerThatFinishedRowsWithoutTheirLateField(t *testing.T) {
	const cause = `lacks reward (consumer "score" finished without setting reward: set it with update, or remove the rows)`
	r := tableOf(t, 2, xAndReward, scoreThenTrain)
	r.Do("table/t/append", `{"x": [0, 1]}`)
	r.Do("table/t/ack?consumer=score", leases(r.Do("table/t/consume?consumer=score&n=1", ""), ""))
	second := r.Do("table/t/consume?consumer=score&n=1", "")
	expectLacks := func(want string) {
		t.Helper()
		if got := string(r.Info("table/t")["consumers"]); !strings.Contains(got, strconv.Quote(want)) {
			t.Errorf("the consumers' status is %s, want %q in it", got, want)
		}
	}
	expectLacks("2 rows lack reward") // the scorer is still at work

	r.Do("table/t/ack?consumer=score", leases(second, `, "reward": [1]`))
	expectLacks("1 row " + cause)
	r.Refuse("table/t/consume?consumer=train&n=2", "", fault.NotReady, cause)
	r.Refuse("table/t/sample?n=2&replace=false", "", fault.NotReady, cause)
	r.Refuse("table/t/append", `{"x": [2]}`, fault.NotReady, cause)

	r.Do("table/t/update", `{"_id": [0], "reward": [1]}`)
	r.Expect("table/t/consume?consumer=train&n=2", "", `{"_id": [0, 1]}`)
}

func TestConsumingIsNoDrawAndIgnoresMinSize(t *testing.T) {
	r := tableOf(t, 8, plainX, `"min_size": 8, "consumers": {"c": {}}`)
	r.Do("table/t/append", `{"x": [5]}`)
	r.Expect("table/t/consume?consumer=c&n=1", "", `{"x": [5]}`)
	r.Match(r.Info("table/t"), `{"size": 1, "sampled": 0}`)
}

func TestARandomOrderIsEvenAndFollowsItsSeed(t *testing.T) {
	r := tableOf(t, 4, plainX, `"consumers": {"c": {"order": "random", "lease": "1s"}}`)
	r.Do("table/t/append", `{"x": [0, 1, 2, 3]}`)
	pair := func(seed int) float64 {
		batch := r.Do(fmt.Sprint("table/t/consume?consumer=c&n=2&seed=", seed), "")
		r.Do("table/t/release?consumer=c", leases(batch, ""))
		return 10*batch.Numbers("x")[0] + batch.Numbers("x")[1]
	}
	var pairs []float64
	for seed := range 1200 {
		pairs = append(pairs, pair(seed))
	}
	shares := map[float64]float64{}
	for _, p := range []float64{1, 2, 3, 10, 12, 13, 20, 21, 23, 30, 31, 32} {
		shares[p] = 1.0 / 12
	}
	if !likely(pairs, shares) {
		t.Errorf("the pairs are not even: %v", pairs)
	}
	for seed, was := range pairs[:10] {
		if is := pair(seed); is != was {
			t.Errorf("seed %d gave %v, and then %v", seed, was, is)
		}
	}
}

func TestAHeldAppendNamesTheConsumerTheRowAndWhatItLacks(t *testing.T) {
	r := tableOf(t, 2, xAndReward, `"consumers": {"train": {}}`)
	r.Do("table/t/append", `{"x": [0, 1], "reward": [0, 0], "_has.reward": [true, false]}`)
	r.Do("table/t/consume?consumer=train&n=1", "")
	r.Refuse("table/t/append", `{"x": [2, 3]}`, fault.NotReady, "train", "row 1", "reward")
	r.Refuse("table/t/consume?consumer=train&n=1", "", fault.NotReady, "train", "reward")
}

func TestABatchThatCouldNeverFitIsInvalidOnlyWhereAConsumerHolds(t *testing.T) {
	const holding, missing = `"consumers": {"c": {}}`, `"consumers": {"c": {"hold": false}}`
	for _, c := range []struct{ fields, options, rows, word string }{
		{plainX, `"min_size": 1`, `{"x": [0, 1, 2, 3, 4]}`, "capacity"},
		{raggedIDs, shortAxis, `{"ids": [[1, 1, 1, 1, 1, 1], [2, 2, 2, 2, 2]]}`, "tokens"},
		{plainX, windowsOfThree, `{"x": [0, 1, 2], "_stream": [0, 0, 0]}`, "window"},
	} {
		tableOf(t, 4, c.fields, c.options, holding).Refuse("table/t/append?"+waits, c.rows, fault.Invalid, c.word)
		tableOf(t, 4, c.fields, c.options, missing).Do("table/t/append", c.rows)
	}
}

func TestAnAtLeastThatCouldNeverBeMetIsInvalid(t *testing.T) {
	for most, options := range map[int]string{
		8: `"consumers": {"c": {}}`,
		6: `"consumers": {"c": {}}, ` + windowsOfThree,
		4: `"consumers": {"c": {"by": "group"}}, "groups": {"size": 4, "min": 2}`,
		3: `"consumers": {"c": {"by": "group"}}, "groups": {"size": 2, "max_open": 3}`,
		2: `"consumers": {"c": {}}, "groups": {"size": 2, "max_open": 1}`,
	} {
		r := tableOf(t, 8, plainX, options)
		r.Refuse(fmt.Sprint("table/t/consume?consumer=c&n=99&at_least=", most), "", fault.NotReady)
		r.Refuse(fmt.Sprint("table/t/consume?consumer=c&n=99&at_least=", most+1), "", fault.Invalid, "at_least")
	}
}

func TestAnAppendThatDeadlocksWithAConsumeNamesTheCapacityThatWouldDo(t *testing.T) {
	for _, appendFirst := range []bool{false, true} {
		r := tableOf(t, 4, plainX, `"consumers": {"c": {}}`)
		r.Do("table/t/append", `{"x": [0, 1, 2]}`)
		var held *graphtest.Pending
		if appendFirst {
			held = r.Start("t", "table/t/append?"+waits, `{"x": [3, 4]}`)
		}
		consume := r.Send("table/t/consume?consumer=c&n=4&"+waits, "")
		if !appendFirst {
			r.Until(func() bool { return len(r.Waiters()) == 1 })
			held = r.Send("table/t/append?"+waits, `{"x": [3, 4]}`)
		}
		r.Refused(held.Err(), fault.Conflict, "capacity", "5")
		r.Do("table/t/append", `{"x": [3]}`)
		consume.Expect(`{"x": [0, 1, 2, 3]}`)
	}
}

func TestHeldAppendsGoInOrder(t *testing.T) {
	r := tableOf(t, 3, plainX, `"consumers": {"c": {}}`)
	r.Do("table/t/append", `{"x": [0, 1, 2]}`)
	large, small := r.Start("t", "table/t/append?"+waits, `{"x": [3, 4]}`), r.Start("t", "table/t/append?"+waits, `{"x": [5]}`)
	for range 3 {
		r.Do("table/t/consume?consumer=c&n=1", "")
	}
	large.Expect(`{"_id": [3, 4]}`)
	small.Expect(`{"_id": [5]}`)
}

func TestAnExpiredLeaseWakesThoseWhoWait(t *testing.T) {
	r, clock := clocked(t, 1, plainX, `"consumers": {"c": {"lease": "60s", "attempts": 2}}`)
	r.Do("table/t/append", `{"x": [5]}`)
	r.Do("table/t/consume?consumer=c&n=1", "")
	consume, held := r.Start("t", "table/t/consume?consumer=c&n=1&"+waits, ""), r.Start("t", "table/t/append?"+waits, `{"x": [6]}`)
	clock.Advance(time.Minute - 1)
	r.Match(figuresOf(r, "c"), `{"leased": 1, "expired": 0}`)
	clock.Advance(1)
	consume.Expect(`{"x": [5]}`)
	clock.Advance(time.Minute)
	held.Expect(`{"_id": [1]}`)
	r.Match(r.Info("table/t").Member("dropped"), `{"attempts": 1}`)
}

func TestAnExpiryThatTheLogRefusesIsTriedAgain(t *testing.T) {
	r, clock := graphtest.WithClock(t, devicetest.Device(t))
	journal := r.Restore()
	r.Make("table/t", definition(1, plainX, `"consumers": {"c": {"lease": "60s"}}`))
	r.Do("table/t/append", `{"x": [5]}`)
	r.Do("table/t/consume?consumer=c&n=1", "")
	journal.Refusal = fault.OutOfSpace
	clock.Advance(time.Minute)
	r.Match(figuresOf(r, "c"), `{"leased": 1, "expired": 0}`)
	journal.Refusal = nil
	clock.Advance(time.Minute)
	r.Match(figuresOf(r, "c"), `{"available": 1, "expired": 1}`)
}

func TestRetriesAcrossARestart(t *testing.T) {
	r, _ := graphtest.WithClock(t, devicetest.Device(t))
	journal := r.Restore()
	r.Make("table/t", definition(8, xAndReward, scoreThenTrain, `"groups": {"size": 2}`))
	var repeats []func(*graphtest.Rig)
	send := func(path, body, want string) {
		path = fmt.Sprintf("table/t/%s&writer=w%d&seq=1", path, len(repeats))
		repeats = append(repeats, func(r *graphtest.Rig) { r.Expect(path, body, want) })
		repeats[len(repeats)-1](r)
	}
	send("open?n=2", "", `{"_group": [0, 1]}`)
	send("append?", `{"x": [5, 6, 7], "_group": [0, 9, 0]}`, `{"_id": [0, -1, 1]}`)
	send("seal?", `{"_group": [1]}`, `{"_found": [true]}`)
	const leased = "table/t/consume?consumer=score&n=2&writer=scorer&seq=1"
	batch := r.Do(leased, "")
	r.Expect(leased, "", leases(batch, ""))
	send("ack?consumer=score", leases(batch, `, "reward": [1, 2]`), `{"_found": [true, true]}`)
	send("consume?consumer=train&n=1", "", `{"x": [5], "reward": [1]}`)

	restarted, _ := graphtest.WithClock(t, devicetest.Device(t))
	restarted.Restore(journal.Sets...)
	for _, repeat := range repeats {
		repeat(r)
		repeat(restarted)
	}
	restarted.Refuse(leased, "", fault.AlreadyApplied)
	restarted.Match(figuresOf(restarted, "train"), `{"available": 1, "finished": 1}`)
}

func TestAGraphScoresRowsInOneStep(t *testing.T) {
	r := tableOf(t, 8, xAndReward, scoreThenTrain)
	r.Make("graph/g", `{"nodes": [
		{"id": "b", "op": "consume", "table": "t", "consumer": "score", "n": 8, "at_least": 1},
		{"id": "reward", "op": "cast", "dtype": "float32", "in": ["b.x"]},
		{"id": "a", "op": "ack", "table": "t", "consumer": "score", "in": {"_id": "b._id", "_lease": "b._lease", "reward": "reward"}}
	], "outputs": {"found": "a._found"}}`)
	scorer := r.Start("t", "graph/g/run?"+waits, "")
	r.Do("table/t/append", `{"x": [5, 6]}`)
	scorer.Expect(`{"found": [true, true]}`)
	r.Expect("table/t/consume?consumer=train&n=2", "", `{"reward": [5, 6]}`)
}

func TestAPoisonRowTakesNoOtherWithIt(t *testing.T) {
	for _, amount := range []string{"n=4&at_least=1", "n=4"} {
		r := tableOf(t, 32, xAndReward, `"consumers": {"score": {"needs": [], "lease": "60s"}}`)
		r.Do("table/t/append", `{"x": [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]}`)
		for figuresOf(r, "score").Numbers("available")[0] >= 4 {
			batch, end := r.Do("table/t/consume?consumer=score&"+amount, ""), "ack?"
			if slices.Contains(batch.Numbers("x"), 1) {
				end = "release?failed=true&"
			}
			r.Do("table/t/"+end+"consumer=score", leases(batch, ""))
		}
		r.Expect("table/t/scan", "", `{"x": [0, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16]}`)
	}
}

func TestASampleThatMustNotDequeueIsRefusedByAQueue(t *testing.T) {
	r := tableOf(t, 8, plainX, `"sampler": {"kind": "fifo"}`)
	r.Do("table/t/append", `{"x": [0]}`)
	r.Refuse("table/t/sample?n=1&dequeue=false", "", fault.Conflict, "queue")
	r.Expect("table/t/sample?n=1&dequeue=true", "", `{"x": [0]}`)
}
