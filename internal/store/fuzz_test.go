package store

import (
	"bytes"
	"encoding/binary"
	"errors"
	"maps"
	"math"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/fuzztest"
)

// seal gives a file's header and records the checksums that go with their other bytes.
func seal(data []byte) {
	if len(data) < headerSize {
		return
	}
	binary.LittleEndian.PutUint32(data[60:], checksum(data[:60]))
	for data = data[headerSize:]; len(data) >= recordHeaderSize; {
		payload := data[recordHeaderSize:]
		payload = payload[:min(binary.LittleEndian.Uint64(data[8:]), uint64(len(payload)))]
		binary.LittleEndian.PutUint32(data[16:], checksum(payload))
		binary.LittleEndian.PutUint32(data[20:], checksum(data[:20]))
		data = data[recordHeaderSize+len(payload):]
	}
}

// startSmall opens dir with so little memory that a changed capacity is refused. It returns nil for any refusal.
func startSmall(t *testing.T, dir directory) *server {
	s := smallEngine(t)
	var err error
	fuzztest.Within(t, 32<<20, func() { s.store, err = open(t.Context(), s.Engine, dir, Options{}, quiet) })
	if fuzztest.Refused(t, err) {
		t.Log(err)
		return nil
	}
	t.Cleanup(func() { _ = s.store.Close() })
	return s
}

// unlinkedState leaves out the windows. A row forged into another stream has a step that counts only once
// the rows before it are gone, so a later restart may move them.
func (s *server) unlinkedState() string {
	return strings.Join(slices.DeleteFunc(strings.Split(s.state(), "\n"), func(line string) bool {
		return strings.Contains(line, `"sequence"`) || strings.HasPrefix(line, "table/windows/sample")
	}), "\n")
}

// exercise reads and changes the workload's tables, whatever a fuzz target has made of them.
func (s *server) exercise(t *testing.T) {
	_ = s.state()
	for _, request := range [][2]string{
		{"table/plain/append?writer=actor&seq=4", `{"x": 1}`}, {"graph/both/run", `{"x": 1}`}, {"table/queue/sample?n=1", ""},
		{"table/limited/sample?n=1", ""}, {"table/episodes/append", moves(20, "a b a.")}, {"table/windows/append", moves(20, "a b a a.")},
		{"table/frames/append", stacks(23, 2)}, {"table/ranked/update", `{"_id": [4], "_priority": [2]}`},
		{"table/best/append", `{"x": [6, 7], "_priority": [9, 9]}`},
	} {
		_, err := call(s.Engine, request[0], request[1])
		fuzztest.Refused(t, err)
	}
}

// FuzzDirectory overwrites part of a file in testdata/v1, cuts it short, and may mend its checksums.
// The directory must be refused and left alone, or else serve requests and come back the same.
func FuzzDirectory(f *testing.F) {
	names, files := []string{segmentName(3), segmentName(2), snapshotName, markerName}, map[string][]byte{}
	for which, name := range names {
		files[name] = must(os.ReadFile("testdata/v1/" + name))
		f.Add(uint8(which), uint16(0), []byte{}, uint16(1), false)
		for at := 0; at < len(files[name]); at += 509 {
			f.Add(uint8(which), uint16(at), []byte{1}, uint16(0), true)
		}
	}
	f.Fuzz(func(t *testing.T, which uint8, at uint16, patch []byte, cut uint16, sealed bool) {
		changed, name := maps.Clone(files), names[int(which)%len(names)]
		data := slices.Clone(files[name])
		copy(data[int(at)%len(data):], patch)
		if data = data[:len(data)-int(cut)%len(data)]; sealed {
			seal(data)
		}
		changed[name] = data
		dir := diskWith(changed).killed()
		s := startSmall(t, dir)
		if s == nil {
			if !maps.EqualFunc(dir.contents(), changed, bytes.Equal) {
				t.Fatal("a refused directory was changed")
			}
			return
		}
		s.exercise(t)
		want := s.unlinkedState()
		check(t, s.stop())
		if s = startSmall(t, dir); s == nil {
			t.Fatal("the directory did not open a second time")
		}
		sameState(t, s.unlinkedState(), want)
	})
}

func TestSoundRecordsThatMakeNoSenseAreRefused(t *testing.T) {
	table := func(name, epoch, more string) effect.Definition {
		return effect.Definition{Kind: "table", Name: name, Epoch: epoch, JSON: []byte(`{"capacity": 2, ` + more + `}`)}
	}
	counters := func(epoch string, values ...uint64) []effect.Change {
		return []effect.Change{{Epoch: epoch, Counters: values}}
	}
	firstRowAt := func(step uint64) []effect.Change {
		changes, column := counters("e", 0, 1, 0, 0, 0, 0), effect.Column{Name: "_step", Data: binary.LittleEndian.AppendUint64(nil, step)}
		changes[0].Writes = []effect.Write{{Slots: []int32{0}, Columns: []effect.Column{column}}}
		return changes
	}
	removed := func(slots uint64) []effect.Change {
		changes, column := counters("e", 0, 1, 0, 0, 0, 0), effect.Column{Name: "_removed", Data: binary.LittleEndian.AppendUint64(nil, slots)}
		changes[0].Writes = []effect.Write{{Slots: []int32{0}, Columns: []effect.Column{column}}}
		return changes
	}
	nan := math.Float64bits(math.NaN())
	for words, set := range map[string]effect.Set{
		`epoch "\xff"`:         {Definitions: []effect.Definition{table("b", "\xff", numbers)}},
		`epoch "e"`:            {Definitions: []effect.Definition{table("b", "e", numbers)}},
		"another definition":   {Definitions: []effect.Definition{table("a", "e", numbers)}},
		"do not fit":           {Changes: counters("e", math.MaxInt64, math.MaxInt64, 0, 0, 0, 0)},
		"balance is NaN":       {Changes: counters("e", 0, 0, 0, 0, nan, 0)},
		"largest priority NaN": {Changes: counters("e", 0, 0, 0, 0, 0, nan)},
		"1 removed rows":       {Changes: removed(1)},
		"2 removed rows":       {Changes: removed(2 | 1<<40)},
		"step -1":              {Changes: firstRowAt(math.MaxUint64)},
		"row 0 is at step 4":   {Changes: firstRowAt(1 << 62)},
		"uses frame 0 of 0":    {Definitions: []effect.Definition{table("b", "f", numbers+`, "frames": {"fields": ["x"], "stack": 1}`)}, Changes: counters("f", 0, 1, 0, 0, 0, 0)},
		"want a version":       {Definitions: []effect.Definition{{Kind: "variable", Name: "v", Epoch: "v", JSON: []byte(`{"dtype": "bool"}`)}}, Changes: counters("v", 1<<63)},
	} {
		engine := newRig(t).engine()
		check(t, engine.Replay(&effect.Set{Definitions: []effect.Definition{table("a", "e", transitions)}}))
		err := engine.Replay(&set)
		if err == nil {
			err = engine.Resume(nil)
		}
		if engine.Close(); !errors.Is(err, fault.Malformed) || !strings.Contains(err.Error(), words) {
			t.Errorf("got %v, want malformed with %s", err, words)
		}
	}
}

// follower is a journal that replays each record at once.
type follower struct{ *graph.Engine }

func (f follower) Record(set *effect.Set) (int64, error) { return 0, f.Replay(set) }
func (follower) AwaitDurable(int64) error                { return nil }
func (follower) Stage() (graph.Stage, error)             { return nil, errors.ErrUnsupported }
func (follower) Sync() error                             { return nil }

func TestNoCountIsJournaledThatWouldNotReplay(t *testing.T) {
	const largest = 1 << 62
	set := &effect.Set{
		Definitions: []effect.Definition{
			{Kind: "table", Name: "plain", Epoch: "t", JSON: []byte(`{"capacity": 2, ` + numbers + `}`)},
			{Kind: "variable", Name: "v", Epoch: "v", JSON: []byte(`{"dtype": "int64"}`)},
		},
		Changes: []effect.Change{
			{Epoch: "t", Counters: []uint64{largest - 2, largest - 2, largest, 0, 0, 0}},
			{Epoch: "v", Counters: []uint64{largest - 2}},
		},
	}
	s, replayed := &server{Engine: newRig(t).engine()}, newRig(t).engine()
	defer s.Close()
	defer replayed.Close()
	check(t, errors.Join(s.Replay(set), replayed.Replay(set), s.Resume(follower{replayed})))
	for route, body := range map[string]string{"table/plain/append": `{"x": 1}`, "variable/v/assign": `{"value": 1}`} {
		must(call(s.Engine, route, body))
		_ = s.state() // which samples
		must(call(s.Engine, route, body))
		want := s.state()
		if _, err := call(s.Engine, route, body); !errors.Is(err, fault.Conflict) || !strings.Contains(err.Error(), "cannot count") {
			t.Errorf("%s: got %v, want a conflict", route, err)
		}
		sameState(t, s.state(), want)
	}
}
