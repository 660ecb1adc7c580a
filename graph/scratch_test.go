package graph_test

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

func TestUnreadRepliesHoldBackLargeRunsAndNoOthers(t *testing.T) {
	const width = 100 << 10
	memory := host.New(1 << 30)
	defer memory.Close()
	e := graph.New(graph.Config{Host: memory, Limits: graph.Limits{WorkingBytes: 3 << 20, TotalWorkingBytes: 3 << 20}})
	defer graphtest.Close(t, e)
	if _, err := e.Define(graph.Table, "t", []byte(`{"capacity": 100, "fields": {"x": {"dtype": "uint8", "shape": [102400]}}, "sampler": {"kind": "fifo"}}`)); err != nil {
		t.Fatal(err)
	}
	run := func(ctx context.Context, verb string, request graph.Request) (*graph.Result, error) {
		program, err := e.Program(graph.Table, "t", verb)
		if err != nil {
			return nil, err
		}
		return program.Run(ctx, request)
	}
	must := func(result *graph.Result, err error) *graph.Result {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return result
	}
	for i := range 100 {
		row := tensor.Tensor{Name: "x", DType: tensor.Uint8, Shape: []int{width}, Data: make([]byte, width)}
		row.Data[0] = byte(i)
		must(run(t.Context(), "append", graph.Request{Inputs: []tensor.Tensor{row}})).Release()
	}
	take := func(ctx context.Context, n string, timeout time.Duration) (*graph.Result, error) {
		return run(ctx, "sample", graph.Request{Params: map[string]string{"n": n}, Timeout: timeout})
	}
	type outcome struct {
		result *graph.Result
		err    error
	}
	wait := func(ctx context.Context) <-chan outcome {
		done := make(chan outcome, 1)
		go func() {
			result, err := take(ctx, "20", time.Hour)
			done <- outcome{result, err}
		}()
		for len(e.Waiters()) == 0 && len(done) == 0 {
			time.Sleep(time.Millisecond)
		}
		return done
	}

	unread := must(take(t.Context(), "20", 0))
	for _, timeout := range []time.Duration{0, time.Millisecond} {
		if _, err := take(t.Context(), "20", timeout); !errors.Is(err, fault.NotReady) {
			t.Fatalf("got %v, want not_ready", err)
		}
	}
	ctx, leave := context.WithCancel(t.Context())
	left := wait(ctx)
	leave()
	if got := <-left; !errors.Is(got.err, context.Canceled) {
		t.Fatalf("got %v for a client that has gone", got.err)
	}

	waiting := wait(t.Context())
	must(take(t.Context(), "1", 0)).Release()
	unread.Release()
	got := <-waiting
	unread = must(got.result, got.err)
	defer unread.Release()
	for _, out := range unread.Outputs {
		if out.Name == "x" && out.Data[0] != 21 {
			t.Errorf("the batch starts at row %d, want 21: a refused run must take nothing", out.Data[0])
		}
	}

	drained := wait(t.Context())
	e.Drain()
	if got := <-drained; !errors.Is(got.err, fault.Unavailable) {
		t.Errorf("got %v at shutdown, want unavailable", got.err)
	}
}
