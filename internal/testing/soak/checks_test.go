package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/client"
	"github.com/replayring/replayring/internal/elem"
	"github.com/replayring/replayring/tensor"
)

// wantFault requires an error with this text, or none if the text is empty.
func wantFault(t *testing.T, name string, err error, text string) {
	t.Helper()
	if (err == nil) != (text == "") || err != nil && !strings.Contains(err.Error(), text) {
		t.Errorf("%s: got %v, want %q", name, err, text)
	}
}

func numbered(first int64, keys ...key) (rows []row) {
	for i, k := range keys {
		rows = append(rows, row{first + int64(i), k})
	}
	return rows
}

func batchOf(keys []key) client.Batch {
	return client.Batch{Tensors: append(rowsOf(keys), column("_id", keys, func(k key) int64 { return k.step }))}
}

func data(batch client.Batch, name string) []byte {
	return batch.Tensors[slices.IndexFunc(batch.Tensors, func(t tensor.Tensor) bool { return t.Name == name })].Data
}

// beforeAnEnd returns the key that is some steps before a terminal row, with no other end between.
func beforeAnEnd(steps int) key {
	k := key{stream: 1}
	for !k.after(steps).terminated() || slices.ContainsFunc(consecutive(k, steps), key.ends) {
		k = k.after(1)
	}
	return k
}

func TestLedgerFindsLostAndRepeatedRows(t *testing.T) {
	a0, a1, a2, b0 := key{1, 0}, key{1, 1}, key{1, 2}, key{2, 0}
	for name, c := range map[string]struct {
		stored []row
		fault  string
	}{
		"all once":             {numbered(0, a0, a1, b0, a2), ""},
		"lost in the middle":   {numbered(0, a0, a2, b0), "the steps from 1 are lost"},
		"lost at the end":      {numbered(0, a0, a1, b0), "4 rows were acknowledged and 3 were read"},
		"repeated":             {numbered(0, a0, a1, b0, a2, a2), "id 4 repeats stream 1 step 2"},
		"repeated for a lost":  {numbered(0, a0, a1, a1, a2), "repeats"},
		"made up":              {numbered(0, a0, key{3, 0}), "never sent"},
		"overwritten unread":   {numbered(1, a0), "the next id is 1, want 0"},
		"under some other ids": {numbered(0, a0, a1, a2, b0), "not stored under the ids"},
	} {
		l := newLedger(8)
		l.send(1, 3)
		l.send(2, 1)
		l.acknowledge(1, []int64{0, 1, 3})
		err := l.addRead(c.stored)
		if err == nil {
			err = l.checkTotals()
		}
		wantFault(t, name, err, c.fault)
	}
}

func TestAnIdKeepsItsRow(t *testing.T) {
	l := newLedger(2)
	rows := numbered(0, l.send(1, 3)...)
	wantFault(t, "entering", l.addRead(rows), "")
	wantFault(t, "the same rows", l.checkIDs(rows), "")
	wantFault(t, "another row", l.checkIDs(numbered(1, rows[2].key)), "id 1 is stream 1 step 2, and was stream 1 step 1")
}

func TestAnyWrongByteOfARowIsFound(t *testing.T) {
	keys := consecutive(key{7, 0}, 2)
	batch := batchOf(keys)
	_, err := checkRows(batch)
	wantFault(t, "whole rows", err, "")
	for _, field := range rowsOf(keys) {
		bytes := data(batch, field.Name)
		for i := range bytes {
			bytes[i] ^= 1
			_, err := checkRows(batch)
			wantFault(t, field.Name, err, "is torn")
			bytes[i] ^= 1
		}
	}
	_, err = checkRows(client.Batch{Tensors: slices.DeleteFunc(batch.Tensors, func(t tensor.Tensor) bool { return t.Name == "obs" })})
	wantFault(t, "a missing field", err, "has no obs")
}

func TestAWindowStaysInItsEpisode(t *testing.T) {
	first := beforeAnEnd(windowLength - 1)
	_, err := checkWindows(batchOf(consecutive(first, windowLength)))
	wantFault(t, "up to the end", err, "")
	_, err = checkWindows(batchOf(consecutive(first.after(1), windowLength)))
	wantFault(t, "over the end", err, "not the episode's next step")
	_, err = checkWindows(batchOf([]key{first, first.after(2)}))
	wantFault(t, "a gap", err, "not the episode's next step")
}

func TestATransitionHasItsReturnAndStaysInItsEpisode(t *testing.T) {
	twoSteps := func(first key, reward, discount float32) error {
		batch, last := batchOf([]key{first}), batchOf([]key{first.after(1)})
		for _, name := range []string{"next_step", "next_obs", "terminated", "truncated"} {
			copy(data(batch, name), data(last, name))
		}
		elem.View[float32](data(batch, "reward"))[0] = reward
		batch.Tensors = append(batch.Tensors, client.Tensor("_discount", []float32{discount}, 1))
		_, err := checkTransitions(batch)
		return err
	}
	first := beforeAnEnd(1)
	sum := first.reward() + gamma*first.after(1).reward()
	wantFault(t, "right", twoSteps(first, sum, 0), "")
	wantFault(t, "a wrong return", twoSteps(first, sum+1, 0), "its reward")
	wantFault(t, "a terminal row that bootstraps", twoSteps(first, sum, gamma*gamma), "its _discount")
	wantFault(t, "over the end", twoSteps(first.after(1), sum, 0), "of one episode")
}

func TestOnlyLastingGrowthFails(t *testing.T) {
	for name, c := range map[string]struct {
		readings int
		series   func(i int) int
		fault    string
	}{
		"flat":                 {400, func(int) int { return 50 }, ""},
		"warming up":           {400, func(i int) int { return min(i, 90) }, ""},
		"a sawtooth":           {400, func(i int) int { return 10 * (i % 10) }, ""},
		"a late burst":         {400, func(i int) int { return 1000 * (i / 380) }, ""},
		"a slow leak":          {400, func(i int) int { return i / 25 }, "grew from 5.0 to 13.0"},
		"a leak in sawteeth":   {400, func(i int) int { return 10*(i%10) + i/10 }, "grew"},
		"too short to be sure": {20, func(int) int { return 50 }, "too little work"},
	} {
		g := gauge{slack: 4, read: func(r reading) float64 { return r.descriptors }}
		for i := range c.readings {
			g.add(4*i/c.readings, reading{descriptors: float64(c.series(i))})
		}
		wantFault(t, name, g.check(), c.fault)
	}
}

func TestRequestsInFlightAreNoLeak(t *testing.T) {
	for name, c := range map[string]struct {
		early, late reading
		fault       string
	}{
		"busier later":            {reading{goroutines: 25}, reading{goroutines: 65, inFlight: 40}, ""},
		"held in sockets earlier": {reading{goroutines: 25, inFlight: 40}, reading{goroutines: 25}, ""},
		"busier, and a leak":      {reading{goroutines: 25}, reading{goroutines: 75, inFlight: 40}, "grew from 25.0 to 35.0"},
	} {
		g := gauge{slack: 8, perRequest: 1, read: func(r reading) float64 { return r.goroutines }}
		for range minReadings {
			g.add(1, c.early)
			g.add(3, c.late)
		}
		wantFault(t, name, g.check(), c.fault)
	}
}

func TestTooLittleWorkFails(t *testing.T) {
	wantFault(t, "enough", workCount{"SIGKILLs", 3, 3}.check(), "")
	wantFault(t, "too few", workCount{"SIGKILLs", 2, 3}.check(), "too little work: SIGKILLs: 2, want 3 or more")
}
