// Package kafkatest gives tests a topic, on a fake cluster or a real one, and records and batches to put in it.
// Tests import it with a dot. What cannot be set up panics.
package kafkatest

import (
	"context"
	"testing"
	"time"
)

// Patience is the longest that a test waits for anything.
const Patience = 2 * time.Minute

// Must returns the value, or panics with the error.
func Must[T any](value T, err error) T {
	Check(err)
	return value
}

// Check panics if there is an error.
func Check(err error) {
	if err != nil {
		panic(err)
	}
}

// Patient returns a context that ends with the test, or after Patience.
func Patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), Patience)
	t.Cleanup(cancel)
	return ctx
}

// Eventually waits for a condition. seen describes the state of things if it never holds.
func Eventually(t testing.TB, what string, holds func() bool, seen func() any) {
	t.Helper()
	for ctx := Patient(t); !holds(); {
		if time.Sleep(2 * time.Millisecond); ctx.Err() != nil {
			t.Fatalf("gave up waiting for %s: %+v", what, seen())
		}
	}
}

// Same ends the test unless the lists are equal, and shows where they first differ.
func Same(t testing.TB, got, want []int64) {
	t.Helper()
	i := 0
	for i < min(len(got), len(want)) && got[i] == want[i] {
		i++
	}
	if len(got) != len(want) || i < len(got) {
		t.Fatalf("%d values, want %d; from index %d they are %v, want %v",
			len(got), len(want), i, got[i:min(i+20, len(got))], want[i:min(i+20, len(want))])
	}
}
