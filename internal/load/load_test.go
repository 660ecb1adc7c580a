package load

import (
	"context"
	"errors"
	"log/slog"
	"math"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/replayring/replayring/api"
	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

// serverInUse has a table of the user's, and checks at the end that it is alone and untouched.
func serverInUse(t *testing.T) *client.Client {
	engine := graph.New(graph.Config{Host: host.New(64 << 20), Limits: graph.Limits{ReplyBytes: 1 << 20}})
	handler := api.New(api.Config{Engine: engine, Logger: slog.New(slog.DiscardHandler)})
	handler.Start(nil, nil)
	web := httptest.NewServer(handler)
	server, _ := client.New(web.URL, client.Options{})
	_, defineErr := server.Define(t.Context(), client.Table, "bench", `{"capacity": 4, "fields": {"x": {"dtype": "int64"}}}`)
	_, appendErr := server.Append(t.Context(), "bench", []tensor.Tensor{client.Tensor("x", []int64{1})})
	if err := errors.Join(defineErr, appendErr); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		tables, err := server.List(context.WithoutCancel(t.Context()), client.Table)
		if err != nil || len(tables) != 1 || tables[0].Name != "bench" || tables[0].Size != 1 || tables[0].Appended != 1 || tables[0].Sampled != 0 {
			t.Errorf("the server ends with %+v (%v), want only the user's table, as it was", tables, err)
		}
		web.Close()
		graphtest.Close(t, engine)
	})
	return server
}

func smallPlan() Plan {
	plan := Plan{Workload: Workloads["control"], Prioritized: true, Writers: 3, Trainers: 2, Duration: time.Hour}
	plan.Capacity, plan.AppendBatch, plan.SampleBatch = 100, 5, 7
	plan.Filling, plan.Running = func(string, int) {}, func(Report) {}
	return plan
}

func TestAnInterruptedRunReportsWhatTheServerDid(t *testing.T) {
	server, plan := serverInUse(t), smallPlan()
	plan.WriterRate = 1e-3 // so that only the first writer's first turn comes
	ctx, interrupt := context.WithCancel(t.Context())
	defer interrupt()
	var name string
	var before Report
	var table client.Description
	plan.Filling = func(table string, _ int) { name = table }
	plan.Running = func(r Report) {
		if r.Append.Calls > 0 && r.Sample.Calls > 2 {
			before = r
			table, _ = server.Describe(ctx, client.Table, name)
			interrupt()
		}
	}
	report, err := Run(ctx, server, plan)
	if err != nil || !report.Interrupted || report.Append.Rows != 5 || table.Appended != 105 {
		t.Errorf("got %+v (%v) with %d rows appended, want an interruption after the fill and one append", report, err, table.Appended)
	}
	if table.Sampled < before.Sample.Rows || table.Sampled > report.Sample.Rows+2*7 {
		t.Errorf("the server counted %d draws, want %d to %d and those in flight", table.Sampled, before.Sample.Rows, report.Sample.Rows)
	}
}

func TestARunEndsByItself(t *testing.T) {
	plan := smallPlan()
	plan.Workload, plan.Prioritized, plan.Duration = Workloads["pixels"], false, 50*time.Millisecond
	plan.Capacity, plan.SampleBatch = 20, 2
	if report, err := Run(t.Context(), serverInUse(t), plan); err != nil || report.Interrupted || report.Seconds < 0.05 {
		t.Errorf("got %+v (%v), want a whole run", report, err)
	}
}

func TestARefusalEndsTheRunAndLeavesNoTable(t *testing.T) {
	plan := smallPlan()
	plan.SampleBatch = 100_000
	if _, err := Run(t.Context(), serverInUse(t), plan); !errors.Is(err, client.TooLarge) {
		t.Errorf("an oversized sample gave %v, want too_large", err)
	}
	plan.Capacity = 10_000_000
	if _, err := Run(t.Context(), serverInUse(t), plan); !errors.Is(err, client.OutOfSpace) {
		t.Errorf("an oversized table gave %v, want out_of_space", err)
	}
}

func TestPercentilesAreWithinOnePercent(t *testing.T) {
	var m meter
	for micros := range time.Duration(1000) {
		m.record((micros + 1) * time.Microsecond)
	}
	m.record(0)
	f := m.figures(10, 4, 2*time.Second)
	for _, pair := range [][2]float64{{f.P50, 500}, {f.P90, 900}, {f.P99, 990}, {f.Max, 1000}, {f.RowsPerSecond, 5005}, {f.BytesPerSecond, 20020}} {
		if math.Abs(pair[0]/pair[1]-1) > 0.01 {
			t.Errorf("got %v, want %v, in %+v", pair[0], pair[1], f)
		}
	}
}
