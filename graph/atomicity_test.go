package graph_test

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

// busyNodes touch every kind of state, on two devices.
var busyNodes = []string{
	`{"id": "taken", "op": "sample", "table": "queue", "n": 2}`,
	`{"id": "scale", "op": "read", "variable": "scale"}`,
	`{"id": "scaled", "op": "mul", "in": ["taken.x", "scale"]}`,
	`{"id": "added", "op": "append", "table": "ranked", "in": {"x": "scaled", "_priority": [50, 60]}}`,
	`{"id": "batch", "op": "sample", "table": "ranked", "n": 3, "seed": 1}`,
	`{"id": "was", "op": "update", "table": "ranked", "in": {"_id": "batch._id", "x": [7, 8, 9], "_priority": "batch.x"}}`,
	`{"id": "steps", "op": "append", "table": "windows", "in": {"f": [[3, 4], [4, 5], [9, 9]], "end": [false, true, false], "_stream": 1}}`,
	`{"id": "count", "op": "assign_add", "variable": "count", "in": [1]}`,
	`{"id": "w", "op": "while", "state": {"i": 0},
		"test": {"nodes": [{"id": "more", "op": "lt", "in": ["w.i", 2]}], "outputs": {"continue": "more"}},
		"body": {"nodes": [{"id": "back", "op": "append", "table": "queue", "in": {"x": "scaled"}}, {"id": "next", "op": "add", "in": ["w.i", 1]}],
			"outputs": {"i": "next"}}}`,
	`{"id": "copied", "op": "append", "table": "onHost", "in": {"x": "was.x"}}`,
	`{"id": "total", "op": "reduce_sum", "in": ["was.x"]}`,
	`{"id": "set", "op": "assign", "variable": "scale", "in": ["total"]}`,
}

func busyGraph(nodes []string) string {
	return `{"nodes": [` + strings.Join(nodes, ",") + `], "outputs": {"x": "batch.x", "old": "set.old"}}`
}

func busyRig(t *testing.T) (*graphtest.Rig, *devicetest.Faulty, *graphtest.Journal) {
	gpu := devicetest.NewFaulty(devicetest.Device(t))
	r := graphtest.On(t, gpu, graph.Limits{})
	journal := r.Restore()
	makeBusy(r)
	return r, gpu, journal
}

func makeBusy(r *graphtest.Rig) {
	x := `"fields": {"x": {"dtype": "float32"}}`
	r.Make("table/queue", `{"capacity": 5, `+x+`, "sampler": {"kind": "fifo"}}`)
	r.Make("table/ranked", `{"capacity": 3, `+x+`, "sampler": {"kind": "prioritized"}, "rate_limit": {"samples_per_insert": 3, "tolerance": 1e6}}`)
	r.Make("table/onHost", `{"capacity": 3, `+x+`, "device": "cpu"}`)
	r.Make("table/windows", `{"capacity": 4, "fields": {"f": {"dtype": "uint8", "shape": [2]}, "end": {"dtype": "bool"}},
		"episodes": {"terminated": "end", "truncated": ""}, "sequence": {"length": 2}, "frames": {"fields": ["f"], "stack": 2, "capacity": 6}}`)
	r.Make("variable/scale", `{"dtype": "float32", "value": 2}`)
	r.Make("variable/count", `{"dtype": "int64", "device": "cpu"}`)
	for _, name := range []string{"queue", "ranked", "onHost"} {
		r.Do("table/"+name+"/append", `{"x": [1, 2, 3]}`)
	}
	r.Do("table/windows/append", `{"f": [[0, 1], [1, 2], [2, 3]], "end": [0, 0, 0], "_stream": [1, 1, 1]}`)
	r.Make("graph/busy", busyGraph(busyNodes))
}

// everything returns all that can be seen of the state without changing it.
func everything(r *graphtest.Rig) (state []graphtest.Reply) {
	for _, name := range r.Names(graph.Table) {
		info := r.Info("table/" + name)
		delete(info, "epoch")
		delete(info, "timeline")
		state = append(state, info, r.Do("table/"+name+"/scan", ""))
	}
	for _, name := range r.Names(graph.Variable) {
		state = append(state, r.Do("variable/"+name+"/get", ""))
	}
	return state
}

func expectState(t *testing.T, r *graphtest.Rig, want []graphtest.Reply, when any) {
	t.Helper()
	if got := everything(r); !reflect.DeepEqual(got, want) {
		t.Fatalf("%v: the state is\n%s\nwant\n%s", when, got, want)
	}
}

// afterOneRun is the state of a rig that nothing has failed in, after a run and then a row without a priority.
func afterOneRun(r *graphtest.Rig) []graphtest.Reply {
	r.Do("table/ranked/append", `{"x": 0}`)
	return append(everything(r), r.Do("table/windows/sample?n=9&seed=1", ""))
}

func expectNoTrace(t *testing.T, r *graphtest.Rig) {
	t.Helper()
	clean, _, _ := busyRig(t)
	clean.Do("graph/busy/run", "")
	if got, want := afterOneRun(r), afterOneRun(clean); !reflect.DeepEqual(got, want) {
		t.Fatalf("after the failures a run leaves\n%s\nwant\n%s", got, want)
	}
}

func TestARunThatFailsAtAnyNodeLeavesNoEffect(t *testing.T) {
	r, _, journal := busyRig(t)
	before := everything(r)
	for i := range len(busyNodes) + 1 {
		name := fmt.Sprint("graph/fails", i)
		r.Make(name, busyGraph(slices.Insert(slices.Clone(busyNodes), i, `{"id": "fail", "op": "check", "in": [false], "message": "on purpose"}`)))
		recorded := len(journal.Sets)
		r.Refuse(name+"/run", "", fault.Aborted, "on purpose")
		if expectState(t, r, before, name); len(journal.Sets) != recorded {
			t.Fatalf("%s was journaled", name)
		}
	}
	journal.Refusal = fault.OutOfSpace
	r.Refuse("graph/busy/run", "", fault.OutOfSpace)
	journal.Refusal = nil
	expectState(t, r, before, "a refusal by the journal")
	r.Do("graph/busy/run", "")
	expectNoTrace(t, r)
}

func TestARunThatFailsAtAnyDeviceCallLeavesNoEffect(t *testing.T) {
	r, gpu, _ := busyRig(t)
	failEachDeviceCall(t, r, gpu, "taken", "scaled", "added", "batch", "was", "steps", "w", "copied", "total")

	// With no journal, the last write to the GPU saves nothing for an undo.
	r = graphtest.On(t, gpu, graph.Limits{})
	makeBusy(r)
	failEachDeviceCall(t, r, gpu, "taken", "scaled", "batch", "was", "steps", "copied", "total")
}

func failEachDeviceCall(t *testing.T, r *graphtest.Rig, gpu *devicetest.Faulty, nodesThatCall ...string) {
	before, failedNodes := everything(r), map[string]bool{}
	for call := 1; ; call++ {
		gpu.FailAfter(call)
		_, err := r.Try(context.Background(), "graph/busy/run", "")
		fired := gpu.Fired()
		gpu.FailAfter(0)
		if !fired {
			r.Check(err)
			break
		}
		if !errors.Is(err, devicetest.ErrInjected) {
			t.Fatalf("call %d: got %v", call, err)
		}
		node, _, _ := strings.Cut(err.Error(), ":")
		failedNodes[node] = true
		expectState(t, r, before, err)
	}
	for _, id := range nodesThatCall {
		if !failedNodes[`node "`+id+`"`] {
			t.Errorf("node %s never failed; those that did: %v", id, failedNodes)
		}
	}
	expectNoTrace(t, r)
}

func TestADeviceFaultOrAFailedSyncStopsTheEngine(t *testing.T) {
	for _, cause := range []string{"illegal address", "input/output error"} {
		r, gpu, journal := busyRig(t)
		waiting := r.Start("queue", "table/queue/sample?n=5&timeout=5m", "")
		if cause == "illegal address" {
			gpu.Break(errors.New(cause))
		} else {
			journal.SyncFailure = errors.New(cause)
		}
		r.Refuse("table/ranked/append", `{"x": 1}`, fault.Unavailable, cause)
		<-r.Stopped()
		r.Refuse("table/onHost/scan", "", fault.Unavailable, cause)
		r.Refused(waiting.Err(), fault.Unavailable, cause)
	}
}

func TestValuesStayOnTheirDevice(t *testing.T) {
	gpu := devicetest.NewFaulty(devicetest.Device(t))
	r := graphtest.On(t, gpu, graph.Limits{})
	for _, name := range []string{"from", "to"} {
		r.Make("table/"+name, `{"capacity": 64, "fields": {"x": {"dtype": "float32", "shape": [64]}}}`)
	}
	r.Make("variable/weights", `{"dtype": "float32", "shape": [64, 64]}`)
	r.Do("table/from/append", `{"x": [`+strings.Repeat("1,", 63)+`1]}`)
	r.Make("graph/g", `{"nodes": [
		{"id": "b", "op": "sample", "table": "from", "n": 64}, {"id": "w", "op": "assign_add", "variable": "weights", "in": ["b.x"]},
		{"id": "product", "op": "matmul", "in": ["b.x", "w.new"]}, {"id": "half", "op": "cast", "in": ["product"], "dtype": "float16"},
		{"id": "big", "op": "gt", "in": ["half", 1]}, {"id": "picked", "op": "where", "in": ["big", "product", 0]},
		{"id": "some", "op": "take", "in": ["picked", [0, 1]]}, {"id": "joined", "op": "concat", "in": ["some", "picked"]},
		{"id": "kept", "op": "append", "table": "to", "in": {"x": "joined"}}, {"id": "mean", "op": "reduce_mean", "in": ["joined"]}],
		"outputs": {"mean": "mean"}}`)
	before := gpu.Downloaded()
	r.Expect("graph/g/run", "", `{"mean": 64}`)
	if bytes := gpu.Downloaded() - before; bytes != 4 {
		t.Errorf("%d bytes came back from the device, want the 4 of the output", bytes)
	}
}

func counting(limit int, nodes string) string {
	return fmt.Sprintf(`{"nodes": [{"id": "w", "op": "while", "state": {"i": 0},
		"test": {"nodes": [{"id": "more", "op": "lt", "in": ["w.i", %d]}], "outputs": {"continue": "more"}},
		"body": {"nodes": [{"id": "bump", "op": "assign_add", "variable": "v", "in": [1]}, %s {"id": "next", "op": "add", "in": ["w.i", 1]}],
			"outputs": {"i": "next"}}}]}`, limit, nodes)
}

func TestARunPastALimitIsStoppedAndUndone(t *testing.T) {
	keepAll := `{"id": "kept", "op": "append", "table": "t", "in": {"x": "bump.new"}},`
	for words, limits := range map[string]graph.Limits{
		"100 loop iterations": {Iterations: 100}, "longer than its limit": {RunTime: time.Nanosecond}, "working memory": {WorkingBytes: 1 << 16},
	} {
		r := graphtest.On(t, devicetest.Device(t), limits)
		r.Make("variable/v", `{"dtype": "int32", "shape": [1024]}`)
		r.Make("table/t", `{"capacity": 2, "fields": {"x": {"dtype": "int32", "shape": [1024]}}}`)
		r.Make("graph/g", counting(101, keepAll))
		before := everything(r)
		r.Refuse("graph/g/run", "", fault.TooLarge, words)
		expectState(t, r, before, words)
	}
}

func TestALoopReusesItsMemory(t *testing.T) {
	r := graphtest.On(t, devicetest.Device(t), graph.Limits{WorkingBytes: 1 << 16, RunTime: time.Hour})
	r.Make("variable/v", `{"dtype": "int32", "shape": [1024]}`)
	r.Make("graph/g", counting(200, `{"id": "twice", "op": "mul", "in": ["bump.old", 2]},`))
	r.Do("graph/g/run", "")
	if values := slices.Compact(r.Do("variable/v/get", "").Numbers("value")); !slices.Equal(values, []float64{200}) {
		t.Errorf("the variable holds %v, want all 200", values)
	}
}

func TestAReplyPastTheLimitTakesNothing(t *testing.T) {
	r := graphtest.On(t, devicetest.Device(t), graph.Limits{ReplyBytes: 64, WorkingBytes: 1 << 20})
	r.Make("table/q", `{"capacity": 8, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "fifo"}}`)
	r.Do("table/q/append", `{"x": [1, 2, 3, 4]}`)
	r.Refuse("table/q/sample?n=4", "", fault.TooLarge, "the limit is 64")
	r.Expect("table/q/sample?n=1", "", `{"x": [1]}`)
}

func TestAWaitingRunHoldsNoLockAndAppliesOnce(t *testing.T) {
	r := graphtest.New(t)
	r.Make("variable/runs", `{"dtype": "int64"}`)
	r.Make("variable/wanted", `{"dtype": "int64", "value": 3}`)
	r.Make("table/q", `{"capacity": 8, "fields": {"x": {"dtype": "int64"}}, "sampler": {"kind": "fifo"}}`)
	r.Make("graph/g", `{"nodes": [{"id": "run", "op": "assign_add", "variable": "runs", "in": [1]}, {"id": "n", "op": "read", "variable": "wanted"},
		{"id": "b", "op": "sample", "table": "q", "n": "n"}], "outputs": {"x": "b.x"}}`)
	gone := r.Start("q", "graph/g/run?timeout=5m", "")
	waiting := r.Start("q", "graph/g/run?timeout=5m", "")
	gone.Cancel()
	r.Refused(gone.Err(), fault.Unavailable)
	r.Do("table/q/append", `{"x": [1, 2]}`)
	r.Expect("variable/runs/get", "", `{"value": 0, "_version": 0}`)
	r.Do("variable/wanted/assign", `{"value": 2}`) // a change to anything that it names wakes it
	waiting.Expect(`{"x": [1, 2]}`)
	r.Expect("variable/runs/get", "", `{"value": 1, "_version": 1}`)
}

func TestARunWhoseClientHasGoneChangesNothing(t *testing.T) {
	r, _, _ := busyRig(t)
	before := everything(r)
	ctx, cancel := context.WithCancel(context.Background())
	cancel()
	_, err := r.Try(ctx, "graph/busy/run", "")
	r.Refused(err, fault.Unavailable, "given up")
	expectState(t, r, before, err)
}
