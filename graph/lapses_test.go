package graph

import (
	"testing"
	"time"
)

func TestAWaitGoesOnOnlyIfItIsRenewedAtOnce(t *testing.T) {
	var l lapses
	at := func(seconds float64) time.Time { return time.UnixMilli(int64(1000 * seconds)) }
	trainer := asker{client: "process 7", kind: Table, name: "t", verb: "sample"}
	expect := func(what string, a asker, now, want float64) {
		t.Helper()
		if got := l.take(a, at(now)); !got.Equal(at(want)) {
			t.Errorf("%s: the wait began at %v, want %v", what, got.Unix(), want)
		}
	}
	l.add(trainer, at(0), at(60))
	l.add(trainer, at(5), at(60))
	expect("another client", asker{client: "process 8", kind: Table, name: "t", verb: "sample"}, 60, 60)
	expect("another verb", asker{client: "process 7", kind: Table, name: "t", verb: "append"}, 60, 60)
	expect("renewed", trainer, 60.5, 0)
	expect("a second thread", trainer, 60.5, 5)
	expect("a third thread", trainer, 60.5, 60.5)

	l.add(trainer, at(0), at(120))
	expect("renewed late", trainer, 121.5, 121.5)

	l.add(trainer, at(0), at(180))
	for _, now := range []float64{182, 184} {
		expect("another client", asker{}, now, now)
	}
	if l.any.Load() {
		t.Error("a wait that was never renewed is still remembered")
	}
}
