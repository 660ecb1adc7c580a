package store

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"slices"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/replayring/replayring/graph"
	"github.com/replayring/replayring/internal/effect"
	"github.com/replayring/replayring/internal/fault"
	"github.com/replayring/replayring/internal/testing/fuzztest"
)

// exerciseRollouts reads, changes and alters the tables of the fixture of rollouts, whatever a test has made of them.
func (s *server) exerciseRollouts(t *testing.T) {
	for _, request := range append(fixtureLines(rollouts+"replies.txt"),
		"POST tables/rollouts/consume?consumer=train&n=2&at_least=1", `POST tables/rollouts/seal {"_group": [3, 5, 6]}`, "POST tables/rollouts/expire?below=4",
		`POST tables/rollouts/append?version=4 {"ids": [[1], [2], [3]]}`, `POST tables/windows/append {"x": [5, 6], "_stream": [0, 0]}`,
	) {
		if request, isCall := strings.CutPrefix(request, "POST tables/"); isCall {
			route, body, _ := strings.Cut(request, " ")
			_, err := call(s.Engine, "table/"+route, body)
			fuzztest.Refused(t, err)
		}
	}
	for _, table := range []string{"text", "rollouts", "windows"} {
		fuzztest.Refused(t, s.Copy(t.Context(), graph.CopyRequest{From: table, To: table, Patch: []byte(`{"capacity": 20}`)}))
	}
}

// rolloutSets returns the sets of the fixture's checkpoint.
func rolloutSets() []*effect.Set { return setsOf(must(os.ReadFile(rollouts + "checkpoint.rr"))) }

func setsOf(saved []byte) (sets []*effect.Set) {
	starts := recordStarts(saved)
	for i, start := range starts[:len(starts)-1] {
		if set, ok := decode(aligned(saved[start+recordHeaderSize : starts[i+1]])); ok { // the end record is no set
			sets = append(sets, set)
		}
	}
	return sets
}

func columnsOf(sets []*effect.Set) (columns []effect.Column) {
	for _, set := range sets {
		for _, change := range set.Changes {
			for _, write := range change.Writes {
				columns = append(columns, write.Columns...)
			}
		}
	}
	return columns
}

func restoreSets(s *server, sets []*effect.Set) error {
	var payloads [][]byte
	for _, set := range sets {
		payloads = append(payloads, payloadOf(*set))
	}
	return restoreCheckpoint(s.Engine, bytes.NewReader(forged(payloads...)))
}

// Each int64 of each column that says how rows stand gets another value. The checkpoint is then malformed, or else it
// gives tables that are consistent, serve requests and can be saved again.
func TestAForgedNumberInRolloutsIsRefusedOrHarmless(t *testing.T) {
	const every = 13 * thinning
	sets, cases, refused := rolloutSets(), 0, 0
	for _, column := range columnsOf(sets) {
		for at := 0; column.Name[0] == '_' && at+8 <= len(column.Data); at += 8 {
			was := binary.LittleEndian.Uint64(column.Data[at:])
			for _, value := range []uint64{was + 1, was - 1, ^was, 0, math.MaxInt32, math.MaxInt32 << 32, 1 << 62, math.MaxInt64, 1 << 63} {
				if cases++; cases%every != 0 {
					continue
				}
				binary.LittleEndian.PutUint64(column.Data[at:], value)
				t.Run(fmt.Sprintf("%s at %d is %#x", column.Name, at, value), func(t *testing.T) {
					s := smallEngine(t)
					if err := restoreSets(s, sets); err != nil {
						if refused++; fault.CodeOf(err) != fault.Malformed || s.state() != "" {
							t.Fatalf("got %v, want malformed and no change", err)
						}
						return
					}
					check(t, s.Check())
					s.exerciseRollouts(t)
					check(t, s.Check())
					check(t, restoreCheckpoint(smallEngine(t).Engine, bytes.NewReader(checkpointOf(s.Engine))))
				})
			}
			binary.LittleEndian.PutUint64(column.Data[at:], was)
		}
	}
	if tried := cases / every; refused < tried/4 || refused == tried {
		t.Errorf("%d of %d forgeries were refused", refused, tried)
	}
}

// withBrokenText returns the fixture's sets, with strings in rows 3 and 4 that are not UTF-8.
func withBrokenText() []*effect.Set {
	sets := rolloutSets()
	columns := columnsOf(sets)
	text := columns[slices.IndexFunc(columns, func(c effect.Column) bool { return c.Name == "text" })].Data
	copy(text, bytes.Replace(text, []byte("bc"), []byte("é"), 1)) // which is valid as a whole, but lies across two rows
	return sets
}

// Start-up trusts the log's checksums, and reads no string.
func TestAReplayedStringThatIsNotUTF8StillGivesValidJSON(t *testing.T) {
	s := smallEngine(t)
	for _, set := range withBrokenText() {
		check(t, s.Replay(set))
	}
	check(t, s.Resume(nil))
	if reply, err := call(s.Engine, "table/text/scan", ""); err != nil || !json.Valid([]byte(reply)) || !utf8.ValidString(reply) {
		t.Errorf("got %q and %v", reply, err)
	}
}

func TestACheckpointWhoseStringIsNotUTF8IsMalformed(t *testing.T) {
	if err := restoreSets(smallEngine(t), withBrokenText()); fault.CodeOf(err) != fault.Malformed || !strings.Contains(err.Error(), `"text" of row 3 is not valid UTF-8`) {
		t.Errorf("got %v, want malformed", err)
	}
}

func TestNoCountOfRolloutsPassesWhatWouldReplay(t *testing.T) {
	const largest = 1 << 62
	s, sets := smallEngine(t), rolloutSets()
	check(t, restoreSets(s, sets))
	must(call(s.Engine, "table/text/clear", "")) // so that no row says where its axes are
	sets = setsOf(checkpointOf(s.Engine))
	for _, column := range columnsOf(sets) {
		if column.Name == "_steps.text" || column.Name == "_group_counts" || strings.HasPrefix(column.Name, "_consumed.") {
			binary.LittleEndian.PutUint64(column.Data, largest)
		}
	}
	check(t, restoreSets(s, sets))
	for route, body := range map[string]string{"table/text/append": `{"ids": [[]], "text": ["a"]}`, "table/rollouts/open?version=9": ""} {
		if _, err := call(s.Engine, route, body); fault.CodeOf(err) != fault.Conflict || !strings.Contains(err.Error(), "cannot count") {
			t.Errorf("%s: got %v, want a conflict", route, err)
		}
	}
	s.exerciseRollouts(t)
	check(t, restoreCheckpoint(smallEngine(t).Engine, bytes.NewReader(checkpointOf(s.Engine))))
}
