package buffer_test

import (
	"fmt"
	"testing"

	"github.com/replayring/replayring/internal/fault"
)

const (
	consumeTwo = `{"id": "b", "op": "consume", "table": "t", "consumer": "c", "n": 2}`
	appendOne  = `{"id": "a", "op": "append", "table": "t", "in": {"x": [9]}}`
)

func graphOf(first, second, output string) string {
	return `{"nodes": [` + first + `, ` + second + `], "outputs": {"out": "` + output + `"}}`
}

func TestAGraphThatBringsSomeOfItsRowsWakesForTheRest(t *testing.T) {
	r := tableOf(t, 4, plainX, `"consumers": {"c": {}}`)
	r.Make("graph/g", graphOf(appendOne, consumeTwo, "b.x"))
	waiting := r.Start("t", "graph/g/run?"+waits, "")
	r.Do("table/t/append", `{"x": [1]}`)
	waiting.Expect(`{"out": [1, 9]}`)
}

func TestAGraphThatMakesRoomGoesBeforeHeldAppends(t *testing.T) {
	r := tableOf(t, 4, plainX, `"consumers": {"c": {}}`)
	r.Make("graph/g", graphOf(consumeTwo, appendOne, "a._id"))
	r.Do("table/t/append", `{"x": [0, 1, 2, 3]}`)
	held := r.Start("t", "table/t/append?"+waits, `{"x": [4]}`)
	r.Expect("graph/g/run", "", `{"out": [4]}`)
	held.Expect(`{"_id": [5]}`)
}

func TestAGraphsEarlierConsumesCountTowardsADeadlock(t *testing.T) {
	r := tableOf(t, 4, plainX, `"consumers": {"c": {}}`)
	r.Make("graph/g", graphOf(`{"id": "first", "op": "consume", "table": "t", "consumer": "c", "n": 2}`, consumeTwo, "b.x"))
	r.Do("table/t/append", `{"x": [0, 1, 2]}`)
	waiting := r.Start("t", "graph/g/run?"+waits, "")
	r.Refuse("table/t/append?"+waits, `{"x": [3, 4]}`, fault.Conflict, "consume of 4 rows", "capacity of 5")
	r.Do("table/t/append", `{"x": [3]}`)
	waiting.Expect(`{"out": [2, 3]}`)
}

func TestAnAppendDeadlocksWithAGraphThatWouldAckItsRow(t *testing.T) {
	r := tableOf(t, 2, plainX, `"consumers": {"c": {"lease": "1h"}}`)
	r.Make("graph/g", `{"inputs": {"_id": {"dtype": "int64", "shape": [-1]}, "_lease": {"dtype": "int64", "shape": [-1]}}, "nodes": [
		{"id": "a", "op": "ack", "table": "t", "consumer": "c", "in": {"_id": "_id", "_lease": "_lease"}}, `+consumeTwo+`], "outputs": {}}`)
	r.Do("table/t/append", `{"x": [0, 1]}`)
	lease := int64(r.Do("table/t/consume?consumer=c&n=2", "").Numbers("_lease")[0])
	r.Start("t", "graph/g/run?"+waits, fmt.Sprintf(`{"_id": [0, 1], "_lease": [%d, %[1]d]}`, lease))
	r.Refuse("table/t/append?"+waits, `{"x": [2]}`, fault.Conflict, "capacity of 4")
}

func TestAGraphThatOpensMoreThanMaxOpenIsInvalid(t *testing.T) {
	r := tableOf(t, 8, plainX, `"groups": {"size": 2, "max_open": 2}`)
	r.Make("graph/g", graphOf(`{"id": "a", "op": "open", "table": "t", "n": 2}`, `{"id": "b", "op": "open", "table": "t"}`, "b._group"))
	r.Refuse("graph/g/run?"+waits, "", fault.Invalid, "3 groups", "max_open")
}

func TestRowsForAnOpenGroupPassAHeldAppend(t *testing.T) {
	r := tableOf(t, 6, plainX, `"groups": {"size": 2}`, trainByGroup)
	r.Do("table/t/append", `{"x": [0, 1]}`)
	r.Do("table/t/open", "")
	r.Do("table/t/append", `{"x": [2], "_group": [1]}`)
	held := r.Start("t", "table/t/append?"+waits, `{"x": [4, 5, 6, 7]}`)
	r.Expect("table/t/append", `{"x": [3], "_group": [1]}`, `{"_id": [3]}`)
	r.Expect("table/t/consume?consumer=train&n=2", "", `{"x": [0, 1, 2, 3]}`)
	held.Expect(`{"_id": [4, 5, 6, 7]}`)
	r.Refuse("table/t/remove", `{"_group": [false, true]}`, fault.Invalid, "booleans")
}

func TestAWindowsAckWritesOnlyItsOwnRows(t *testing.T) {
	r := tableOf(t, 8, plainX, `"episodes": {"terminated": "", "truncated": ""}`, `"sequence": {"length": 3}`,
		`"consumers": {"c": {"lease": "1h", "stride": 3}}`)
	r.Do("table/t/append", `{"x": [0, 1, 2, 3, 4], "_stream": [0, 0, 0, 0, 0]}`)
	r.Refuse("table/t/consume?consumer=c&n=3", "", fault.Invalid, "2 windows")
	lease := int64(r.Do("table/t/consume?consumer=c&n=1", "").Numbers("_lease")[0])
	ack := func(ids string) string {
		return fmt.Sprintf(`{"_id": [%s], "_lease": [%d], "x": [[7, 7, 7]]}`, ids, lease)
	}
	r.Refuse("table/t/ack?consumer=c", ack("[0, 3, 4]"), fault.Invalid, "row 3")
	r.Expect("table/t/ack?consumer=c", ack("[0, 1, 2]"), `{"_found": [true]}`)
	r.Expect("table/t/scan", "", `{"x": [7, 7, 7, 3, 4]}`)
}
