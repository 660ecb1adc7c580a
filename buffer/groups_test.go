package buffer_test

import (
	"testing"
	"time"

	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

const trainByGroup = `"consumers": {"train": {"by": "group"}}`

func TestABadRequestAboutGroupsNamesItsCause(t *testing.T) {
	r := tableOf(t, 8, plainX, `"groups": {"size": 2, "max_open": 3}`, trainByGroup)
	for _, c := range [][3]string{
		{"append", `{"x": [0, 1, 2]}`, "whole groups of 2"},
		{"append", `{"x": [0, 1], "_group": [0]}`, "_group"},
		{"append", `{"x": [0, 1, 2, 3, 4, 5, 6, 7]}`, "max_open"},
		{"append?version=1", `{"x": [0], "_group": [0]}`, "version"},
		{"open?n=4", "", "max_open"},
		{"open?n=-1", "", "n"},
		{"seal", `{"_id": [0]}`, "_id"},
		{"remove", `{"_id": [0], "_group": [0]}`, "_group"},
		{"update", `{"_id": [0], "_group": [1]}`, "_group"},
		{"expire", "", "below"},
	} {
		r.Refuse("table/t/"+c[0], c[1], fault.Invalid, c[2])
	}
	r.Expect("table/t/open", "", `{"_group": [0]}`)
}

func TestAConsumeSaysWhichGroupsAreOpenAndWhatTheSealedLack(t *testing.T) {
	r, clock := clocked(t, 8, xAndReward, `"groups": {"size": 2}`, trainByGroup)
	r.Do("table/t/open", "")
	clock.Advance(212 * time.Second)
	r.Do("table/t/open?n=2", "")
	r.Do("table/t/append", `{"x": [0, 1, 2, 3]}`)
	r.Refuse("table/t/consume?consumer=train&n=1", "", fault.NotReady, "3 groups are open, the oldest for 212 s; 2 are sealed and lack reward")
}

func TestAnOpenWaitsUntilAGroupIsFinished(t *testing.T) {
	r := tableOf(t, 8, plainX, `"groups": {"size": 2, "max_open": 1}`, trainByGroup)
	r.Do("table/t/append", `{"x": [0, 1]}`)
	r.Refuse("table/t/open", "", fault.NotReady, "max_open")
	r.Refuse("table/t/append", `{"x": [2, 3]}`, fault.NotReady, "max_open")
	open := r.Start("t", "table/t/open?"+waits, "")
	r.Do("table/t/consume?consumer=train&n=1", "")
	open.Expect(`{"_group": [1]}`)
}

func TestAHeldOpenDoesNotHoldUpTheRowsOfOpenGroups(t *testing.T) {
	r := tableOf(t, 8, plainX, `"groups": {"size": 2, "max_open": 1}`, trainByGroup)
	r.Do("table/t/open", "")
	whole := r.Start("t", "table/t/append?"+waits, `{"x": [2, 3]}`)
	r.Expect("table/t/append", `{"x": [0, 1], "_group": [0, 0]}`, `{"_id": [0, 1]}`)
	r.Do("table/t/consume?consumer=train&n=1", "")
	whole.Expect(`{"_id": [2, 3]}`)
}

func TestAnOpenThatDeadlocksWithAConsumeIsAConflict(t *testing.T) {
	r := tableOf(t, 8, plainX, `"groups": {"size": 2, "max_open": 3}`, trainByGroup)
	r.Do("table/t/append", `{"x": [0, 1, 2, 3]}`)
	r.Start("t", "table/t/consume?consumer=train&n=3&"+waits, "")
	r.Refuse("table/t/open?n=2&"+waits, "", fault.Conflict, "max_open")
}

func TestExpireAbortsAWaitingOpenUntilClear(t *testing.T) {
	r := tableOf(t, 8, plainX, `"groups": {"size": 2, "max_open": 1}`, trainByGroup)
	r.Do("table/t/open?version=5", "")
	open := r.Start("t", "table/t/open?version=3&"+waits, "")
	r.Do("table/t/expire?below=4", "")
	r.Refused(open.Err(), fault.Aborted, "3", "4")
	r.Refuse("table/t/append?version=3", `{"x": [0, 1]}`, fault.Aborted, "3", "4")
	r.Do("table/t/clear", "")
	r.Expect("table/t/open?version=3", "", `{"_group": [1]}`)
}

func TestAGroupInTheWayTimesOutThoughTheAppendStillWaits(t *testing.T) {
	r := tableOf(t, 4, plainX, `"groups": {"size": 3, "min": 1}`, trainByGroup)
	r.Do("table/t/open", "")
	r.Do("table/t/append", `{"x": [0], "_group": [0]}`)
	r.Do("table/t/append", `{"x": [1, 2, 3]}`)
	held := r.Send("table/t/append?"+waits, `{"x": [4, 5, 6]}`)
	r.Expect("table/t/consume?consumer=train&n=2&"+waits, "", `{"x": [0, 1, 2, 3]}`)
	held.Expect(`{"_id": [4, 5, 6]}`)
}

func TestAGroupOfALostTimelineIsUnknown(t *testing.T) {
	r, _ := graphtest.WithClock(t, devicetest.Device(t))
	journal := r.Restore()
	r.Make("table/t", definition(8, plainX, `"groups": {"size": 2}`))
	r.Do("table/t/open", "")
	kept := journal.Sets
	r.Expect("table/t/open", "", `{"_group": [1]}`)
	lost := r.Timeline("table/t")

	r, _ = graphtest.WithClock(t, devicetest.Device(t))
	r.Restore(kept...)
	r.Expect("table/t/open", "", `{"_group": [1]}`)
	r.Expect("table/t/append?epoch="+lost, `{"x": [5, 6], "_group": [0, 1]}`, `{"_id": [0, -1]}`)
	r.Expect("table/t/seal?epoch="+lost, `{"_group": [1]}`, `{"_found": [false]}`)
	r.Expect("table/t/remove?epoch="+lost, `{"_group": [1]}`, `{"_found": [false]}`)
	r.Expect("table/t/append?epoch="+r.Timeline("table/t"), `{"x": [7], "_group": [1]}`, `{"_id": [1]}`)
}

func TestAnAppendThatDeadlocksThroughAScorerOfGroupsIsAConflict(t *testing.T) {
	r := tableOf(t, 4, xAndReward, `"groups": {"size": 2}, "consumers": {"score": {"needs": [], "by": "group", "lease": "60s"}, "train": {}}`)
	r.Do("table/t/append", `{"x": [0, 1]}`)
	r.Do("table/t/ack?consumer=score", leases(r.Do("table/t/consume?consumer=score&n=1", ""), `, "reward": [0, 0]`))
	r.Do("table/t/open?n=2", "")
	r.Do("table/t/append", `{"x": [2, 3], "_group": [1, 2]}`)
	r.Start("t", "table/t/consume?consumer=score&n=1&"+waits, "")
	r.Start("t", "table/t/consume?consumer=train&n=3&"+waits, "")
	r.Refused(r.Send("table/t/append?"+waits, `{"x": [4], "_group": [1]}`).Err(), fault.Conflict, "train")
}

func TestAnOpenThatDeadlocksThroughTwoScorersIsAConflict(t *testing.T) {
	r := tableOf(t, 8, xAndReward+`, "ref": {"dtype": "float32", "late": true}`, `"groups": {"size": 2, "max_open": 1}`,
		`"consumers": {"ref": {"needs": [], "lease": "60s"}, "score": {"needs": ["ref"], "by": "group", "lease": "60s"}, "train": {}}`)
	r.Do("table/t/append", `{"x": [0, 1]}`)
	r.Do("table/t/ack?consumer=ref", leases(r.Do("table/t/consume?consumer=ref&n=1", ""), `, "ref": [0]`))
	for _, consume := range []string{"ref&n=2", "score&n=1", "train&n=1"} {
		r.Start("t", "table/t/consume?"+waits+"&consumer="+consume, "")
	}
	r.Refused(r.Send("table/t/open?"+waits, "").Err(), fault.Conflict, "max_open")
}
