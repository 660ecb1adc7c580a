package graph_test

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/devicetest"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
)

const savedTable = `{"capacity": 4, "fields": {"x": {"dtype": "int64"}}}`

var replacing = graph.RestoreOptions{Replace: true}

// sizeGraph returns a graph that uses some tables, and gives the size of each under its name.
func sizeGraph(tables ...string) string {
	var nodes, outputs []string
	for _, name := range tables {
		nodes = append(nodes, fmt.Sprintf(`{"id": %q, "op": "size", "table": %[1]q}`, name))
		outputs = append(outputs, fmt.Sprintf(`%q: %[1]q`, name))
	}
	return `{"nodes": [` + strings.Join(nodes, ",") + `], "outputs": {` + strings.Join(outputs, ",") + `}}`
}

func allNames(r *graphtest.Rig) string {
	return fmt.Sprint(r.Names(graph.Table), r.Names(graph.Variable), r.Names(graph.Graph))
}

func TestACheckpointHasTheGraphsThatUseOnlyItsThings(t *testing.T) {
	r := graphtest.New(t)
	for _, made := range [][2]string{
		{"table/a", savedTable}, {"table/b", savedTable}, {"variable/a", `{"dtype": "bool"}`},
		{"graph/one", sizeGraph("a")}, {"graph/both", sizeGraph("a", "b")}, {"graph/none", sizeGraph()},
	} {
		r.Make(made[0], made[1])
	}
	for want, only := range map[string]*graph.Selection{
		"[a b] [a] [both none one]": nil,
		"[a] [] [one]":              {Tables: []string{"a", "a"}},
		"[b] [a] []":                {Tables: []string{"b"}, Variables: []string{"a"}},
		"[] [] []":                  {},
	} {
		other := graphtest.New(t)
		if other.Check(other.RestoreCheckpoint(r.TakeCheckpoint(only), graph.RestoreOptions{})); allNames(other) != want {
			t.Errorf("%v restored %s, want %s", only, allNames(other), want)
		}
	}
	r.Refused(r.Checkpoint(t.Context(), nil, &graph.Selection{Variables: []string{"b"}}, nil), fault.NotFound, `variable "b"`)
}

func TestARestoreKeepsCountersAndTuningUnderNewEpochs(t *testing.T) {
	r := graphtest.New(t)
	r.Restore()
	r.Make("table/t", `{"capacity": 2, "sampler": {"kind": "prioritized", "alpha": 1, "epsilon": 0}, "fields": {"x": {"dtype": "int64"}}}`)
	r.Make("variable/v", `{"dtype": "int64"}`)
	r.Make("graph/g", sizeGraph("t"))
	r.Do("table/t/append", `{"x": [1, 2, 3], "_priority": [9, 1, 2]}`)
	r.Do("variable/v/assign", `{"value": 5}`)
	var saved graphtest.Journal
	r.Check(r.Checkpoint(t.Context(), nil, nil, func(set *effect.Set) error {
		if len(saved.Sets) == 2 { // after the definitions
			r.Check(r.Tune("t", []byte(`{"min_size": 2, "rate_limit": {"samples_per_insert": 3, "tolerance": 20}}`)))
			r.Do("table/t/sample?n=4", "")
		}
		return saved.Keep(set)
	}))
	before := map[string]graphtest.Reply{"table/t": r.Info("table/t"), "variable/v": r.Info("variable/v"), "graph/g": r.Info("graph/g")}
	r.Do("table/t/append?writer=w&seq=0", `{"x": [4], "_priority": [50]}`)
	r.Do("variable/v/assign", `{"value": 6}`)

	r.Refused(r.RestoreCheckpoint(saved.Sets, graph.RestoreOptions{}), fault.Conflict, "replace=true")
	r.Check(r.RestoreCheckpoint(saved.Sets, graph.RestoreOptions{Replace: true, Check: true}))
	r.Expect("variable/v/get", "", `{"value": 6, "_version": 2}`)
	r.Check(r.RestoreCheckpoint(saved.Sets, replacing))
	for path, was := range before {
		for key, is := range r.Info(path) {
			if renewed := key == "epoch" || key == "timeline"; renewed == slices.Equal(is, was[key]) {
				t.Errorf("%s: %s was %s, and is %s", path, key, was[key], is)
			}
		}
	}
	r.Match(r.Info("table/t"), `{"min_size": 2, "balance": -4, "sampled": 4}`)
	r.Expect("variable/v/get", "", `{"value": 5, "_version": 1}`)
	// The restore has undone this request, so its retry applies. Its row gets the largest priority up to the checkpoint.
	r.Expect("table/t/append?writer=w&seq=0", `{"x": [4]}`, `{"_id": [3]}`)
	r.Expect("table/t/scan", "", `{"x": [3, 4], "_priority": [2, 9]}`)
}

func TestARestoreThatOtherGraphsCouldNotFollowChangesNothing(t *testing.T) {
	from, r := graphtest.New(t), graphtest.New(t)
	from.Make("table/new", savedTable)
	from.Make("table/t", strings.Replace(savedTable, `"x"`, `"y"`, 1))
	r.Make("table/t", savedTable)
	r.Make("graph/g", `{"nodes": [{"id": "r", "op": "scan", "table": "t"}], "outputs": {"x": "r.x"}}`)
	for _, check := range []bool{true, false} {
		r.Refused(r.RestoreCheckpoint(from.TakeCheckpoint(nil), graph.RestoreOptions{Replace: true, Check: check}), fault.Conflict, `graph "g"`)
	}
	if r.Expect("graph/g/run", "", `{"x": []}`); allNames(r) != "[t] [] [g]" {
		t.Errorf("the engine has %s", allNames(r))
	}
}

func TestARestoreKeepsToTheServersLimits(t *testing.T) {
	from := graphtest.New(t)
	from.Make("table/a", `{"capacity": 100000, "fields": {"x": {"dtype": "int64"}, "y": {"dtype": "bool"}}}`)
	from.Make("table/b", savedTable)
	from.Make("graph/g", sizeGraph("a", "b"))
	saved := from.TakeCheckpoint(nil)
	for _, c := range []struct {
		limits graph.Limits
		memory int64
		code   fault.Code
		words  string
	}{
		{graph.Limits{Tables: 2}, 1, fault.OutOfSpace, "the limit of 2 tables"}, // with no memory, so that comes first
		{graph.Limits{Fields: 1}, 1, fault.TooLarge, "fields"},
		{graph.Limits{Nodes: 1}, 1 << 30, fault.TooLarge, "nodes"},
		{graph.Limits{}, 100000, fault.OutOfSpace, `table "a"`},
	} {
		r := graphtest.On(t, host.New(c.memory+4096), c.limits)
		r.Make("table/other", savedTable)
		if r.Refused(r.RestoreCheckpoint(saved, replacing), c.code, c.words); allNames(r) != "[other] [] []" {
			t.Errorf("%s: the engine has %s", c.words, allNames(r))
		}
	}
}

func TestARestoreUsesTheServersDeviceForOneThatItLacks(t *testing.T) {
	from := graphtest.On(t, devicetest.Device(t), graph.Limits{}) // which takes any name for its device
	from.Make("table/t", `{"capacity": 4, "device": "cuda:3", "fields": {"x": {"dtype": "int64"}}}`)
	from.Do("table/t/append", `{"x": [7]}`)
	var log strings.Builder
	r := graphtest.Of(t, graph.Config{Host: host.New(0), Logger: slog.New(slog.NewTextHandler(&log, nil))})
	r.Check(r.RestoreCheckpoint(from.TakeCheckpoint(nil), replacing))
	r.Expect("table/t/scan", "", `{"x": [7]}`)
	if device := string(r.Info("table/t")["device"]); device != `"cpu"` || !strings.Contains(log.String(), "cuda:3") {
		t.Errorf("the table is on %s, and the log has %q", device, &log)
	}
}

func TestARestoreKeepsTheDefinitionsThatTheConfigurationDeclares(t *testing.T) {
	r := graphtest.Of(t, graph.Config{Host: host.New(0), Placement: func(graph.Kind, string) (string, bool) { return "", true }})
	r.Make("table/t", savedTable)
	r.Make("graph/g", sizeGraph("t"))
	r.Check(r.RestoreCheckpoint(r.TakeCheckpoint(nil), replacing))
	for path, definition := range map[string]string{"table/t": strings.Replace(savedTable, "4", "5", 1), "graph/g": sizeGraph()} {
		from := graphtest.New(t)
		from.Make(path, definition)
		r.Refused(r.RestoreCheckpoint(from.TakeCheckpoint(nil), replacing), fault.Conflict, "--config")
	}
}

func TestACheckpointEndsWithTheReasonIfItCannotGoOn(t *testing.T) {
	for code, interrupt := range map[fault.Code][]func(r *graphtest.Rig, cancel func()){
		fault.Conflict: {
			func(r *graphtest.Rig, _ func()) { r.Check(r.Remove(graph.Table, "t")) },
			func(r *graphtest.Rig, _ func()) { r.Check(r.RestoreCheckpoint(r.TakeCheckpoint(nil), replacing)) },
		},
		fault.Unavailable: {
			func(_ *graphtest.Rig, cancel func()) { cancel() },
			func(r *graphtest.Rig, _ func()) { r.Drain() },
		},
	} {
		for _, interrupt := range interrupt {
			for at := range 3 { // before the copy begins, and after its first part
				r := graphtest.New(t)
				r.Make("table/t", savedTable)
				r.Do("table/t/append", `{"x": [7]}`)
				ctx, cancel := context.WithCancel(t.Context())
				r.Refused(r.Checkpoint(ctx, nil, nil, func(*effect.Set) error {
					if at--; at == -1 {
						interrupt(r, cancel)
					}
					return nil
				}), code)
				cancel()
			}
		}
	}
}
