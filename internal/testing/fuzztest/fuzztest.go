// Package fuzztest holds what every test of arbitrary or very large input asks of the code under it.
package fuzztest

import (
	"runtime"
	"testing"

	"github.com/replayring/replayring/internal/fault"
)

// Allocated returns the bytes and the objects that the process took from the Go heap during work.
func Allocated(work func()) (bytes, objects int) {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return int(after.TotalAlloc - before.TotalAlloc), int(after.Mallocs - before.Mallocs)
}

// Within fails the test if work allocates more than limit bytes, garbage included.
func Within(t testing.TB, limit int, work func()) {
	t.Helper()
	if bytes, _ := Allocated(work); bytes > limit {
		t.Fatalf("allocated %d bytes, want at most %d", bytes, limit)
	}
}

// Refused reports whether there is an error. It fails the test on one that blames the server, not the input.
func Refused(t testing.TB, err error) bool {
	t.Helper()
	if code := fault.CodeOf(err); err != nil && (code == fault.Internal || code == fault.Unavailable) {
		t.Fatalf("got the code %s, want a refusal of the input: %v", code, err)
	}
	return err != nil
}
