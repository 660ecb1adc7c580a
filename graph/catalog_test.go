package graph_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	smallTable = `{"capacity": 4, "fields": {"x": {"dtype": "int8"}}}`
	smallQueue = `{"capacity": 4, "fields": {"x": {"dtype": "int8"}}, "sampler": {"kind": "fifo"}}`
)

func TestDefiningAgainKeepsTheContents(t *testing.T) {
	r := graphtest.New(t)
	sampling := `{"nodes": [{"id": "s", "op": "sample", "table": "t", "n": 1%s}]}`
	r.Make("table/t", smallTable)
	r.Make("variable/v", `{"dtype": "int8", "value": 1}`)
	r.Make("graph/g", fmt.Sprintf(sampling, ""))
	r.Do("table/t/append", `{"x": 1}`)
	r.Do("variable/v/assign", `{"value": 5}`)

	r.Make("table/t", `{"min_size": 3, "device": "cpu", "fields": {"x": {"shape": [], "dtype": "int8"}}, "capacity": 4e0}`)
	r.Make("variable/v", `{"dtype": "int8", "shape": [], "value": 2}`)
	r.Make("graph/g", fmt.Sprintf(sampling, `, "beta": 0.40, "replace": true`))
	r.Match(r.Info("table/t"), `{"size": 1, "min_size": 1}`)
	r.Expect("variable/v/get", "", `{"value": 5}`)

	r.Refused(r.TryMake("table/t", smallQueue), fault.Conflict, `sampler.kind is "uniform", not "fifo"`)
	r.Refused(r.TryMake("variable/v", `{"dtype": "int16"}`), fault.Conflict, "dtype")
	r.Refused(r.TryMake("graph/g", fmt.Sprintf(sampling, `, "beta": 1`)), fault.Conflict, "nodes.0.beta")
	r.Refused(r.TryMake("table/a b", smallTable), fault.Invalid, `"a b"`)
	r.Refused(r.TryMake("table/u", `{"capacity": `), fault.Malformed)
}

func TestWhatIsInUseCannotBeRemoved(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/t", smallTable)
	r.Make("graph/g", `{"nodes": [{"id": "s", "op": "size", "table": "t"}]}`)
	release, err := r.Use(graph.Graph, "g", "run", `source "actors"`, func(*graph.Program) (graph.Vet, error) { return nil, nil })
	r.Check(err)
	r.Refused(r.Remove(graph.Table, "t"), fault.Conflict, `graph "g"`)
	r.Refused(r.Remove(graph.Graph, "g"), fault.Conflict, `source "actors"`)
	release()
	r.Check(r.Remove(graph.Graph, "g"))
	r.Check(r.Remove(graph.Table, "t"))
	r.Refused(r.Remove(graph.Table, "t"), fault.NotFound)
}

func TestAnEarlierEpochTouchesNothing(t *testing.T) {
	r := graphtest.New(t)
	epoch := func() string { return strings.Trim(string(r.Info("table/t")["epoch"]), `"`) }
	r.Make("table/t", smallTable)
	earlier := epoch()
	r.Check(r.Remove(graph.Table, "t"))
	r.Make("table/t", smallTable)
	r.Do("table/t/append?epoch="+epoch(), `{"x": 1}`)
	r.Refuse("table/t/update?epoch="+earlier, `{"_id": 0, "x": 2}`, fault.Conflict, earlier)
	r.Expect("table/t/scan", "", `{"x": [1]}`)
}

func TestVariablesSwapAndWait(t *testing.T) {
	r := graphtest.New(t)
	r.Make("variable/v", `{"dtype": "int32", "shape": [2]}`)
	r.Refuse("variable/v/get?after=0", "", fault.NotReady, "version 0")
	waiting := r.Send("variable/v/get?after=1&timeout=5m", "")
	r.Until(func() bool { return graph.Waiting(r.Engine) == 1 })
	r.Expect("variable/v/assign?if_version=0", `{"value": [1, 2]}`, `{"old": [0, 0], "new": [1, 2], "_version": 1}`)
	r.Refuse("variable/v/assign?if_version=0", `{"value": [9, 9]}`, fault.Aborted, "version 1, not 0")
	r.Refuse("variable/v/assign", `{"value": 9}`, fault.Invalid, "want [2]")
	r.Refuse("variable/v/assign", "", fault.Invalid, `"value" is missing`)
	r.Do("variable/v/assign", `{"value": [3, 4]}`)
	waiting.Expect(`{"value": [3, 4], "_version": 2}`)
}

func TestCountsAreBounded(t *testing.T) {
	r := graphtest.On(t, devicetest.Device(t), graph.Limits{Tables: 1, Nodes: 1, Waiters: 1})
	r.Make("table/t", smallTable)
	r.Refused(r.TryMake("table/u", smallTable), fault.OutOfSpace, "limit of 1 tables")
	r.Refused(r.TryMake("graph/g", `{"nodes": [{"id": "a", "op": "cond", "if": true, "then": {"nodes": [{"id": "b"}]}}]}`), fault.TooLarge, "1 nodes")
	waiting := r.Send("table/t/sample?n=1&timeout=5m", "")
	r.Until(func() bool { return graph.Waiting(r.Engine) == 1 })
	r.Refuse("table/t/sample?n=1&timeout=5m", "", fault.NotReady, "0 of 1", "limit of 1 waiting")
	r.Drain()
	r.Refused(waiting.Err(), fault.Unavailable, "shutting down")
}

func TestARetryAppliesOnceAndGetsTheFirstReply(t *testing.T) {
	r := graphtest.New(t)
	journal := r.Restore()
	r.Make("table/q", smallQueue)
	for range 2 {
		r.Expect("table/q/append?writer=actor&seq=5", `{"x": [1, 2, 3]}`, `{"_id": [0, 1, 2]}`)
		r.Expect("table/q/sample?n=1&writer=trainer&seq=0", "", `{"x": [1]}`)
		r.Expect("table/q/update?writer=editor&seq=0", `{"_id": [1], "x": [2]}`, `{"x": [2]}`)
	}
	r.Refuse("table/q/append?writer=actor&seq=4", `{"x": 9}`, fault.AlreadyApplied, "last was 5")
	r.Refuse("table/q/clear?writer=actor&seq=5", "", fault.AlreadyApplied, `append of table "q"`)
	r.Refuse("table/q/append?writer=actor&seq=6", `{"x": [4, 5, 6]}`, fault.NotReady)
	r.Expect("table/q/scan?writer=actor&seq=1", "", `{"x": [2, 3]}`)

	var dump graphtest.Journal
	r.Check(r.Dump(context.Background(), func() error { return nil }, dump.Keep))
	for _, kept := range []*graphtest.Journal{journal, &dump} {
		restarted := graphtest.New(t)
		restarted.Restore(kept.Sets...)
		restarted.Expect("table/q/append?writer=actor&seq=5", `{"x": [1, 2, 3]}`, `{"_id": [0, 1, 2]}`)
		restarted.Expect("table/q/sample?n=1&writer=trainer&seq=0", "", `{"x": [1], "_id": [0]}`)
		restarted.Refuse("table/q/update?writer=editor&seq=0", `{"_id": [1], "x": [2]}`, fault.AlreadyApplied, "no longer kept")
		restarted.Expect("table/q/append?writer=actor&seq=6", `{"x": 4}`, `{"_id": [3]}`) // its failure did not use the number up
	}
}

func TestARetryThatWaitsBesideItsOriginalAppliesOnce(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/q", smallQueue)
	const path = "table/q/sample?n=1&writer=w&seq=1&timeout=5m"
	original, retry := r.Start("q", path, ""), r.Start("q", path, "")
	r.Do("table/q/append", `{"x": [1, 2]}`)
	original.Expect(`{"x": [1]}`)
	retry.Expect(`{"x": [1]}`)
	r.Expect("table/q/scan", "", `{"x": [2]}`)
}

func TestTheLongestIdleWriterIsForgotten(t *testing.T) {
	r := graphtest.On(t, devicetest.Device(t), graph.Limits{Writers: 2})
	r.Make("table/t", smallTable)
	for _, query := range []string{"a&seq=1", "b&seq=1", "a&seq=2", "c&seq=1"} {
		r.Do("table/t/append?writer="+query, `{"x": 1}`)
	}
	r.Expect("table/t/append?writer=a&seq=2", `{"x": 1}`, `{"_id": [2]}`)
	r.Expect("table/t/append?writer=b&seq=1", `{"x": 1}`, `{"_id": [4]}`)
}

func TestWhatWasStoredOpensUnderLowerLimitsAndWithoutItsDevice(t *testing.T) {
	r := graphtest.On(t, devicetest.NewFaulty(host.New(0)), graph.Limits{})
	journal := r.Restore()
	r.Make("table/t", `{"capacity": 4, "fields": {"x": {"dtype": "int8"}, "y": {"dtype": "int8"}}, "device": "cuda:7"}`)
	r.Do("table/t/append", `{"x": 1, "y": 2}`)

	e := graph.New(graph.Config{Host: host.New(0), Limits: graph.Limits{Fields: 1}})
	defer graphtest.Close(t, e)
	for _, set := range journal.Sets {
		r.Check(e.Replay(set))
	}
	r.Check(e.Resume(journal))
	description, err := e.Describe(graph.Table, "t")
	if text := string(description.JSON); err != nil || !strings.Contains(text, `"device":"cpu"`) || !strings.Contains(text, `"size":1`) {
		t.Errorf("got %s, %v", text, err)
	}
}

// snapshotting is a journal that, like a log which has grown too long, settles nothing before a snapshot is done.
type snapshotting struct {
	graphtest.Journal
	engine *graph.Engine
}

func (s *snapshotting) AwaitDurable(int64) error {
	return s.engine.Dump(context.Background(), func() error { return nil }, s.Keep)
}

func TestEveryChangeSettlesWithNoLockHeld(t *testing.T) {
	r := graphtest.New(t)
	r.Check(r.Resume(&snapshotting{engine: r.Engine}))
	r.Make("table/t", smallTable)
	r.Do("table/t/append?writer=w&seq=1", `{"x": 1}`)
	r.Check(r.Tune("t", []byte(`{"min_size": 2}`)))
	r.Check(r.Remove(graph.Table, "t"))
}
