package buffer_test

import (
	"slices"
	"testing"

	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

const (
	plainX     = `"x": {"dtype": "int32"}`
	xAndReward = plainX + `, "reward": {"dtype": "float32", "late": true}`
	raggedIDs  = `"ids": {"dtype": "int32", "ragged": "tokens"}`
	shortAxis  = `"ragged": {"tokens": {"capacity": 10, "max": 6}}`
)

// clocked returns a rig with the table "t", and its clock.
func clocked(t *testing.T, capacity int, fields string, options ...string) (*graphtest.Rig, *graphtest.Clock) {
	r, clock := graphtest.WithClock(t, devicetest.Device(t))
	r.Make("table/t", definition(capacity, fields, options...))
	return r, clock
}

func tableOf(t *testing.T, capacity int, fields string, options ...string) *graphtest.Rig {
	r, _ := clocked(t, capacity, fields, options...)
	return r
}

// runTensors sends tensors as safetensors would bring them, past the checks of the JSON decoder.
func runTensors(t *testing.T, r *graphtest.Rig, path string, inputs ...tensor.Tensor) error {
	p, request, err := r.Prepare(path, "")
	r.Check(err)
	request.Inputs = inputs
	result, err := p.Run(t.Context(), request)
	if err == nil {
		result.Release()
	}
	return err
}

func TestBadLengthsRefuseTheWholeBatchByName(t *testing.T) {
	r := tableOf(t, 8, raggedIDs+`, "logp": {"dtype": "float32", "ragged": "tokens"}`, shortAxis)
	for _, c := range []struct {
		ids, logp int
		lengths   []int64
		words     []string
	}{
		{3, 2, []int64{1, 2}, []string{"logp", "tokens"}},
		{3, 3, []int64{1, 1}, []string{"tokens"}},
		{3, 3, []int64{4, -1}, []string{"tokens", "-1"}},
		{8, 8, []int64{1, 7}, []string{"tokens", "ids", "7", "6"}},
		{3, 3, []int64{1 << 62, 1 << 62, 1 << 62, 1<<62 + 3}, []string{"tokens"}}, // whose sum wraps round to 3
		{3, 3, nil, []string{"_length.tokens"}},
	} {
		inputs := []tensor.Tensor{graphtest.Vector("ids", tensor.Int32, make([]int32, c.ids)), graphtest.Vector("logp", tensor.Float32, make([]float32, c.logp))}
		if c.lengths != nil {
			inputs = append(inputs, graphtest.Vector("_length.tokens", tensor.Int64, c.lengths))
		}
		r.Refused(runTensors(t, r, "table/t/append", inputs...), fault.Invalid, c.words...)
	}
	r.Match(r.Info("table/t"), `{"appended": 0}`)
}

func TestEachRowOfAStringMustBeUTF8(t *testing.T) {
	r := tableOf(t, 8, `"answer": {"dtype": "string"}`)
	r.Do("table/t/append", `{"answer": ["a", "b"]}`)
	lengths, ids := graphtest.Vector("_length.answer", tensor.Int64, []int64{1, 1}), graphtest.Vector("_id", tensor.Int64, []int64{0, 1})
	for _, text := range []string{"a\xff", "é"} { // the second is valid only as a whole
		answers := graphtest.Vector("answer", tensor.Uint8, []byte(text))
		r.Refused(runTensors(t, r, "table/t/append", answers, lengths), fault.Invalid, "answer", "UTF-8")
		r.Refused(runTensors(t, r, "table/t/update", answers, lengths, ids), fault.Invalid, "answer", "UTF-8")
	}
	if got := r.Do("table/t/scan", "").Strings("answer"); !slices.Equal(got, []string{"a", "b"}) {
		t.Errorf("the answers are %q", got)
	}
	r.Match(r.Info("table/t").Member("ragged").Member("answer"), `{"capacity": 2048, "max": 2048}`)
}

func TestAnUpdateKeepsEveryLength(t *testing.T) {
	r := tableOf(t, 8, raggedIDs, shortAxis)
	r.Do("table/t/append", `{"ids": [[1, 2], [3]]}`)
	r.Refuse("table/t/update", `{"_id": [0, 1], "ids": [[7, 8], [9, 9]]}`, fault.Invalid, "tokens", "length")
	r.Expect("table/t/update", `{"_id": [1, 5], "ids": [[4], [6, 6]]}`, `{"ids": [[3], []], "_length.tokens": [1, 0], "_found": [true, false]}`)
	r.Expect("table/t/scan", "", `{"ids": [[1, 2], [4]]}`)
}

func TestARemovedRowsStepsCountUntilTheRingPassesOverIt(t *testing.T) {
	r := tableOf(t, 8, raggedIDs, shortAxis)
	r.Do("table/t/append", `{"ids": [[1, 1], [2, 2, 2, 2, 2, 2], [3, 3]]}`)
	r.Do("table/t/remove", `{"_id": [1]}`)
	r.Do("table/t/append", `{"ids": [[4]]}`)
	r.Expect("table/t/scan", "", `{"_id": [2, 3]}`)
	r.Match(r.Info("table/t"), `{"evicted_early": 1}`)
}

func TestASampleNamesTheAxisThatKeepsTheTableSmall(t *testing.T) {
	r := tableOf(t, 8, raggedIDs, shortAxis, `"min_size": 4`)
	r.Do("table/t/append", `{"ids": [[1, 1, 1, 1], [2, 2, 2, 2], [3, 3, 3, 3], [4, 4, 4, 4]]}`)
	r.Refuse("table/t/sample?n=1", "", fault.NotReady, "ragged.tokens")
}

func TestAQueueWaitsForRoomOnItsAxis(t *testing.T) {
	r := tableOf(t, 8, raggedIDs, shortAxis, asQueue)
	r.Refuse("table/t/append", `{"ids": [[1, 1, 1, 1, 1, 1], [2, 2, 2, 2, 2]]}`, fault.Invalid, "tokens")
	r.Do("table/t/append", `{"ids": [[1, 1, 1, 1, 1, 1]]}`)
	r.Refuse("table/t/append", `{"ids": [[2, 2, 2, 2, 2]]}`, fault.NotReady, "tokens")
	held := r.Start("t", "table/t/append?"+waits, `{"ids": [[2, 2, 2, 2, 2]]}`)
	r.Do("table/t/sample?n=1", "")
	held.Expect(`{"_id": [1]}`)

	r.Start("t", "table/t/sample?n=2&"+waits, "")
	r.Refuse("table/t/append?"+waits, `{"ids": [[3, 3, 3, 3, 3, 3]]}`, fault.Conflict, "tokens", "capacity")
}

func TestRaggedFieldsHaveNoStepsAndNoFuture(t *testing.T) {
	r := tableOf(t, 8, raggedIDs+`, "terminated": {"dtype": "bool"}, "score": {"dtype": "float32", "late": true}`, shortAxis, `"episodes": {"truncated": ""}`)
	r.Refuse("table/t/sample?n=1&steps=ids:0:2", "", fault.Invalid, "ids", "ragged")
	r.Refuse("table/t/sample?n=1&future=ids", "", fault.Invalid, "ids", "ragged")
	r.Refuse("table/t/sample?n=1&future=score", "", fault.Invalid, "score", "late")
}

func TestASampleWaitsForLateFieldsAndNamesThem(t *testing.T) {
	r := tableOf(t, 8, xAndReward+`, "ref": {"dtype": "float32", "late": true}`)
	r.Do("table/t/append", `{"x": [5, 6]}`)
	r.Refuse("table/t/sample?n=1", "", fault.NotReady, "ref", "reward")
	waiting := r.Start("t", "table/t/sample?n=1&"+waits, "")
	r.Expect("table/t/update", `{"_id": [0, 1], "ref": [1, 2]}`, `{"ref": [0, 0], "_has.ref": [false, false]}`)
	r.Refuse("table/t/sample?n=1", "", fault.NotReady, "reward")
	r.Do("table/t/update", `{"_id": [1], "reward": [3]}`)
	waiting.Expect(`{"x": [6], "ref": [2], "reward": [3], "_has.reward": [true]}`)
}

func TestAReplyHasTheLengthsAndFlagsOfItsFieldsOnly(t *testing.T) {
	r := tableOf(t, 8, xAndReward+", "+raggedIDs, shortAxis)
	r.Do("table/t/append", `{"x": [5], "ids": [[1, 2]]}`)
	for fields, want := range map[string][2]bool{"x": {}, "ids": {true, false}, "_length.tokens": {true, false}, "reward": {false, true}, "_has.reward": {false, true}} {
		reply := r.Do("table/t/scan?fields="+fields, "")
		if got := [2]bool{reply["_length.tokens"] != nil, reply["_has.reward"] != nil}; got != want {
			t.Errorf("fields=%s gives %s", fields, reply)
		}
	}
	r.Refuse("table/t/update", `{"_id": [0], "reward": [1], "_has.reward": [false]}`, fault.Invalid, "_has.reward")
}
