package graph_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"runtime"
	"slices"
	"sync"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/graphtest"
	"github.com/replayring/replayring/tensor"
)

const threeParts = 2<<20 + 5000

func bytesOf(value byte) []byte { return bytes.Repeat([]byte{value}, threeParts) }

// journaledWeights returns a rig with the weights w, whose version 0 is ones.
func journaledWeights(t *testing.T) (*graphtest.Rig, *graphtest.Journal) {
	r := graphtest.New(t)
	journal := r.Restore()
	r.Make("variable/w", graphtest.WeightsOf(threeParts))
	r.Publish(bytesOf(1))
	return r, journal
}

func replayed(t *testing.T, sets ...[]*effect.Set) *graphtest.Rig {
	r := graphtest.New(t)
	r.Restore(slices.Concat(sets...)...)
	return r
}

// storedBytes returns the data in all the sets, and in the largest.
func storedBytes(sets []*effect.Set) (total, largest int) {
	for _, set := range sets {
		size := 0
		for _, change := range set.Changes {
			for _, write := range change.Writes {
				for _, column := range write.Columns {
					size += len(column.Data)
				}
			}
		}
		total, largest = total+size, max(largest, size)
	}
	return total, largest
}

func dumpOf(r *graphtest.Rig) []*effect.Set {
	var dump graphtest.Journal
	r.Check(r.Dump(context.Background(), func() error { return nil }, dump.Keep))
	return dump.Sets
}

func TestWeightsAreStoredInPartsAndTheLogHasOnlyWhatChanged(t *testing.T) {
	r, journal := journaledWeights(t)
	for _, sets := range [][]*effect.Set{journal.Sets, dumpOf(r)} {
		if total, largest := storedBytes(sets); total != threeParts || largest > 1<<20 {
			t.Errorf("%d bytes are stored, and %d of them at once", total, largest)
		}
	}
	before, next := len(journal.Sets), bytesOf(1)
	next[4096], next[8191], next[1<<20], next[threeParts-1] = 2, 3, 4, 5
	r.Publish(next)
	if total, _ := storedBytes(journal.Sets[before:]); total != 2*4096+threeParts%4096 {
		t.Errorf("a change of three blocks has logged %d bytes", total)
	}
	replayed(t, journal.Sets).ExpectWeights(1, next)
	replayed(t, dumpOf(r)).ExpectWeights(1, next)
}

func TestACrashAfterAnyRecordLeavesAWholeVersionOfWeights(t *testing.T) {
	r, journal := journaledWeights(t)
	before := len(journal.Sets)
	r.Publish(bytesOf(2))
	for kept := before; kept < len(journal.Sets); kept++ {
		crashed := graphtest.New(t)
		later := crashed.Restore(journal.Sets[:kept]...)
		crashed.ExpectWeights(0, bytesOf(1))
		next := bytesOf(1)
		next[threeParts-1] = 3
		crashed.Publish(next)
		replayed(t, later.Sets).ExpectWeights(1, next)
	}
}

// watchedJournal calls a function before each record, which may refuse it.
type watchedJournal struct {
	graphtest.Journal
	before func() error
}

func (j *watchedJournal) Record(set *effect.Set) (int64, error) {
	if err := j.before(); err != nil {
		return 0, err
	}
	return j.Journal.Record(set)
}

func TestASnapshotThatBeginsAmidThePartsOfWeightsRestoresAWholeVersion(t *testing.T) {
	for _, refusal := range []error{nil, fault.OutOfSpace} {
		r, journal := graphtest.New(t), &watchedJournal{before: func() error { return nil }}
		r.Check(r.Resume(journal))
		r.Make("variable/w", graphtest.WeightsOf(threeParts))
		r.Publish(bytesOf(1))

		var dump graphtest.Journal
		cut, hasCut, dumped := len(journal.Sets)+1, make(chan struct{}), make(chan error)
		journal.before = func() error {
			switch len(journal.Sets) - cut {
			case 0:
				go func() { dumped <- r.Dump(context.Background(), func() error { close(hasCut); return nil }, dump.Keep) }()
				<-hasCut
			case 2: // the commit
				return refusal
			}
			return nil
		}
		if _, err := r.TryPublish("", bytes.NewReader(graphtest.WeightsFile(bytesOf(2)))); !errors.Is(err, refusal) {
			t.Fatalf("got %v, want %v", err, refusal)
		}
		r.Check(<-dumped)
		version := map[error]byte{nil: 1, fault.OutOfSpace: 0}[refusal]
		r.ExpectWeights(int64(version), bytesOf(1+version))
		replayed(t, dump.Sets, journal.Sets[cut:]).ExpectWeights(int64(version), bytesOf(1+version))
	}
}

func TestStoredWeightsThatLackAPartAreRefused(t *testing.T) {
	_, journal := journaledWeights(t)
	for lost := 1; lost < len(journal.Sets)-1; lost++ {
		r, failure := graphtest.New(t), error(nil)
		for _, set := range slices.Delete(slices.Clone(journal.Sets), lost, lost+1) {
			failure = errors.Join(failure, r.Replay(set))
		}
		r.Refused(failure, fault.Malformed, "parts of version 0 are missing")
	}
}

func TestRacingPublishersAndReadersSeeOnlyWholeVersionsOfWeights(t *testing.T) {
	r, journal := journaledWeights(t)
	var published, fetched sync.Map // the value of each version's bytes
	var all sync.WaitGroup
	published.Store(int64(0), byte(1))
	for racer := range byte(4) {
		all.Go(func() {
			for value := 10 * racer; value < 10*racer+3; {
				version, err := r.TryPublish("", bytes.NewReader(graphtest.WeightsFile(bytesOf(value))))
				if err == nil {
					published.Store(version, value)
					value++
				} else if !errors.Is(err, fault.NotReady) {
					t.Error(err)
					return
				}
			}
		})
		all.Go(func() {
			for version := int64(-1); version < 12 && !t.Failed(); {
				got, data, err := r.TryFetch(fmt.Sprint("timeout=1m&after=", version))
				if err == nil && bytes.Equal(data, bytesOf(data[0])) {
					fetched.Store([2]int64{got, int64(data[0])}, true)
					version = got
				} else if !errors.Is(err, fault.NotReady) {
					t.Errorf("version %d is not whole: %v", got, err)
				}
			}
		})
	}
	all.Wait()
	for seen := range fetched.Range {
		if value, _ := published.Load(seen.([2]int64)[0]); value != byte(seen.([2]int64)[1]) {
			t.Errorf("the version and the value %v were fetched, and that version was published with %v", seen, value)
		}
	}
	last, _ := published.Load(int64(12))
	replayed(t, journal.Sets).ExpectWeights(12, bytesOf(last.(byte)))
}

func TestAVersionOfWeightsThatARewindLostEndsAWaitAndSwapsNothing(t *testing.T) {
	r, journal := journaledWeights(t)
	backup := slices.Clone(journal.Sets)
	r.Publish(bytesOf(2))
	lost, restored := "&epoch="+r.Timeline("variable/w"), replayed(t, backup)
	restored.Publish(bytesOf(3))
	restored = replayed(t, dumpOf(restored))
	_, err := restored.TryPublish("if_version=1"+lost, bytes.NewReader(nil))
	restored.Refused(err, fault.Aborted, "has lost the version 1")
	if version, data, err := restored.TryFetch("after=1" + lost); err != nil || version != 1 || data[0] != 3 {
		t.Errorf("got version %d and %v", version, err)
	}
}

func TestWeightsThatCannotWorkAreRefused(t *testing.T) {
	r := graphtest.On(t, host.New(1<<20), graph.Limits{})
	for _, bad := range []struct {
		tensors string
		code    fault.Code
		words   string
	}{
		{`{"name": "a", "dtype": "bool"}, {"name": "a", "dtype": "bool"}`, fault.Invalid, `"a" is given twice`},
		{`{"name": "a"}`, fault.Invalid, `"dtype" is missing`},
		{`{"name": "__metadata__", "dtype": "bool"}`, fault.Invalid, "keeps the name"},
		{`{"name": "a", "dtype": "bool", "shape": [0, -1]}`, fault.Invalid, "lengths of 0 or more"},
		{`{"name": "a", "dtype": "bool", "shape": [1, 1, 1, 1, 1, 1, 1, 1, 1]}`, fault.TooLarge, "--max-rank"},
		{`{"name": "a", "dtype": "int64", "shape": [4e15, 4e15]}`, fault.TooLarge, "more than"},
		{`{"name": "a", "dtype": "bool", "shape": [600000]}`, fault.OutOfSpace, "held twice"},
	} {
		r.Refused(r.TryMake("variable/w", `{"tensors": [`+bad.tensors+`]}`), bad.code, bad.words)
	}
	r.Make("variable/w", graphtest.WeightsOf(500_000))
	r.Refused(r.TryMake("variable/w", `{"dtype": "uint8", "shape": [500000]}`), fault.Conflict, "weights, not one tensor")
	r.Refused(r.TryMake("graph/g", `{"nodes": [{"id": "a", "op": "assign", "variable": "w", "in": [1]}]}`), fault.Invalid, "only publish")
	r.Refused(r.TryMake("graph/g", `{"nodes": [{"id": "w", "op": "read", "variable": "w"}], "outputs": {"x": "w"}}`), fault.Invalid, "_version")
	r.Refuse("variable/w/publish", "", fault.Invalid, "needs an HTTP request")
}

func TestALargeVariableIsDumpedInParts(t *testing.T) {
	for _, size := range []int{threeParts, 2 << 20} {
		r, value := graphtest.New(t), make([]byte, size)
		journal := r.Restore()
		for i := range value {
			value[i] = byte(i % 251)
		}
		r.Make("variable/v", fmt.Sprintf(`{"dtype": "uint8", "shape": [%d]}`, size))
		r.Call("variable/v/assign", nil, graphtest.Vector("value", tensor.Uint8, value))()
		dump := dumpOf(r)
		if total, largest := storedBytes(dump); total != size || largest > 1<<20 {
			t.Errorf("%d bytes are dumped, and %d of them at once", total, largest)
		}
		whole := effect.Write{Slots: []int32{0}, Columns: []effect.Column{{Name: "value", Data: value}}} // as format 1 has it
		first := &effect.Set{Changes: []effect.Change{{Epoch: dump[0].Definitions[0].Epoch, Counters: []uint64{1}, Writes: []effect.Write{whole}}}}
		for _, sets := range [][]*effect.Set{journal.Sets, dump, {dump[0], first}} {
			replayed(t, sets).Call("variable/v/get", func(outputs []tensor.Tensor) {
				if !bytes.Equal(outputs[0].Data, value) {
					t.Error("the value has changed")
				}
			})()
		}
	}
}

func TestACheckpointHasWeightsAtItsCommitWhilePublishersGoOn(t *testing.T) {
	r, journal := journaledWeights(t)
	r.Make("variable/empty", graphtest.WeightsOf(1))
	var saved graphtest.Journal
	version, atCommit := byte(0), -1
	r.Check(r.Checkpoint(context.Background(), nil, nil, func(set *effect.Set) error {
		if len(set.Changes) > 0 && atCommit < 0 {
			atCommit = int(version)
		}
		version++
		r.Publish(bytesOf(1 + version))
		return saved.Keep(set)
	}))
	if total, largest := storedBytes(saved.Sets); total != threeParts || largest > 1<<20 {
		t.Errorf("the checkpoint has %d bytes, and %d of them at once", total, largest)
	}
	fetched := make(chan int64)
	go func() {
		got, _, _ := r.TryFetch(fmt.Sprint("timeout=1m&after=", version))
		fetched <- got
	}()
	r.Until(func() bool { return len(r.Waiters()) == 1 })
	r.Check(r.RestoreCheckpoint(saved.Sets, graph.RestoreOptions{Replace: true}))
	if got := <-fetched; got != int64(atCommit) {
		t.Errorf("the wait ended with version %d, want %d", got, atCommit)
	}
	r.ExpectWeights(int64(atCommit), bytesOf(byte(1+atCommit)))
	r.Expect("variable/empty/get", "", `{"_version": -1}`)
	r.Publish(bytesOf(99))
	replayed(t, journal.Sets).ExpectWeights(int64(atCommit+1), bytesOf(99))
}

// readerAfter calls a function before its first read.
type readerAfter struct {
	io.Reader
	first func()
}

func (r *readerAfter) Read(p []byte) (int, error) {
	r.first()
	return r.Reader.Read(p)
}

func TestWeightsThatAreRestoredAmidAPublishAskForItAgain(t *testing.T) {
	r, _ := journaledWeights(t)
	var saved graphtest.Journal
	r.Check(r.Checkpoint(context.Background(), nil, nil, saved.Keep))
	before, restored := r.Timeline("variable/w"), make(chan error)
	_, err := r.TryPublish("", &readerAfter{bytes.NewReader(graphtest.WeightsFile(bytesOf(2))), sync.OnceFunc(func() {
		go func() { restored <- r.RestoreCheckpoint(saved.Sets, graph.RestoreOptions{Replace: true}) }()
		for r.Timeline("variable/w") == before {
			runtime.Gosched()
		}
	})})
	r.Check(<-restored)
	r.Refused(err, fault.NotReady, "send it again")
	r.ExpectWeights(0, bytesOf(1))
}
