package store

import (
	"bytes"
	"encoding/binary"
	"log/slog"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/device/host"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/fuzztest"
)

// smallEngine has so little memory that a changed capacity is refused.
func smallEngine(t testing.TB) *server {
	limits := graph.Limits{WorkingBytes: 8 << 20, ReplyBytes: 8 << 20}
	s := &server{Engine: graph.New(graph.Config{Host: host.New(8 << 20), Logger: slog.New(slog.DiscardHandler), Limits: limits})}
	t.Cleanup(s.Close)
	return s
}

var workloadCheckpoint = sync.OnceValue(func() []byte {
	e := graph.New(graph.Config{Host: host.New(1 << 40), Logger: slog.New(slog.DiscardHandler)})
	defer e.Close()
	for _, step := range workload {
		must(0, step(e))
	}
	return checkpointOf(e)
})

// withoutMarks leaves out what a checkpoint does not hold.
func withoutMarks(state string) string {
	state, _, _ = strings.Cut(withoutEpochs(state), "mark ")
	return state
}

func TestACheckpointHoldsEveryKindOfTableOnEitherDevice(t *testing.T) {
	r := newRig(t)
	s := r.start(newFakeDisk())
	defer s.mustStop(t)
	check(t, restoreCheckpoint(s.Engine, bytes.NewReader(workloadCheckpoint())))
	onHost := smallEngine(t)
	check(t, restoreCheckpoint(onHost.Engine, bytes.NewReader(checkpointOf(s.Engine))))
	for _, restored := range []*server{s, onHost} {
		sameState(t, withoutMarks(restored.state()), withoutMarks(model()[len(workload)]))
	}
}

func TestAClientCanTellAWholeCheckpointByItsLastBytes(t *testing.T) {
	for _, saved := range [][]byte{workloadCheckpoint(), checkpointOf(smallEngine(t).Engine)} {
		end := saved[len(saved)-32:]
		if string(saved[:8]) != "RRINGCKP" || string(end[24:]) != "RRINGEND" || binary.LittleEndian.Uint64(end) != uint64(len(saved)-96) {
			t.Errorf("%d bytes start with %q and end with %q", len(saved), saved[:8], end)
		}
		check(t, restoreCheckpoint(smallEngine(t).Engine, bytes.NewReader(saved)))
	}
}

func TestACheckpointThatIsCutOrDamagedAnywhereChangesNothing(t *testing.T) {
	s, saved := smallEngine(t), workloadCheckpoint()
	s.run(t, workload[:4]...)
	want := s.state()
	refused := func(data []byte, code fault.Code, words string) {
		t.Helper()
		if err := restoreCheckpoint(s.Engine, bytes.NewReader(data)); fault.CodeOf(err) != code || !strings.Contains(err.Error(), words) {
			t.Fatalf("%d of %d bytes: got %v, want %s with %q", len(data), len(saved), err, code, words)
		}
	}
	starts := recordStarts(saved)
	for i, start := range starts[:len(starts)-1] {
		record := saved[start:starts[i+1]]
		for _, at := range []int{start, start + 9, start + len(record) - 1}[i%3:][:1] {
			refused(saved[:at], fault.Malformed, "cut short")
			flipped := slices.Clone(saved)
			flipped[at+1] ^= 4
			refused(flipped, fault.Malformed, "checkpoint")
		}
		if i > 0 && i%thinning == 0 {
			refused(slices.Concat(saved[:start], saved[starts[i+1]:]), fault.Malformed, "position")
		}
	}
	refused(saved[:slices.Max(starts)], fault.Malformed, "cut short")
	refused(append(slices.Clone(saved), 0), fault.Malformed, "bytes follow the end")
	refused(slices.Concat(saved, saved), fault.Invalid, "several shards")
	refused([]byte(`{"tables": []}`), fault.Malformed, "not a checkpoint")
	later := slices.Clone(saved)
	later[8]++
	seal(later)
	refused(later, fault.Invalid, "use a later release")
	sameState(t, s.state(), want)
}

// forged returns a checkpoint with sound records of some payloads.
func forged(payloads ...[]byte) []byte {
	data := header{}.encode(checkpointMagic)
	for _, payload := range append(payloads, []byte(checkpointEnd)) {
		r := newRecord(func(r *record) { r.copied = append(r.copied, payload...) })
		data = append(data, slices.Concat(r.at(int64(len(data)-headerSize))...)...)
	}
	return data
}

func payloadOf(set effect.Set) []byte { return slices.Concat(encode(&set).at(0)...)[recordHeaderSize:] }

func TestSoundCheckpointsThatMakeNoSenseAreRefused(t *testing.T) {
	defines := func(kind, name, epoch, text string) []byte {
		return payloadOf(effect.Set{Definitions: []effect.Definition{{Kind: kind, Name: name, Epoch: epoch, JSON: []byte(text)}}})
	}
	counts := func(epoch string, counters ...uint64) []byte {
		return payloadOf(effect.Set{Changes: []effect.Change{{Epoch: epoch, Counters: counters}}})
	}
	const plain = `{"capacity": 2, ` + numbers + `}`
	table, listed := defines("table", "t", "e", plain), payloadOf(effect.Set{})
	manyChanges := slices.Concat([]byte{0}, binary.AppendUvarint(nil, 1<<20), make([]byte, 3<<20+1))
	for words, payloads := range map[string][][]byte{
		"ends within its list":     {table},
		"list of things lacks":     {table, counts("e", 0, 0, 0, 0, 0, 0)},
		`the epoch "f"`:            {table, listed, counts("f", 0)},
		"twice":                    {table, defines("table", "u", "e", plain)},
		`the kind "staged"`:        {defines(stagedKind, "t", "e", "1")},
		`"../t"`:                   {defines("table", "../t", "e", plain)},
		"after its list":           {table, listed, defines("table", "u", "f", plain)},
		"another definition":       {table, listed, defines("table", "t", "e", strings.Replace(plain, "2", "3", 1))},
		"no marks":                 {payloadOf(effect.Set{Marks: []effect.Mark{{Key: "source/a/0", Value: []byte{1}}}})},
		"do not fit":               {table, listed, counts("e", 0, 3, 0, 0, 0, 0)},
		`there is no table "u"`:    {table, listed, defines("graph", "g", "", `{"nodes": [{"id": "n", "op": "size", "table": "u"}]}`)},
		"does not hold a set":      {manyChanges},
		"and the limit is 3355443": {make([]byte, largestRecord+1)},
	} {
		s, data := smallEngine(t), forged(payloads...)
		var err error
		fuzztest.Within(t, 8<<20, func() { err = restoreCheckpoint(s.Engine, bytes.NewReader(data)) })
		if !fuzztest.Refused(t, err) || !strings.Contains(err.Error(), words) || s.state() != "" {
			t.Errorf("got %v, want a refusal with %s", err, words)
		}
	}
}

// FuzzCheckpoint overwrites part of a checkpoint, cuts it short, and may mend its checksums.
// It must be refused and change nothing, or else give tables that are consistent, serve requests and can be saved again.
func FuzzCheckpoint(f *testing.F) {
	sound := [][]byte{workloadCheckpoint(), must(os.ReadFile(version2 + "checkpoint.rr")), must(os.ReadFile(rollouts + "checkpoint.rr"))}
	for which, saved := range sound {
		f.Add(uint8(which), uint16(0), []byte{}, uint16(0), false)
		for at := 0; at < len(saved); at += 211 {
			f.Add(uint8(which), uint16(at), []byte{1}, uint16(0), true)
		}
	}
	f.Fuzz(func(t *testing.T, which uint8, at uint16, patch []byte, cut uint16, sealed bool) {
		data := slices.Clone(sound[int(which)%len(sound)])
		copy(data[int(at)%len(data):], patch)
		if data = data[:len(data)-int(cut)%len(data)]; sealed {
			seal(data)
		}
		s := smallEngine(t)
		s.run(t, workload[:2]...)
		before := s.state()
		var err error
		fuzztest.Within(t, 48<<20, func() { err = restoreCheckpoint(s.Engine, bytes.NewReader(data)) })
		if fuzztest.Refused(t, err) {
			sameState(t, s.state(), before)
			return
		}
		check(t, s.Check())
		s.exercise(t)
		for _, table := range []string{"defaults", "random", "reservoir", "lowest", "cold", "altered"} {
			_, err := call(s.Engine, "table/"+table+"/append", `{"x": [1, 2, 3, 4, 5]}`)
			fuzztest.Refused(t, err)
		}
		_, err = call(s.Engine, "table/cameras/append", `{"_stream": 1, "obs": [[4, 4], [5, 5]], "wrist": [[1, 1, 2, 2], [1, 1, 2, 2]], "done": false}`)
		fuzztest.Refused(t, err)
		s.exerciseRollouts(t)
		check(t, s.Check())
		again := smallEngine(t)
		check(t, restoreCheckpoint(again.Engine, bytes.NewReader(checkpointOf(s.Engine))))
		if got, want := again.Names(graph.Table), s.Names(graph.Table); !slices.Equal(got, want) {
			t.Errorf("saved again, it has the tables %v, want %v", got, want)
		}
	})
}
