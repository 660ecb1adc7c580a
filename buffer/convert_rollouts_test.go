package buffer_test

import (
	"context"
	"fmt"
	"log/slog"
	"reflect"
	"testing"
	"time"

	"github.com/go-json-experiment/json"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// altering is a rig with a table "t", a journal, and a clock that the test moves.
type altering struct {
	*graphtest.Rig
	t     *testing.T
	clock graphtest.Clock
}

// newAltering makes a table of 8 rows. When the test ends, a replay of its journal must give the same table.
func newAltering(t *testing.T, fields, keys string) *altering {
	a := &altering{t: t}
	newRig := func() *graphtest.Rig {
		return graphtest.Of(t, graph.Config{Host: host.New(0), Clock: &a.clock, Logger: slog.New(slog.DiscardHandler)})
	}
	a.Rig = newRig()
	journal, restarted := a.Restore(), newRig()
	a.Make("table/t", fmt.Sprintf(`{"capacity": 8, "fields": {%s}, %s}`, fields, keys))
	t.Cleanup(func() {
		restarted.Restore(journal.Sets...)
		if got, want := contentsOf(restarted), contentsOf(a.Rig); !reflect.DeepEqual(got, want) {
			t.Errorf("after a restart the table is %s, want %s", got, want)
		}
	})
	return a
}

func contentsOf(r *graphtest.Rig) []graphtest.Reply {
	info := r.Info("table/t")
	delete(info, "timeline")
	return []graphtest.Reply{info, r.Do("table/t/scan", "")}
}

func (a *altering) copyTo(name, patch string) error {
	return a.Copy(context.Background(), graph.CopyRequest{From: "t", To: name, Patch: []byte(patch)})
}

func (a *altering) alter(patch string) { a.t.Helper(); a.Check(a.copyTo("t", patch)) }

// conflict checks that an alter is refused, and changes nothing.
func (a *altering) conflict(patch string, words ...string) {
	a.t.Helper()
	before := contentsOf(a.Rig)
	if a.Refused(a.copyTo("t", patch), fault.Conflict, words...); !reflect.DeepEqual(contentsOf(a.Rig), before) {
		a.t.Fatalf("the table was %s, and is %s", before, contentsOf(a.Rig))
	}
}

// figures compares some members of an object in a table's description.
func (a *altering) figures(table, want string, path ...string) {
	a.t.Helper()
	object := a.Info("table/" + table)
	for _, name := range path {
		text := object[name]
		object = nil
		a.Check(json.Unmarshal(text, &object))
	}
	a.Match(object, want)
}

func leaseOf(reply graphtest.Reply) string {
	return fmt.Sprintf(`{"_id": %s, "_lease": %s}`, reply["_id"], reply["_lease"])
}

const (
	onlyX     = `"x": {"dtype": "int32"}`
	onlyIDs   = `"ids": {"dtype": "int32", "ragged": "tokens"}`
	tenTokens = `"ragged": {"tokens": {"capacity": 10}}`
	fourRows  = `{"ids": [[1, 2], [3, 4, 5], [], [6, 7]]}`
)

func TestAnAlterNeverLosesARowThatAConsumerHolds(t *testing.T) {
	a := newAltering(t, onlyIDs, tenTokens+`, "consumers": {"c": {"lease": "1m"}, "idle": {"hold": false}}`)
	a.Do("table/t/append", fourRows)
	first := leaseOf(a.Do("table/t/consume?consumer=c&n=1", ""))
	a.conflict(`{"capacity": 3, `+tenTokens+`}`, "row 0", `consumer "c"`, "takes a capacity of 4")
	const smallAxis = `{"ragged": {"tokens": {"capacity": 6}}}`
	a.conflict(smallAxis, "row 0", `capacity of 7 on the axis "tokens"`)
	a.Refused(a.copyTo("axis", smallAxis), fault.Conflict, "row 0")
	a.Check(a.copyTo("newest", `{"capacity": 3, `+tenTokens+`}`))
	a.figures("newest", `{"available": 3, "leased": 0}`, "consumers", "c")

	a.Do("table/t/ack?consumer=c", first)
	a.alter(smallAxis)
	a.Expect("table/t/scan", "", `{"_id": [1, 2, 3], "ids": [[3, 4, 5], [], [6, 7]]}`)
	a.alter(`{"capacity": 1, "consumers": {"c": {"lease": "1m", "hold": false}}, ` + tenTokens + `}`)
	a.Expect("table/t/consume?consumer=c&n=1", "", `{"ids": [[6, 7]]}`)
}

func TestASmallerPoolKeepsItsRowsProgress(t *testing.T) {
	a := newAltering(t, lateReward, `"evict": "lowest", "consumers": {"c": {"needs": [], "order": "newest", "hold": false}}`)
	a.Do("table/t/append", `{"x": [0, 1, 2, 3], "_priority": [9, 8, 1, 7]}`)
	a.Do("table/t/update", `{"_id": 1, "reward": 5}`)
	a.Expect("table/t/consume?consumer=c&n=1", "", `{"x": [3]}`)
	a.alter(`{"capacity": 3}`)
	a.Expect("table/t/consume?consumer=c&n=3&at_least=1", "", `{"x": [1, 0], "reward": [5, 0], "_has.reward": [true, false]}`)
	a.Do("table/t/update", `{"_id": 3, "reward": 6}`)
	const required = `"fields": {` + onlyX + `, "reward": {"dtype": "float32"}}}`
	a.conflict(`{"capacity": 2, `+required, "row 0 lacks reward")
	a.Do("table/t/update", `{"_id": 0, "_priority": 0}`)
	a.alter(`{"capacity": 2, ` + required)
	a.Expect("table/t/scan", "", `{"reward": [5, 6]}`)
}

func TestAnAxisIsRefusedWhereRowsWouldBeCutOrNeverDelivered(t *testing.T) {
	a := newAltering(t, onlyIDs, tenTokens+`, "sampler": {"kind": "fifo"}`)
	a.Do("table/t/append", fourRows)
	a.conflict(`{"ragged": {"tokens": {"capacity": 6}}}`, "delivered", `capacity of 7 on the axis "tokens"`)
	a.conflict(`{"ragged": {"tokens": {"capacity": 10, "max": 2}}}`, "row 1 has 3 steps")
	a.Refused(a.copyTo("c", `{"ragged": {"tokens": {"capacity": 1}}}`), fault.Conflict, "row 3 has 2 steps")
	const note = `{"fields": {` + onlyIDs + `, "note": {"dtype": "string", "default": "abc"}, "a": {"dtype": "int8", "ragged": "new", "default": 1}},
		"ragged": {"tokens": {"capacity": 7}, "new": {"capacity": 1}, "note": {"capacity": %d}}}`
	a.conflict(fmt.Sprintf(note, 11), `the axis "note"`, "capacity of 24")
	a.alter(fmt.Sprintf(note, 12))
	a.Expect("table/t/sample?n=2", "", `{"ids": [[1, 2], [3, 4, 5]], "_length.note": [3, 3], "a": [[], []]}`)
}

func TestFieldsBecomeLateAndRequired(t *testing.T) {
	a := newAltering(t, onlyIDs+", "+lateReward, tenTokens+`, "consumers": {"c": {}}`)
	a.Do("table/t/append", `{"x": [1, 2], "ids": [[1], [2, 3]]}`)
	a.Do("table/t/update", `{"_id": 0, "reward": 5}`)
	const others = `{"fields": {` + onlyIDs + `, "x": {"dtype": "int32", "late": true}, "ref": {"dtype": "int8", "ragged": "tokens", "late": true}, `
	a.conflict(others+`"reward": {"dtype": "float32"}}}`, "row 1 lacks reward")
	a.conflict(others+`"reward": {"dtype": "float32", "default": 0}}}`, "row 1 lacks reward")
	a.Do("table/t/update", `{"_id": 1, "reward": 6}`)
	a.alter(others + `"reward": {"dtype": "float32"}}}`)
	a.Expect("table/t/scan", "", `{"reward": [5, 6], "x": [1, 2], "_has.x": [true, true], "ref": [[0], [0, 0]], "_has.ref": [false, false]}`)
	a.Refuse("table/t/consume?consumer=c&n=1", "", fault.NotReady, "ref")
	a.Do("table/t/update", `{"_id": [1], "ref": [[7, 8]]}`)
	a.Expect("table/t/consume?consumer=c&n=1", "", `{"_id": [1], "ref": [[7, 8]]}`)
}

func TestALeasesTimeStartsAgainAtAnAlterAndItStillRunsOut(t *testing.T) {
	a := newAltering(t, onlyX, `"groups": {"size": 2, "timeout": "1m"}, "consumers": {"c": {"lease": "1m"}}`)
	a.Do("table/t/open?n=2", "")
	a.Do("table/t/append", `{"x": [1, 2], "_group": [0, 0]}`)
	held := leaseOf(a.Do("table/t/consume?consumer=c&n=1", ""))
	a.Do("table/t/consume?consumer=c&n=1", "")
	a.clock.Advance(50 * time.Second)
	a.alter(`{"capacity": 9}`)
	a.clock.Advance(59 * time.Second)
	a.figures("t", `{"leased": 2}`, "consumers", "c")
	a.figures("t", `{"open": 1, "sealed": 1}`, "groups")
	a.Expect("table/t/ack?consumer=c", held, `{"_found": [true]}`)
	a.clock.Advance(time.Second)
	a.figures("t", `{"leased": 0, "available": 1, "expired": 1, "finished": 1}`, "consumers", "c")
	a.figures("t", `{"open": 0, "dropped": 1}`, "groups")
}

func TestLeasesReachNeitherACopyNorARestoredTableAndCostNoAttempt(t *testing.T) {
	a := newAltering(t, onlyX, `"groups": {"size": 2}, "consumers": {"rows": {"lease": "1m", "attempts": 1}, "whole": {"by": "group", "lease": "1m"}}`)
	a.Do("table/t/open?n=3", "")
	a.Do("table/t/append", `{"x": [0, 1, 2], "_group": [0, 0, 1]}`)
	held := map[string]string{"whole": leaseOf(a.Do("table/t/consume?consumer=whole&n=1", ""))}
	a.clock.Advance(time.Minute) // so that one lease has expired, and could still be used
	held["rows"] = leaseOf(a.Do("table/t/consume?consumer=rows&n=2", ""))
	a.Check(a.copyTo("c", ""))
	a.figures("c", `{"open": 2, "sealed": 1, "dropped": 0}`, "groups")
	a.figures("t", `{"leased": 2}`, "consumers", "rows")
	a.Check(a.RestoreCheckpoint(a.TakeCheckpoint(&graph.Selection{Tables: []string{"t"}}), graph.RestoreOptions{Replace: true}))
	a.figures("t", `{"open": 0, "sealed": 1, "live": 1, "dropped": 2}`, "groups")
	a.figures("t", `{"incomplete": 1, "attempts": 0}`, "dropped")
	for _, table := range []string{"c", "t"} {
		for consumer, lease := range held {
			a.Expect("table/"+table+"/ack?consumer="+consumer, lease, `{"_found": [false, false]}`)
		}
		a.Expect("table/"+table+"/consume?consumer=rows&n=2", "", `{"_id": [0, 1]}`)
		a.Expect("table/"+table+"/consume?consumer=whole&n=1", "", `{"_id": [0, 1]}`)
	}
}

func TestAConsumerKeepsItsProgressUnderAnotherDefinition(t *testing.T) {
	const leased = `{"lease": "1m", "attempts": 3}`
	a := newAltering(t, onlyX, fmt.Sprintf(`"groups": {"size": 2}, "consumers": {"more": {}, "unit": {}, "unleased": %s, "strict": %[1]s}`, leased))
	a.Do("table/t/append", `{"x": [1, 2]}`)
	a.Do("table/t/consume?consumer=more&n=1", "")
	a.Do("table/t/consume?consumer=unit&n=2", "")
	a.Do("table/t/consume?consumer=unleased&n=2", "")
	a.Do("table/t/release?consumer=strict&failed=true", leaseOf(a.Do("table/t/consume?consumer=strict&n=1", "")))
	a.alter(`{"consumers": {"more": {"passes": 2}, "unit": {"by": "group"}, "unleased": {}, "strict": {"lease": "1m", "attempts": 1}, "new": {}}}`)
	for query, want := range map[string]string{"more&n=2": "[1, 0]", "unit&n=1": "[0, 1]", "unleased&n=2": "[0, 1]", "new&n=2": "[0, 1]"} {
		a.Expect("table/t/consume?consumer="+query, "", `{"_id": `+want+`}`)
	}
	last := a.Do("table/t/consume?consumer=strict&n=1", "") // row 0 has one more attempt, and is then counted
	a.Match(last, `{"_id": [0]}`)
	a.Do("table/t/release?consumer=strict&failed=true", leaseOf(last))
	a.figures("t", `{"attempts": 1}`, "dropped")
}

func TestGroupsGoOnUnderAnotherDefinition(t *testing.T) {
	a := newAltering(t, onlyX, `"groups": {"size": 3, "min": 1}, "consumers": {"c": {"by": "group"}}`)
	a.Do("table/t/open?n=4&version=5", "")
	a.Do("table/t/expire?below=4", "")
	a.Do("table/t/append", `{"x": [0, 1, 2, 3], "_group": [0, 1, 1, 2]}`)
	a.Do("table/t/seal", `{"_group": 0}`)
	a.conflict(`{"groups": {"size": 1}}`, "group 1 has 2 rows")
	a.conflict(`{"groups": {"size": 3, "min": 2}}`, "group 0 is live", "min of 2")
	a.Expect("table/t/consume?consumer=c&n=1", "", `{"_group": [0]}`)
	a.conflict(`{"capacity": 2, "groups": {"size": 2, "min": 1}, "consumers": null}`, "row 1", "group, 1, is live")

	a.alter(`{"groups": {"size": 2, "max_open": 1}}`) // group 0 is spent and short, and group 1 is full
	a.figures("t", `{"open": 2, "sealed": 1, "live": 3, "dropped": 0}`, "groups")
	a.Refuse("table/t/open?version=5", "", fault.NotReady, "max_open")
	a.Refuse("table/t/open?version=3", "", fault.Aborted, "below version 4")
	a.Expect("table/t/append", `{"x": [4, 5], "_group": [2, 1]}`, `{"_id": [4, -1]}`)
	a.Expect("table/t/consume?consumer=c&n=2&at_least=1", "", `{"x": [1, 2, 3, 4], "_version": [5, 5, 5, 5]}`)
	a.Do("table/t/remove", `{"_group": 3}`)
	a.Expect("table/t/open?version=5", "", `{"_group": [4]}`)

	a.alter(`{"capacity": 3}`) // the ring has passed one row of group 1
	a.Expect("table/t/scan", "", `{"_group": [2, 2]}`)
	a.figures("t", `{"incomplete": 0}`, "dropped")
	a.alter(`{"groups": null, "consumers": null}`)
	a.conflict(`{"groups": {"size": 2}}`, "2 rows would be in no group")
	a.Do("table/t/clear", "")
	a.alter(`{"groups": {"size": 2}}`)
	a.Expect("table/t/append", `{"x": [6, 7]}`, `{"_id": [5, 6]}`)
}

func TestGroupsThatWouldHaveNoRoomAreRefused(t *testing.T) {
	a := newAltering(t, onlyX, `"groups": {"size": 8}`)
	a.Do("table/t/open?n=4", "")
	a.conflict(`{"groups": {"size": 8, "max_open": 1}}`, "4 groups are open")
}

func TestACopyKnowsTheGroupsOfEveryTimelineOfItsOriginal(t *testing.T) {
	before := graphtest.New(t)
	journal := before.Restore()
	before.Make("table/t", `{"capacity": 8, "fields": {`+onlyX+`}, "groups": {"size": 2}}`)
	before.Do("table/t/append", `{"x": [0, 1]}`)
	r := graphtest.New(t)
	r.Restore(journal.Sets...)
	r.Expect("table/t/open", "", `{"_group": [1]}`)
	r.Check(r.Copy(t.Context(), graph.CopyRequest{From: "t", To: "c"}))
	r.Expect("table/c/append?epoch="+r.Timeline("table/c"), `{"x": 2, "_group": 1}`, `{"_id": [2]}`)
}
