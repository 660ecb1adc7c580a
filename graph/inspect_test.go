package graph_test

import (
	"testing"

	"github.com/replayring/replayring/internal/testing/graphtest"
)

func TestALaterWaitersReasonIsUpToDate(t *testing.T) {
	r := graphtest.New(t)
	r.Make("table/q", `{"capacity": 8, "fields": {"x": {"dtype": "int8"}}, "sampler": {"kind": "fifo"}}`)
	first := r.Start("q", "table/q/sample?n=4&timeout=10m", "")
	r.Until(func() bool { return len(r.Waiters()) == 1 })
	r.Start("q", "table/q/sample?n=5&timeout=10m", "")
	r.Until(func() bool { return len(r.Waiters()) == 2 })
	r.Start("q", "table/q/sample?n=1&timeout=10m", "")
	r.Until(func() bool { return len(r.Waiters()) == 3 })
	expect := func(waiter int, want string) {
		t.Helper()
		if got := r.Waiters()[waiter].Reason; got != `table "q": `+want {
			t.Errorf("waiter %d has the reason %q, want %q", waiter, got, want)
		}
	}
	r.Do("table/q/append", `{"x": [1, 2, 3]}`)
	expect(1, "3 of 5 rows needed are ready; 1 earlier request is waiting, and goes first")
	expect(2, "2 earlier requests are waiting, and go first")

	first.Cancel()
	r.Until(func() bool { return len(r.Waiters()) == 2 && r.Info("table/q").Numbers("waiting")[0] == 2 })
	expect(1, "1 earlier request is waiting, and goes first")
}
